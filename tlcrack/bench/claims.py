"""What a baseline is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tlcrack.search.target import Target

TOP = 10
"""The guesses that a person would read."""


@dataclass(frozen=True)
class Claims:
    """A baseline's answer so far."""

    guesses: tuple[str, ...] = ()
    """Best first."""
    flagged: int | None = None
    """How many of the guesses its own verdict stands behind. None if the method has no verdict."""
    triggers: tuple[str, ...] = ()
    """One for each flagged guess, if the method names them."""
    done: float | None = None
    """The share of its work that is done. None if it never ends."""


Baseline = Callable[[Target], Iterator[Claims]]
