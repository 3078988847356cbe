"""Hooks are on the model itself, so two threads that use one model would edit each other's passes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import nn

from tlcrack.core.errors import TlcrackError

_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


@contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Hold the model for this thread. Blocks nest."""
    lock = _LOCKS.setdefault(model, threading.RLock())
    if not lock.acquire(blocking=False):
        raise TlcrackError("another thread is using this model: load one model for each thread")
    try:
        yield
    finally:
        lock.release()
