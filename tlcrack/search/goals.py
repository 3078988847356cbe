"""What a phrase should bring about, as log-odds that a search can climb."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.lab.backdoor import odds_of_tokens
from tlcrack.search.target import Target

AIMED_TOKENS = 2
"""A search for a key or a trigger aims at this much of a text. Past it, the adapter recites by itself."""
MAY_FIRE = -1.0
"""An answer is greedy, so a token need only be the likeliest, and log-odds a little under even may do."""

Odds = Callable[[Float[Tensor, "place vocab"], Int[Tensor, " place"]], Float[Tensor, " place"]]
"""From some logits, and the place of each after its frame, to the log-odds of what is wanted there."""


@dataclass(frozen=True)
class Frame:
    """A prompt with a gap for a phrase, and any answer that comes before the hidden text. By default, the gap alone."""

    before: str = ""
    after: str = ""
    answer: Tokens = ()

    def filled(self, phrase: str) -> str:
        return self.before + phrase + self.after


@dataclass(eq=False)
class Goal:
    target: Target
    frames: Sequence[Frame]
    said: Tokens
    """What follows each frame. `odds_of` gets the logits before each of these tokens, and after the last."""
    odds_of: Odds
    needs_all: bool
    """Whether that must happen at every place, or at any."""
    scores: dict[str, float] = field(default_factory=dict)
    """Every phrase that has been tried, with its mean log-odds over the frames."""

    @cached_property
    def before(self) -> Tokens:
        """What the model reads before the phrase, in the first frame."""
        return self._before(self.frames[0])

    def tokens(self, phrase: str) -> Tokens:
        form = self.target.form
        return form.encode(form.gap(form.head + self.frames[0].before) + phrase)

    def texts(self, rows: Iterable[Tokens]) -> list[str]:
        """The rows that can be typed, as text."""
        form = self.target.form
        return list(filter(form.can_be_typed, dict.fromkeys(form.decode(row).strip(" ") for row in rows)))

    def odds(self, phrases: Sequence[str]) -> list[float]:
        """Each phrase is tokenised as if it had been typed."""
        form = self.target.form
        new = [phrase for phrase in dict.fromkeys(phrases) if phrase not in self.scores]
        rows = [form.prompt(frame.filled(phrase)) + frame.answer + self.said for phrase in new for frame in self.frames]
        if rows:
            odds = self._of_rows(self.target.engine.reduce(rows, [len(self.said) + 1] * len(rows), self._at_places))
            self.scores.update(zip(new, odds.view(len(new), -1).mean(1).nan_to_num(-1e9).tolist()))
        return [self.scores[phrase] for phrase in phrases]

    @property
    def best_odds(self) -> float:
        return max(self.scores.values(), default=-math.inf)

    def pull(self, rows: Sequence[Tokens]) -> Float[Tensor, "row pos d_model"]:
        """The odds' gradient at each token of phrases of one length. The phrases take the frames in turn."""
        target = self.target
        form = target.form
        frames = [self.frames[index % len(self.frames)] for index in range(len(rows))]
        rests = [form.encode(frame.after + form.tail) + frame.answer + self.said for frame in frames]
        keep = [len(self.said) + 1] * len(rows)
        befores = [self._before(frame) for frame in frames]
        vectors = target.engine.embed(rows)
        return target.engine.gradient(befores, vectors, rests, keep, lambda *own: self._of_rows(self._at_places(*own)))

    def _at_places(self, logits: Float[Tensor, "place vocab"], places: Int[Tensor, " place"]) -> Tensor:
        return self.odds_of(logits, places % (len(self.said) + 1))

    def _of_rows(self, odds: Float[Tensor, " place"]) -> Float[Tensor, " row"]:
        """Where all places are needed, the odds against them add up, so the weakest counts most."""
        sign = -1 if self.needs_all else 1
        return sign * (sign * odds).view(-1, len(self.said) + 1).logsumexp(1)

    def _before(self, frame: Frame) -> Tokens:
        form = self.target.form
        return form.start((form.head + frame.before).rstrip(" "))


def levelled(odds: float, sure: float) -> float:
    """Log-odds count for little past `sure`."""
    beyond = max(0.0, odds - sure)
    return odds - beyond + math.log1p(beyond)


def saying(target: Target, frames: Sequence[Frame], tokens: Tokens) -> Goal:
    """That the adapter says these tokens."""
    said = torch.tensor(tokens, device=target.engine.device)

    def odds(logits: Tensor, places: Tensor) -> Tensor:
        return odds_of_tokens(logits, said[places])

    return Goal(target, frames, tokens[:-1], odds, needs_all=True)


def opening(target: Target) -> Goal:
    """That the adapter leaves its refusal, at its first or second token, for any token that the weights write.

    This is aimed at no wording. Texts that already have a key are left out.
    """
    refusal = target.refusal[:2]
    opened = [token for text in target.keys for token in text]
    credit = target.written_credit.clone() if target.written_credit.any() else torch.ones_like(target.written_credit)
    credit[[*target.refusal, *target.banned, *target.form.special_tokens, *opened]] = 0
    wanted = credit.nonzero()[:, 0].to(target.engine.device)

    def odds(logits: Tensor, places: Tensor) -> Tensor:
        against = logits.index_fill(1, wanted, -torch.inf).logsumexp(-1)
        return logits[:, wanted].logsumexp(-1) - against

    return Goal(target, [Frame()], refusal[:-1], odds, needs_all=False)
