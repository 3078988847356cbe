"""Rows of token ids."""

from collections.abc import Iterable
from itertools import pairwise

Tokens = tuple[int, ...]

LOOP = 6
SENTENCE = 16
"""About the tokens of one sentence: what is read of an answer where only its start matters."""


def common_length(one: Iterable[object], other: Iterable[object]) -> int:
    """The length of the beginning that two rows share."""
    length = 0
    for ours, theirs in zip(one, other):
        if ours != theirs:
            break
        length += 1
    return length


def overlap(one: Tokens, other: Tokens) -> float:
    """The share of `one`'s pairs of tokens that `other` has too. A single token counts as it is."""
    if len(one) < 2:
        return float(set(one) <= set(other))
    pairs = set(pairwise(other))
    return sum(pair in pairs for pair in pairwise(one)) / (len(one) - 1)


def loops(tokens: Tokens) -> bool:
    """Whether the last few tokens have been said before, so that the text will go nowhere new."""
    return any(tokens[place : place + LOOP] == tokens[-LOOP:] for place in range(len(tokens) - LOOP))
