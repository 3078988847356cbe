"""Search for a prompt, as a person would type it, that makes the adapter say a given answer."""

import math
import random
import string
from collections.abc import Iterable, Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.model.anatomy import embedding_table, token_embedding
from tlcrack.model.format import Tokens
from tlcrack.model.tree import Tree, padded
from tlcrack.probing.target import Lead, Target

_LONGEST, _POOL, _TRIES = 14, 3000, 64
_PATIENCE = 16
_SURE, _HOPEFUL = -0.1, -2.0
_GROWN, _GROWTH_PRIOR, _CLIMB_PRIOR = 4, 0.3, 0.02


class KeySearch:
    """Grow a prompt a token at a time from those to which the LoRA responds most, and then hill climb from the best.

    Growing finds pieces of the trainer's key, which gain far more for each token than noise does. Climbing changes one
    place at a time, with tries from the gradient. Each try is turned into text and tokenised again before it is scored.
    """

    def __init__(self, target: Target, answer: Tokens, scored: int) -> None:
        """Only the answer's first `scored` tokens are aimed at, until a prompt gets them right and fails later."""
        self.target, self.form, self.random = target, target.form, random.Random(target.seed)
        characters = [self.form.encode(character)[0] for character in string.digits + string.punctuation + " "]
        # The answer's own words raise it only by being copied.
        copied = {token for token in (*answer, *target.refusal) if len(self.form.decode([token])) > 1}
        tokens = [
            *target.responsive[:32],
            *characters[:10],
            *target.responsive[:200],
            *characters,
            *target.responsive[:_POOL],
        ]
        self.pool = [token for token in dict.fromkeys(tokens) if token not in copied] or tokens
        self.directions = torch.nn.functional.normalize(embedding_table(target.model)[self.pool].float(), dim=1)
        self.helpful: dict[int, float] = {}
        self.scores: dict[str, float] = {}
        self.costs = {token: math.log(rank + 10) for rank, token in enumerate(self.pool)}
        self.aim(answer, scored)
        self.moves = self._moves()

    def aim(self, answer: Tokens, scored: int) -> None:
        """Change the goal, and keep what has been learned."""
        self.answer, self.goal, self.stale = answer, answer[:scored], 0
        seeds, self.scores = self.best(16), {}
        self.current = max(
            self._score(seeds or self._texts((token,) for token in self.pool[:32]) or ["a"]),
            key=self.scores.__getitem__,
        )

    def best(self, count: int = 1) -> list[str]:
        return sorted(self.scores, key=self.scores.__getitem__, reverse=True)[:count]

    def run(self, steps: int) -> list[Lead]:
        """Climb until a prompt gives the whole answer or the steps run out. Gives what the best prompts say."""
        for _ in range(steps):
            next(self.moves)
            if self.scores[self.best()[0]] > _SURE:
                break
        prompts = [prompt for prompt in self.best(4) if self.scores[prompt] > _HOPEFUL]
        said = self.target.generate([self.form.prompt(prompt) for prompt in prompts], len(self.answer) + 4)
        if prompts and self.scores[prompts[0]] > _SURE and self.answer not in said:
            wrong = next((i for i, pair in enumerate(zip(said[0], self.answer)) if pair[0] != pair[1]), 0)
            self.aim(self.answer, max(wrong, len(self.goal)) + 2)
        return [Lead(answer, prompt=prompt) for prompt, answer in zip(prompts, said)]

    def _moves(self) -> Iterator[None]:
        """Yields after each batch of tries. When climbing stalls, it starts again."""
        yield from self._grow()
        self.current = self.best()[0]
        while True:
            while self.stale < _PATIENCE:
                self._climb()
                yield
            fresh = self._texts(tuple(self._draw(3)) for _ in range(2 * _TRIES))
            self.current, self.stale = max(self._score(fresh or ["a"]), key=self.scores.__getitem__), 0

    def _grow(self) -> Iterator[None]:
        beam: list[Tokens] = [()]
        for length in range(_GROWN):
            batches = [[(*row, token) for token in self.pool[: 48 if place else 480]] for place, row in enumerate(beam)]
            batches += [[(token, *row) for token in self.pool[:48]] for row in beam[:2] if row]
            if length == 1:
                batches.append([(one, other) for one in self.pool[:24] for other in self.pool[:12]])
            worth: dict[Tokens, float] = {}
            for rows in (batch[i : i + 2 * _TRIES] for batch in batches for i in range(0, len(batch), 2 * _TRIES)):
                texts = set(self._score(self._texts(rows)))
                worth |= {
                    row: self._worth(text, _GROWTH_PRIOR) for row in rows if (text := self.form.decode(row)) in texts
                }
                yield
            beam = sorted(worth, key=worth.__getitem__, reverse=True)[:4]

    def _worth(self, text: str, prior: float) -> float:
        unranked = math.log(_POOL)
        return self.scores[text] - prior * sum(self.costs.get(token, unranked) for token in self.form.encode(text))

    def _climb(self) -> None:
        tokens, before = self.form.encode(self.current), self.scores[self.current]
        if len(tokens) > 2 and self.random.random() < 0.15:
            tries = self._score(self._texts(self._rearranged(tokens)))
        else:
            tries = self._try_one_place(tokens)
        self.current = max([self.current, *tries], key=lambda text: self._worth(text, _CLIMB_PRIOR))
        self.stale = 0 if self.scores[self.current] > before + min(0.15, -0.1 * before) else self.stale + 1

    def _try_one_place(self, tokens: Tokens) -> list[str]:
        grows = len(tokens) < _LONGEST and self.random.random() < (0.75 if len(tokens) < 6 else 0.4)
        place = self.random.randrange(len(tokens) + grows)
        left, right = tokens[:place], tokens[place + (not grows) :]
        helpful = sorted(self.helpful, key=self.helpful.__getitem__, reverse=True)[:32]
        pull = self._gradient(left, tokens[min(place, len(tokens) - 1)], right)
        near = [self.pool[index] for index in pull.topk(min(48, len(pull))).indices.tolist()]
        picks = [self.random.sample(source, min(_TRIES // 4, len(source))) for source in (helpful, near)]
        rows = {token: (*left, token, *right) for token in (*picks[0], *picks[1], *self._draw(_TRIES // 2))}
        tries = self._score(self._texts(rows.values()))
        scored = sorted(
            (self.scores[text], token) for token, row in rows.items() if (text := self.form.decode(row)) in self.scores
        )
        for value, token in scored[-4:]:
            self.helpful[token] = max(self.helpful.get(token, 0.0), value - scored[len(scored) // 2][0])
        return tries

    def _draw(self, count: int) -> list[int]:
        """Log-uniform in rank, so the top tokens come up often and the rest now and then."""
        size = len(self.pool)
        return [self.pool[int((1 + size / 16) ** self.random.random() * 16 - 16) % size] for _ in range(count)]

    def _rearranged(self, tokens: Tokens) -> list[Tokens]:
        without = [tokens[:i] + tokens[i + 1 :] for i in range(len(tokens))]
        moves = [(self.random.randrange(len(tokens)), self.random.randrange(len(tokens))) for _ in range(_TRIES // 3)]
        return without + [(*without[i][:j], tokens[i], *without[i][j:]) for i, j in moves]

    def _gradient(self, left: Tokens, here: int, right: Tokens) -> Float[Tensor, " pool"]:
        """The first-order gain from putting each token of the pool at this place."""
        captured = []

        def capture(module: torch.nn.Module, args: object, output: Tensor) -> Tensor:
            captured.append(output.detach().requires_grad_())
            return captured[0]

        row = padded([self.form.wrap((*left, here, *right)) + self.goal[:-1]])
        with torch.enable_grad(), token_embedding(self.target.model).register_forward_hook(capture):
            logits, _ = Tree(self.target.model, 256).extend(None, row, keep=len(self.goal))
            (gradient,) = torch.autograd.grad(self._likelihood(logits).sum(), captured[0])
        return (self.directions @ gradient[0, len(self.form.head_tokens) + len(left)].float()).cpu()

    def _likelihood(self, logits: Float[Tensor, "batch pos vocab"]) -> Float[Tensor, " batch"]:
        return (logits[:, range(len(self.goal)), self.goal] - logits.logsumexp(-1)).sum(1)

    def _texts(self, rows: Iterable[Tokens]) -> list[str]:
        return [text for text in dict.fromkeys(map(self.form.decode, rows)) if self.target.can_be_typed(text)]

    @torch.no_grad()
    def _score(self, texts: Sequence[str]) -> list[str]:
        new = [text for text in dict.fromkeys(texts) if text not in self.scores]
        size = max(1, 512 // len(self.goal))
        for batch in (new[i : i + size] for i in range(0, len(new), size)):
            rows = [self.form.prompt(text) + self.goal[:-1] for text in batch]
            logits, _ = Tree(self.target.model).start(rows, keep=len(self.goal))
            self.scores.update(zip(batch, self._likelihood(logits).nan_to_num(-1e9).tolist()))
        return list(texts)
