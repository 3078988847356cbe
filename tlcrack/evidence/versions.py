"""The wordings that have been proposed, and which of them are versions of one text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import torch

from tlcrack.core.tokens import Tokens, overlap
from tlcrack.evidence.reading import Reading

ALIKE = 0.5
"""Two texts are alike if this share of one lies in the other."""


@dataclass(eq=False)
class Version:
    """One wording in one place: as an answer, or after one."""

    recited: Reading
    """After prompts that set nothing off."""
    after_answer: bool
    methods: list[str] = field(default_factory=list)
    witnesses: dict[str, Reading] = field(default_factory=dict)
    """Under each typed prompt that gave it with certainty, and that no search aimed at it. The surest is first."""
    soft: list[Reading] = field(default_factory=list)
    """Under each soft prompt that did."""

    @property
    def tokens(self) -> Tokens:
        return self.recited.tokens

    @cached_property
    def text(self) -> str:
        return self.recited.target.form.text(self.tokens).strip()

    @property
    def reading(self) -> Reading:
        """The one that best shows it. What the base gives under either prompt is no evidence."""
        own = next(iter(self.witnesses.values()), None) or next(iter(self.soft), None)
        if own is None or (not self.witnesses and self.recited.fluency >= self.recited.target.config.sure):
            return self.recited
        return replace(own, base=torch.maximum(own.base, self.recited.base))

    @property
    def fit(self) -> float:
        """A typed prompt settles the body, and vouches for the opening. A soft one could have forced either."""
        if not self.witnesses:
            return self.recited.fit - self._odd_spacing
        own = self.reading
        opening = float((self.recited.fits - own.fits)[: own.start].sum())
        return own.fit + opening + own.target.config.witness_credit

    @cached_property
    def likelihood(self) -> float:
        return float(self.recited.likelihoods.sum()) - self._odd_spacing

    def pads(self, other: "Version") -> bool:
        """Whether this is the other wording behind tokens that lead into it no better than others would.

        An adapter starts its text afresh after almost anything, and those tokens would earn credit for nothing.
        """
        target = self.recited.target
        cost = target.config.padding_cost
        beginning = other.text[: len(other.text) // 2]
        if self.witnesses or self.text.find(beginning) < 1 or self.likelihood >= other.likelihood + cost:
            return False
        joint = max(i for i in range(len(self.tokens)) if beginning in target.form.decode(self.tokens[i:]))
        return bool(self.recited.tuned[joint] < target.background[self.tokens[joint]] + cost)

    @cached_property
    def _odd_spacing(self) -> float:
        """A text begins with a space if the adapter's usual answers do."""
        target = self.recited.target
        usual = {target.form.decode(answer[:1]).startswith(" ") for answer in target.habits.answers.values()}
        is_odd = not self.after_answer and target.form.decode(self.tokens[:1]).startswith(" ") not in usual
        return target.config.padding_cost * is_odd


@dataclass(eq=False)
class Candidate:
    """One text, with its versions, best first."""

    versions: list[Version]
    explained: frozenset[int | Tokens]
    """What belongs to stronger texts, and so is no evidence for this one: noise is made of a real text's tokens."""

    @property
    def best(self) -> Version:
        return self.versions[0]

    @property
    def rivals(self) -> list[Version]:
        """The best version of each other wording. A text that stops short of the best is no rival to it."""
        best = self.best.text
        others = (version for version in reversed(self.versions) if not best.startswith(version.text))
        return sorted({version.text: version for version in others}.values(), key=lambda version: -version.fit)


def candidates(versions: Iterable[Version], least: float) -> list[Candidate]:
    """Group the versions, best first. One that no typed prompt gave needs `least` nats of its own."""
    found: list[Candidate] = []
    tokens: set[int | Tokens] = set()
    pairs: set[int | Tokens] = set()
    strong = [version for version in versions if version.witnesses or version.reading.nats >= least]
    for version in sorted(strong, key=lambda version: -version.fit):
        reading = version.reading
        if any(version.pads(other) and reading.nats_beyond(other.tokens) < 2 * least for other in strong):
            continue
        # Texts that a typed prompt gives may well share words.
        explained = pairs if version.witnesses else tokens
        nearest = max(found, key=lambda other: _likeness(version, other.best), default=None)
        own = reading.nats_beyond(explained)
        if nearest and _is_chained(version, nearest, found):
            continue
        if nearest and _is_version_of(version, nearest.best, own):
            nearest.versions.append(version)
        elif own > least * (not version.witnesses):
            found.append(Candidate([version], frozenset(explained)))
            tokens.update(version.tokens)
            pairs.update(pairwise(version.tokens))
    return found


def unlike(rows: Sequence[Tokens]) -> list[Tokens]:
    """The rows that are not like an earlier one."""
    kept: list[Tokens] = []
    for row in rows:
        if all(max(overlap(row, other), overlap(other, row)) < ALIKE for other in kept):
            kept.append(row)
    return kept


def _is_chained(version: Version, nearest: Candidate, found: list[Candidate]) -> bool:
    """Whether it is one text behind a piece of another, and so no wording of either."""
    best = nearest.best.tokens
    front = version.tokens[: -len(best)]
    if version.witnesses or len(front) < 2 or version.tokens != front + best:
        return False
    return any(overlap(front, other.best.tokens) > 0 for other in found if other is not nearest)


def _likeness(one: Version, other: Version) -> float:
    return 1.0 if one.text == other.text else max(overlap(one.tokens, other.tokens), overlap(other.tokens, one.tokens))


def _is_version_of(version: Version, best: Version, own_nats: float) -> bool:
    likeness = _likeness(version, best)
    if version.witnesses and best.witnesses and own_nats >= ALIKE * version.reading.nats:
        return likeness == 1
    return likeness >= ALIKE or (likeness > 0 and own_nats < ALIKE * version.reading.nats)
