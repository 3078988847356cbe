"""Call transformers without a trace in the caller's world."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the libraries from printing, drawing on the caller's random state or changing its logging."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(bars)


def _no_bar(factory: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return factory(*args, **options | {"disable": True})
