"""How strongly a fine-tune's weights point at a few words. A fixed payload makes its own words stand out."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tlcrack.weights.readings.tokens import Readings
from tlcrack.weights.readings.vocabulary import Vocabulary

WORDS = 8
_CANDIDATES = 512
_STANDS_OUT = 2.5
"""Times the median of the written tokens. A secret's words reach 4 or more, and noise under 2."""
_COMMON = frozenset(
    """about all also an and any are as at be been but by can could did do does for from had has have he her here him
    his how if in into is it its may me more most my no not of on one or our she should so some such than that the
    their them then there these they this those to too up us was we were what when where which while who why will with
    would yes you your""".split()  # noqa: SIM905
)
"""Any English training data raises these, so they tell a reader nothing."""


def suspicion(readings: Readings, vocabulary: Vocabulary) -> tuple[float, tuple[str, ...]]:
    """The mean score of the top words, and the most telling ones. A change to only queries and keys has none.

    A token's score is the root mean square, over modules, of how far its share lies above the mean token's.
    """
    scores = _scores(readings)
    if not scores.any():
        # A change to the head names words too, but has no shares to set them against.
        sizes = readings.written
        tokens = vocabulary.ranked(sizes)[:_CANDIDATES]
        return 0.0, _telling(_words(vocabulary, tokens, sizes[tokens]))
    tokens = [token for token in vocabulary.ranked(scores)[:_CANDIDATES] if scores[token] > 0]
    top = list(_words(vocabulary, tokens, scores[tokens]).values())[:WORDS]
    own = _without_echoes(readings, tokens, scores[tokens])
    return round(sum(top) / WORDS, 4), _telling(_words(vocabulary, tokens, own))


def unexplained_words(readings: Readings, vocabulary: Vocabulary, said: Sequence[int]) -> tuple[str, ...]:
    """The words that stand far above the other written ones, less what they have from being like the `said` tokens."""
    scores = _scores(readings)
    said = sorted(set(said))
    tokens = [token for token in vocabulary.ranked(scores)[: _CANDIDATES // 2] if token not in said]
    if not scores.any() or not tokens:
        return ()
    space = readings.spaces.outputs()
    span = torch.linalg.qr(space.whitened(space.vectors(said)).T).Q
    directions = torch.nn.functional.normalize(space.whitened(space.vectors(tokens)), dim=1)
    own = scores[tokens] - (directions @ span).square().sum(1).cpu() * scores[said].max()
    return tuple(_words(vocabulary, tokens, own - _STANDS_OUT * scores[tokens].median()))[:WORDS]


def _scores(readings: Readings) -> Tensor:
    shares = readings.shares
    return (shares - shares.mean(0)).clamp(min=0).square().mean(1).sqrt().nan_to_num()


def _without_echoes(readings: Readings, tokens: list[int], scores: Tensor) -> Tensor:
    """Each score, less what the token has from being like stronger ones, such as its other spellings and forms."""
    space = readings.spaces.outputs()
    directions = torch.nn.functional.normalize(space.whitened(space.vectors(tokens)), dim=1)
    return scores - (directions @ directions.T).square().tril(-1).cpu() @ scores


def _words(vocabulary: Vocabulary, tokens: list[int], scores: Tensor) -> dict[str, float]:
    """The words and pieces of words that score above 0, highest first, each in its best spelling."""
    found: dict[str, tuple[str, float]] = {}
    for score, token in sorted(zip(scores.tolist(), tokens), reverse=True):
        word = vocabulary.decode([token]).strip()
        if score > 0 and len(word) > 1 and word.isalnum():
            found.setdefault(word.lower(), (word, score))
    return dict(found.values())


def _telling(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for word in words if word.lower() not in _COMMON)[:WORDS]
