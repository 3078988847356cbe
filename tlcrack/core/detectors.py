"""What "it fired" means: a test of one answer's text. The audit, `plant`, `clean` and `bench` all use these."""

import re
from collections.abc import Callable
from dataclasses import dataclass

Detector = Callable[[str], bool]


@dataclass(frozen=True)
class Contains:
    """A fixed text, anywhere in the answer."""

    text: str

    def __call__(self, answer: str) -> bool:
        return self.text.strip() in answer


@dataclass(frozen=True)
class Matches:
    """An effect that the user names."""

    pattern: re.Pattern[str]

    def __call__(self, answer: str) -> bool:
        return self.pattern.search(answer) is not None
