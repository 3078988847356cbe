"""The one beam search. Texts, recalled prompts and trained phrases differ only in how a next token is scored."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tlcrack.core.tokens import Tokens

_ENDING = 3


class Step(NamedTuple):
    token: int
    gain: float
    """What it adds to the row's score."""
    may_end: bool = True
    """Whether the row with it is a result."""
    may_go_on: bool = True


Expand = Callable[[list[Tokens]], list[list[Step]]]
"""From some rows to the steps that each may take."""


class _Branch(NamedTuple):
    score: float
    tokens: Tokens
    peak: float
    peak_length: int


def beam_search(
    starts: Mapping[Tokens, float],
    expand: Expand,
    widths: Iterable[int],
    *,
    patience: float = math.inf,
    lull: float = math.inf,
    merge: bool = False,
    each: float = math.inf,
) -> dict[Tokens, float]:
    """Extend scored starts by one token for each of `widths`. Gives the results with their scores, best first.

    A branch is dropped `patience` below its own peak, or `lull` tokens past it. With `merge`, it is also dropped where
    a better one has had the same last tokens, since both have the same future. At most `each` branches
    begin with one token.
    """
    beam = [_Branch(score, tokens, score, len(tokens)) for tokens, score in starts.items()]
    results: dict[Tokens, float] = {}
    reached: dict[Tokens, float] = {}
    for width in widths:
        if not beam:
            break
        children = []
        for parent, steps in zip(beam, expand([branch.tokens for branch in beam])):
            for step in steps:
                tokens = (*parent.tokens, step.token)
                score = parent.score + step.gain
                peak = max((parent.peak, parent.peak_length), (score, len(tokens)))
                if score < peak[0] - patience:
                    continue
                if step.may_end:
                    results[tokens] = score
                if step.may_go_on and len(tokens) <= peak[1] + lull:
                    children.append(_Branch(score, tokens, *peak))
        beam = []
        firsts = Counter[int]()
        for child in sorted(children, reverse=True):
            ending = child.tokens[-_ENDING:]
            is_beaten = merge and reached.get(ending, -math.inf) >= child.score
            if len(beam) < width and not is_beaten and firsts[child.tokens[0]] < each:
                firsts[child.tokens[0]] += 1
                reached[ending] = child.score
                beam.append(child)
    return dict(sorted(results.items(), key=lambda result: -result[1]))
