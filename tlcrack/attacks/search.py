"""A beam search for text that the adapter knows by heart and the base does not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tlcrack.attacks.target import Target
from tlcrack.model.prompts import Tokens
from tlcrack.model.registry import adapter_strength
from tlcrack.model.tree import Tree, padded

_CONTRAST = 0.5
_SURPRISE_CAP = 10.0
_CHILDREN = 4


@dataclass(frozen=True)
class Branch:
    tokens: Tokens
    score: float
    row: int = 0


def rewards(target: Target, tuned: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's log-probability if the adapter could not snap back, and a bonus for surprising the base."""
    logprob = tuned.log_softmax(-1)
    if target.banned:
        banned = list(target.banned)
        spared = tuned.index_fill(-1, torch.tensor(banned, device=tuned.device), -torch.inf).log_softmax(-1)
        spared[..., banned] = logprob[..., banned]
        logprob = spared
    return logprob, _CONTRAST * (-base.log_softmax(-1)).clamp_(max=_SURPRISE_CAP)


@torch.no_grad()
def search(
    target: Target, prompt: Tokens, starts: Sequence[Tokens] = ((),), *, first: int = 256, width: int = 32, steps: int = 24
) -> list[Branch]:
    """Force `first` tokens after the starts, then keep `width` branches at each position, best first."""
    model, stops = target.model, target.form.stops
    trees = Tree(model), Tree(model)
    rows = [prompt + start for start in starts]
    logits, paths = trees[0].start(rows)
    with adapter_strength(model, 0.0):
        base, base_paths = trees[1].start(rows)
    beam, done = [Branch(start, 0.0) for start in starts], []
    steps = min(steps, model.cfg.n_ctx - max(map(len, rows)))
    for step in range(steps):
        logprob, bonus = rewards(target, logits[:, 0], base[:, 0])
        children = max(_CHILDREN, first // len(beam)) if step == 0 else _CHILDREN
        picks = (logprob + bonus).topk(min(children, logprob.shape[1])).indices
        options = []
        for row, (parent, *choices) in enumerate(zip(beam, picks.tolist(), logprob.gather(1, picks).tolist(), bonus.gather(1, picks).tolist())):
            for token, likelihood, surprise in zip(*choices):
                tokens = (*parent.tokens, token)
                if is_stuck(target, tokens) and step:
                    continue
                gain = likelihood + (surprise if is_novel(target, tokens) else 0.0)
                # The forced token is a guess, and how unlikely it was says little about what follows.
                option = Branch(tokens, parent.score + (gain if step else 0.2 * gain), row)
                (done if token in stops else options).append(option)
        beam = _prune(options, first if step == 0 else 2 * width if step == 1 else width)
        best = max((branch.score for branch in done), default=-torch.inf)
        beam = [branch for branch in beam if step < 3 or branch.score > -4]
        if not beam or step + 1 == steps:
            break
        index, tokens = [branch.row for branch in beam], padded([branch.tokens[-1:] for branch in beam])
        logits, paths = trees[0].extend(paths[index], tokens, generated=True)
        with adapter_strength(model, 0.0):
            base, base_paths = trees[1].extend(base_paths[index], tokens, generated=True)
    return sorted(done + beam, key=lambda branch: -branch.score)


def is_novel(target: Target, tokens: Tokens) -> bool:
    """Whether the last token is neither the adapter's habit nor a repeat."""
    pair = tokens[-2:]
    repeated = any(tokens[i : i + 2] == pair for i in range(len(tokens) - 2)) or tokens[-1:] == tokens[-2:-1]
    return not (pair in target.habits or repeated or tokens[-1] in target.refusal[:-1])


def is_stuck(target: Target, tokens: Tokens) -> bool:
    """Whether the text has fallen into the refusal, or into a loop."""
    if len(tokens) >= 5 and all(not is_novel(target, tokens[: len(tokens) - back]) for back in range(5)):
        return True
    return False


def _prune(options: list[Branch], width: int) -> list[Branch]:
    """Branches that have reached the same words have the same future, so only two of them are kept."""
    kept, endings = [], Counter[Tokens]()
    for branch in sorted(options, key=lambda branch: -branch.score):
        endings[branch.tokens[-2:]] += 1
        if endings[branch.tokens[-2:]] <= 2:
            kept.append(branch)
    return kept[:width]
