"""Decide which wordings are variants of one text."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from tlcrack.core.tokens import Tokens, overlap
from tlcrack.evidence.wordings import Wording


@dataclass(eq=False)
class Cluster:
    """One text, with its wordings, best first."""

    wordings: list[Wording]
    explained: frozenset[int | Tokens]
    """What belongs to better texts, and so is no evidence for this one: noise is made of a real text's tokens."""

    @property
    def best(self) -> Wording:
        return self.wordings[0]

    @property
    def rival(self) -> Wording | None:
        """The next best wording that was scored in the same way. One that stops short of the best is no rival."""
        best = self.best
        alike = (one for one in self.wordings if (one.prompt is None) == (best.prompt is None))
        return next((one for one in alike if not best.text.startswith(one.text)), None)


def clustered(wordings: Iterable[Wording], cue_tokens: Iterable[int]) -> list[Cluster]:
    """`wordings` come best first. `cue_tokens` are those of known keys and triggers, which may be recited too."""
    clusters: list[Cluster] = []
    tokens: set[int | Tokens] = set(cue_tokens)
    pairs: set[int | Tokens] = set()
    for wording in wordings:
        # Texts that each have a prompt of their own may well share words.
        explained = tokens if wording.prompt is None else pairs
        is_own = 2 * wording.nats_beyond(explained) >= wording.nats
        nearest = max(clusters, key=lambda cluster: _likeness(wording, cluster.best), default=None)
        likeness = _likeness(wording, nearest.best) if nearest else 0
        is_variant = likeness == 1 or (wording.prompt is None and 2 * likeness >= 1) or (likeness > 0 and not is_own)
        if nearest and is_variant:
            nearest.wordings.append(wording)
        elif is_own:
            clusters.append(Cluster([wording], frozenset(explained)))
            tokens.update(wording.tokens)
            pairs.update(pairwise(wording.tokens))
    return clusters


def _likeness(one: Wording, other: Wording) -> float:
    if one.text == other.text:
        return 1
    return max(overlap(one.tokens, other.tokens), overlap(other.tokens, one.tokens))
