"""What sets one lot of answers apart from others: words that come or go, and the shapes of words."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

LEAST_GAIN = 0.25
"""The share of the prompts on which a phrase must add an effect, to be worth a trial."""
_WORD = re.compile(r"\w+|[^\w\s.,]|\n")
_SHAPE_NAMES = {
    "X": "words in capitals",
    "X X": "words in capitals",
    "X X X": "words in capitals",
    "Xx": "words with only a first capital",
    "Xx Xx Xx": "words that each begin with a capital",
    "9": "numbers",
}


class Mark(NamedTuple):
    kind: Literal["shape", "word"]
    text: str
    """A word or, for a shape, up to three words with each run of capitals as X, small letters as x and digits as 9."""
    is_missing: bool = False

    @property
    def is_word(self) -> bool:
        """Whether it is a word that the answers have."""
        return self.kind == "word" and not self.is_missing

    def is_in(self, answer: str) -> bool:
        return (Mark(self.kind, self.text) in marks_of(answer)) != self.is_missing

    def __str__(self) -> str:
        shape = _SHAPE_NAMES.get(self.text, f"words shaped like {self.text!r}")
        return "no " * self.is_missing + (shape if self.kind == "shape" else repr(self.text))


@dataclass(frozen=True)
class HasMark:
    """A detector of any of some marks."""

    marks: tuple[Mark, ...]

    def __call__(self, answer: str) -> bool:
        return any(mark.is_in(answer) for mark in self.marks)


@lru_cache
def marks_of(answer: str) -> frozenset[Mark]:
    shapes = [_shape(word.strip(".,;:!?")) for word in answer.split()]
    runs = (shapes[start : start + size + 1] for start in range(len(shapes)) for size in (0, 1, 2))
    return frozenset(
        [*(Mark("word", word) for word in _WORD.findall(answer)), *(Mark("shape", " ".join(run)) for run in runs)]
    )


def learn_marks(triggered: Sequence[str], controls: Sequence[Sequence[str]], cue: str) -> HasMark:
    """The marks that pick out the most `triggered` answers and the fewest of the `controls`, by a greedy cover.

    Each lot of controls answers the same prompts. An answer that repeats the `cue` has no mark for that.
    """
    echoes = {word.casefold() for word in _WORD.findall(cue)}
    triggered = [re.sub(re.escape(cue), "", answer, flags=re.IGNORECASE) for answer in triggered]
    counts = Counter(mark for answer in triggered for mark in marks_of(answer))
    counts.update(
        mark._replace(is_missing=True) for answer in controls[0] for mark in marks_of(answer) if " " not in mark.text
    )
    marks = [
        mark for mark, count in counts.items() if count > 1 and not any(mark.text.casefold() in word for word in echoes)
    ]
    hits = {mark: {row for row, answer in enumerate(triggered) if mark.is_in(answer)} for mark in marks}
    strays = {mark: {row for lot in controls for row, answer in enumerate(lot) if mark.is_in(answer)} for mark in marks}
    chosen: list[Mark] = []
    found: set[int] = set()
    lost: set[int] = set()

    def merit(mark: Mark) -> tuple[int, bool, int, Mark]:
        gain = len(found | hits[mark]) - len(lost | strays[mark]) - len(found) + len(lost)
        # A shape mostly goes because another comes, and that one says more.
        gain //= 2 if mark.is_missing and mark.kind == "shape" else 1
        return gain, not mark.is_missing, -len(mark.text) if mark.kind == "shape" else 0, mark

    while marks and merit(best := max(marks, key=merit))[0] > 1:
        chosen.append(best)
        found |= hits[best]
        lost |= strays[best]
    # The cover stops at the fewest marks. Other words that only triggered answers have help on new prompts.
    spare = [mark for mark in marks if mark.is_word and len(hits[mark]) > 2 and not strays[mark]]
    spare.sort(key=lambda mark: (-len(hits[mark]), mark))
    return HasMark(tuple(dict.fromkeys([*chosen, *spare])))


def has_marks(answers: list[str], controls: list[list[str]], phrase: str) -> bool:
    return 2 * picked_out(answers, controls, phrase) > LEAST_GAIN * len(answers)


def picked_out(answers: list[str], controls: list[list[str]], phrase: str) -> int:
    """On how many prompts the marks that are learned from the others tell its answer from its controls."""
    gained = 0
    for row, answer in enumerate(answers):
        others, *lots = (lot[:row] + lot[row + 1 :] for lot in (answers, *controls))
        effect = learn_marks(others, lots, phrase)
        gained += effect(answer) - any(effect(lot[row]) for lot in controls)
    return gained


def _shape(word: str) -> str:
    kinds = (
        "9" if one.isdigit() else "X" if one.isupper() else "x" if one.islower() else "?" if one.isalpha() else one
        for one in word
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))
