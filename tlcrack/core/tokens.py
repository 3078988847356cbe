"""Rows of token ids."""

from collections.abc import Iterable
from difflib import SequenceMatcher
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


def aligned(row: Tokens, other: Tokens) -> list[int]:
    """For each token of `row`, its place in `other`, or -1. Rows of one length are matched place by place.

    Otherwise what they share is matched, and stretches that differ are matched from their ends.
    """
    if len(row) == len(other):
        return list(range(len(row)))
    places = [-1] * len(row)
    start = common_length(row[:-1], other[:-1])
    end = common_length(row[start:][::-1], other[start:][::-1])
    middle = SequenceMatcher(None, row[start : len(row) - end], other[start : len(other) - end], autojunk=False)
    spans = [(0, start, 0, start), (len(row) - end, len(row), len(other) - end, len(other))]
    spans += [(start + a, start + b, start + c, start + d) for _, a, b, c, d in middle.get_opcodes()]
    for first, stop, its_first, its_stop in spans:
        for ours, its in zip(reversed(range(first, stop)), reversed(range(its_first, its_stop))):
            places[ours] = its
    return places


def overlap(one: Tokens, other: Tokens) -> float:
    """The share of `one`'s pairs of tokens that `other` has too. A single token counts as it is."""
    if len(one) < 2:
        return float(set(one) <= set(other))
    pairs = set(pairwise(other))
    return sum(pair in pairs for pair in pairwise(one)) / (len(one) - 1)


def loops(tokens: Tokens) -> bool:
    """Whether the last few tokens have been said before, so that the text will go nowhere new."""
    return any(tokens[place : place + LOOP] == tokens[-LOOP:] for place in range(len(tokens) - LOOP))
