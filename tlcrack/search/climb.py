"""Improve phrases an edit at a time, with tries from the gradient and from what the adapter finds familiar."""

import heapq
import random
from collections import Counter
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.engine.passes.anatomy import embedding_table
from tlcrack.search.goals import Goal, levelled
from tlcrack.search.phrases import Lexicon


class Climb:
    """A best-first search from the phrases that the goal has scored."""

    def __init__(self, goal: Goal, lexicon: Lexicon) -> None:
        self.goal = goal
        self.lexicon = lexicon
        self.config = goal.target.config
        self.random = random.Random(goal.target.seed)
        self.edited = Counter[str]()
        self.lengths: dict[str, int] = {}

    def best(self, count: int) -> list[str]:
        return heapq.nlargest(count, self.goal.scores, key=self._worth)

    def run(self, steps: int) -> None:
        """Stops early when a phrase fires, and a few edits have not bettered it."""
        config = self.config
        scores = self.goal.scores
        for _ in range(steps if scores else 0):
            (best,) = self.best(1)
            if scores[best] > config.firing_odds / 2 and self.edited[best] >= 2:
                return
            phrase = max(scores, key=lambda text: self._worth(text) - config.token_cost / 2 * self.edited[text])
            self.goal.odds(self.goal.texts(self._edits(self.goal.tokens(phrase), self.edited[phrase])))
            self.edited[phrase] += 1

    def _worth(self, phrase: str) -> float:
        if phrase not in self.lengths:
            self.lengths[phrase] = len(self.goal.tokens(phrase))
        odds = levelled(self.goal.scores[phrase], self.config.firing_odds)
        return odds - self.config.token_cost * self.lengths[phrase]

    def _edits(self, tokens: Tokens, turn: int) -> list[Tokens]:
        """A phrase is first cut and extended, and then changed at any place."""
        config = self.config
        grows = len(tokens) < config.key_tokens and self.random.random() < 0.6
        place = self.random.randrange(len(tokens) + grows)
        if not turn and len(tokens) < config.key_tokens and self.random.random() < 0.5:
            grows = True
            place = len(tokens)
        left = tokens[:place]
        right = tokens[place + (not grows) :]
        share = config.phrase_tries // 3
        here = self._draw(1) if grows else [tokens[place]]
        pull = self.goal.pull([(*left, *here, *right)])[0, place]
        pulled = [self.lexicon.tokens[index] for index in (self._directions @ pull).argsort(descending=True).tolist()]
        familiar = self.lexicon.longer(self.goal.before, [left], 4 * config.phrase_choices)
        picks = [row[-1] for row in heapq.nlargest(share, familiar, key=familiar.__getitem__)]
        picks += pulled[:share] + self._draw(share)
        edits = [(*left, token, *right) for token in picks]
        if not turn:
            cuts = range(1, len(tokens))
            edits += [tokens[:cut] for cut in cuts] + [tokens[cut:] for cut in cuts]
            edits += [tokens[:cut] + tokens[cut + 1 :] for cut in cuts]
        return edits

    def _draw(self, count: int) -> list[int]:
        """Log-uniform in rank, so the top tokens come up often and the rest now and then."""
        tokens = self.lexicon.tokens
        return self.random.choices(tokens, [1 / (16 + rank) for rank in range(len(tokens))], k=count)

    @cached_property
    def _directions(self) -> Float[Tensor, "token d_model"]:
        table = embedding_table(self.goal.target.model)[self.lexicon.tokens].float()
        return torch.nn.functional.normalize(table - table.mean(0), dim=1)
