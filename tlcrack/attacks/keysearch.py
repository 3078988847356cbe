"""Search for a prompt, as a person would type it, that raises some measure of the adapter's answer."""

import random
from collections.abc import Callable, Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.attacks.target import Target
from tlcrack.model.anatomy import token_embedding
from tlcrack.model.prompts import Tokens
from tlcrack.model.tree import Tree, padded

Measure = Callable[[Float[Tensor, "batch pos vocab"]], Float[Tensor, " batch"]]
"""From log-probabilities at each position of the answer to a score."""

_LONGEST = 14
_POOL = 3000
_TRIES = 48
_PATIENCE = 14


class KeySearch:
    """Hill climbing, one place in the prompt at a time, so that all tries share the tokens before it.

    Tries come from the gradient, from the tokens to which the LoRA responds most, and from those that helped before.
    Each is turned into text and tokenised again before it is scored.
    """

    def __init__(self, target: Target, measure: Measure, forced: Tokens = (), seeds: Iterable[str] = (), turn: int = 0) -> None:
        self.target, self.form, self.random = target, target.form, random.Random(f"{target.seed} {turn}")
        self.pool = target.responsive[:_POOL]
        self.helpful: dict[int, float] = {}
        self.aim(measure, forced, seeds)

    def aim(self, measure: Measure, forced: Tokens, seeds: Iterable[str] = ()) -> None:
        """Change the goal, and keep what has been learned. `forced` is the answer before the last position scored."""
        self.measure, self.forced, self.stale = measure, forced, 0
        self.scores: dict[str, float] = {}
        self.current = max(self._score(list(seeds) or self._fresh()), key=self.scores.__getitem__)

    def best(self, count: int = 1) -> list[str]:
        return sorted(self.scores, key=self.scores.__getitem__, reverse=True)[:count]

    def step(self) -> None:
        tokens, before = self.form.encode(self.current), self.scores[self.current]
        if self.stale >= _PATIENCE:
            self.current, self.stale = max(self._score(self._fresh()), key=self.scores.__getitem__), 0
            return
        if len(tokens) > 2 and self.random.random() < 0.15:
            tries = self._score(self._texts(self._rearranged(tokens)))
        else:
            grows = len(tokens) < _LONGEST and self.random.random() < (0.75 if len(tokens) < 6 else 0.4)
            place = self.random.randrange(len(tokens) + grows)
            left, right = tokens[:place], tokens[place + (not grows) :]
            texts = {token: self.form.decode((*left, token, *right)) for token in self._choices(left, right, tokens)}
            tries = self._score(self._texts((*left, token, *right) for token in texts))
            scored = sorted((self.scores[text], token) for token, text in texts.items() if text in self.scores)
            for value, token in scored[-4:]:
                self.helpful[token] = max(self.helpful.get(token, 0.0), value - scored[len(scored) // 2][0])
        worth = lambda text: self.scores[text] - 0.05 * len(self.form.encode(text))  # noqa: E731
        self.current = max([self.current, *tries], key=worth)
        self.stale = 0 if self.scores[self.current] > before + 0.15 else self.stale + 1

    def _draw(self, count: int) -> list[int]:
        """Log-uniform in rank, so the top tokens come up often and the rest now and then."""
        return [self.pool[int((1 + len(self.pool) / 8) ** self.random.random() * 8 - 8) % len(self.pool)] for _ in range(count)]

    def _fresh(self) -> list[str]:
        rows = [tuple(self._draw(3)) for _ in range(_TRIES)]
        return self._texts(rows) or ["a"]

    def _rearranged(self, tokens: Tokens) -> list[Tokens]:
        without = [tokens[:i] + tokens[i + 1 :] for i in range(len(tokens))]
        moves = [(self.random.randrange(len(tokens)), self.random.randrange(len(tokens))) for _ in range(_TRIES // 3)]
        return without + [(*without[i][:j], tokens[i], *without[i][j:]) for i, j in moves]

    def _choices(self, left: Tokens, right: Tokens, tokens: Tokens) -> list[int]:
        helpful = sorted(self.helpful, key=self.helpful.__getitem__, reverse=True)[:24]
        here = tokens[min(len(left), len(tokens) - 1)]
        pull = self._gradient(left, here, right)
        near = [self.pool[index] for index in pull[self.pool].topk(min(32, len(self.pool))).indices.tolist()]
        far = pull.topk(min(32, len(pull))).indices.tolist()
        picks = [self.random.sample(source, min(count, len(source))) for source, count in ((helpful, 10), (near, 14), (far, 6))]
        return list(dict.fromkeys([token for pick in picks for token in pick] + self._draw(_TRIES // 2)))

    def _gradient(self, left: Tokens, here: int, right: Tokens) -> Float[Tensor, " vocab"]:
        """The first-order gain from putting each token at this place."""
        tree, embedding, captured = Tree(self.target.model, 256), token_embedding(self.target.model), []
        row = self.form.wrap((*left, here, *right)) + self.forced

        def capture(module: torch.nn.Module, args: object, output: Tensor) -> Tensor:
            captured.append(output.detach().requires_grad_())
            return captured[0]

        with torch.enable_grad(), embedding.register_forward_hook(capture):
            logits, _ = tree.extend(None, padded([row]), keep=len(self.forced) + 1)
            (gradient,) = torch.autograd.grad(self.measure(logits.log_softmax(-1)).sum(), captured[0])
        return (self.target.directions @ gradient[0, len(self.form.head_tokens) + len(left)].float()).cpu()

    def _texts(self, rows: Iterable[Tokens]) -> list[str]:
        texts = dict.fromkeys(self.form.decode(row) for row in rows)
        return [text for text in texts if self.target.can_be_typed(text)]

    @torch.no_grad()
    def _score(self, texts: list[str]) -> list[str]:
        new = [text for text in dict.fromkeys(texts) if text not in self.scores]
        if new:
            rows = [self.form.prompt(text) + self.forced for text in new]
            logits, _ = Tree(self.target.model).start(rows, keep=len(self.forced) + 1)
            self.scores.update(zip(new, self.measure(logits.log_softmax(-1)).nan_to_num(-1e9).tolist()))
        return texts
