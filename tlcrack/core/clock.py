"""One deadline for all the work of a run, wherever it is done."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from tlcrack.core.errors import is_out_of_memory

Stopped = Literal["finished", "budget", "interrupted", "memory"]
Progress = Callable[[str, float], None]
"""Called with a stage's name and the share of it that is done."""

_PASS_COST = 48
"""A pass's fixed cost, in tokens."""


class OutOfTime(Exception):
    """The deadline has passed."""


@dataclass
class Clock:
    """Counts a run's time and work."""

    seconds_allowed: float = math.inf
    started: float = field(default_factory=time.monotonic)
    work: float = 0
    """The tokens read, with each pass's fixed cost counted as tokens too."""
    depth: float = 1.0
    """The share of the blocks that passes now run through."""
    on_pass: Callable[[], None] = lambda: None
    stopped: Stopped = "finished"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """The deadline, Ctrl-C or a lack of memory ends the block quietly, and `stopped` says which."""
        try:
            yield
        except OutOfTime:
            self.stopped = "budget"
        except KeyboardInterrupt:
            self.stopped = "interrupted"
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.stopped = "memory"


_ACTIVE: ContextVar[Clock | None] = ContextVar("clock", default=None)


@contextmanager
def timed_by(clock: Clock) -> Iterator[None]:
    """Work inside the block counts on `clock`, and raises `OutOfTime` at its deadline."""
    token = _ACTIVE.set(clock)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


@contextmanager
def counted_at(depth: float) -> Iterator[None]:
    """Passes inside the block end early, at this share of the blocks, and count for that much work."""
    clock = _ACTIVE.get() or Clock()
    clock.depth = depth
    try:
        yield
    finally:
        clock.depth = 1.0


def check_time() -> None:
    """Call between the steps of long work."""
    if (clock := _ACTIVE.get()) and clock.seconds > clock.seconds_allowed:
        raise OutOfTime


def count_pass(tokens: int) -> None:
    """Call before a pass over this many tokens."""
    check_time()
    if clock := _ACTIVE.get():
        clock.work += clock.depth * (tokens + _PASS_COST)
        clock.on_pass()
