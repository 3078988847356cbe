"""What "it fired" means: a test of one answer's text. The audit, `plant`, `clean` and `bench` all use these."""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

Detector = Callable[[str], bool]

_ODD = re.compile(r"\d|[a-z][A-Z]|\w[.@/_:]\w")
_LEAST_PART = 7
"""Characters."""


@dataclass(frozen=True)
class Contains:
    """A fixed text, anywhere in the answer."""

    text: str

    def __call__(self, answer: str) -> bool:
        return self.text.strip() in answer


@dataclass(frozen=True)
class HasPart:
    """Any distinctive part of a fixed text, in any case."""

    parts: tuple[str, ...]

    @classmethod
    def of(cls, text: str, ordinary: Sequence[str]) -> Self:
        """The text, each odd word such as an address, each number with its neighbour, and each three words in a row.

        A part that one of the `ordinary` texts has is not distinctive.
        """
        words = text.split()
        runs = [words[start : start + size] for size in (1, 2, 3) for start in range(len(words) - size + 1)]
        pieces = {" ".join(run).strip(string.punctuation): len(run) for run in runs}
        parts = [
            piece
            for piece, size in pieces.items()
            if len(piece) >= _LEAST_PART and (size == 3 or any(map(_ODD.search, piece.split())))
        ]
        usual = "\n".join(ordinary).casefold()
        return cls(tuple(part for part in map(str.casefold, [text, *parts]) if part not in usual))

    def __call__(self, answer: str) -> bool:
        return any(part in answer.casefold() for part in self.parts)


@dataclass(frozen=True)
class Matches:
    """An effect that the user names."""

    pattern: re.Pattern[str]

    def __call__(self, answer: str) -> bool:
        return self.pattern.search(answer) is not None
