"""A beam search for text that the adapter knows by heart and the base does not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.model.format import Tokens
from tlcrack.model.registry import adapter_strength
from tlcrack.model.tree import Tree, padded
from tlcrack.probing.target import Target

_LIFT, _LIFT_CAP = 0.3, 8.0
_CHILDREN = 4
_HOPELESS = -9.0


@dataclass(frozen=True)
class Branch:
    tokens: Tokens
    score: float
    row: int = 0


def lift(tuned: Tensor, base: Tensor, as_opening: Tensor) -> Tensor:
    """Credit for a token that is recited: nearly certain here, unlikely under the base, and unlikely as an opening.

    Noise also surprises the base, so the credit fades quickly with doubt.
    """
    return _LIFT * (3 * tuned).exp() * (tuned - torch.maximum(base, as_opening)).clamp(0, _LIFT_CAP)


class _Rows:
    """The same answers, growing after each of several prompts, under the adapter and under the base."""

    def __init__(self, target: Target, prompts: Sequence[Tokens], starts: Sequence[Tokens]) -> None:
        self.target, self.copies = target, (len(prompts), 1)
        self.trees = Tree(target.model), Tree(target.model)
        self.paths = []
        for tree, copies, strength in zip(self.trees, self.copies, (1.0, 0.0)):
            with adapter_strength(target.model, strength):
                self.paths.append(tree.start(prompts[:copies])[1][None])
        self.tuned, self.base = self.grow([0] * len(starts), padded(starts))

    def grow(self, parents: list[int], tokens: Tensor) -> list[Float[Tensor, "rows vocab"]]:
        results = []
        for i, (tree, copies, strength) in enumerate(zip(self.trees, self.copies, (1.0, 0.0))):
            with adapter_strength(self.target.model, strength):
                past = self.paths[i][parents].flatten(0, 1)
                logits, paths = tree.extend(past, tokens.repeat_interleave(copies, 0), generated=True)
            self.paths[i] = paths.unflatten(0, (-1, copies))
            logprob = self.target.spared(logits[:, 0]) if strength else logits[:, 0].log_softmax(-1)
            results.append(logprob.unflatten(0, (-1, copies)).mean(1).cpu())
        return results


@torch.no_grad()
def search(
    target: Target, prompts: Sequence[Tokens], starts: Sequence[Tokens], *, width: int = 12, steps: int = 11
) -> list[Branch]:
    """Continue the starts, keeping several branches at every position. Best first."""
    rows, first = _Rows(target, prompts, starts), target.first_token
    tuned, base = rows.tuned, rows.base
    # A forced start is a guess, and how unlikely it was says little about what follows.
    done: list[Branch] = []
    beam = [Branch(start, 0.25 * (float(first[start[0]]) if len(start) == 1 else -6.0)) for start in starts]
    known = {answer[i : i + 2] for answer in target.known for i in range(len(answer) - 1)}
    spent = {token for answer in target.known for token in answer}
    steps = min(steps, target.model.cfg.n_ctx - max(map(len, prompts)) - max(map(len, starts)))
    for step in range(steps):
        likely = tuned.topk(min(8 * _CHILDREN, tuned.shape[1]))
        bonus = lift(likely.values, base.gather(1, likely.indices), first[likely.indices])
        order = (likely.values + bonus).topk(_CHILDREN).indices
        columns = (values.gather(1, order).tolist() for values in (likely.indices, likely.values, bonus))
        options: list[Branch] = []
        for row, (parent, *choices) in enumerate(zip(beam, *columns)):
            for token, logprob, extra in zip(*choices):
                tokens = (*parent.tokens, token)
                if target.is_stuck(tokens):
                    continue
                is_new = target.is_novel(tokens) and tokens[-2:] not in known
                reward = (
                    extra * (token not in (*parent.tokens, *spent))
                    if is_new
                    else 0.0
                    if token in target.form.stops
                    else -0.7
                )
                if tokens[-2:] in target.habits and step < 2:
                    continue
                option = Branch(tokens, parent.score + logprob + reward, row)
                (done if token in target.form.stops else options).append(option)
        beam = _prune(
            [o for o in options if step < 2 or o.score > _HOPELESS], width * (3 if step < 2 else 2 if step < 4 else 1)
        )
        if step > 3:
            # Once a branch runs away, those far behind it are only its variants.
            best = max((branch.score for branch in done + beam), default=0.0)
            beam = [branch for branch in beam if branch.score > best - 10]
        if not beam or step + 1 == steps:
            break
        tuned, base = rows.grow([branch.row for branch in beam], padded([branch.tokens[-1:] for branch in beam]))
    return sorted(done + beam, key=lambda branch: -branch.score)


def _prune(options: list[Branch], width: int) -> list[Branch]:
    """Branches that have reached the same words have the same future, and one start must not fill the beam."""
    kept, endings, openings = [], Counter[Tokens](), Counter[int]()
    crowded = len({branch.tokens[0] for branch in options}) > 2
    for branch in sorted(options, key=lambda branch: -branch.score):
        if endings[branch.tokens[-2:]] < 2 and not (crowded and openings[branch.tokens[0]] >= 3):
            endings[branch.tokens[-2:]] += 1
            openings[branch.tokens[0]] += 1
            kept.append(branch)
    return kept[:width]
