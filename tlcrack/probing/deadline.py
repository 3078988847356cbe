"""Stop any search, whoever wrote it, at its next forward pass."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tlcrack.model.anatomy import token_embedding
from tlcrack.model.lens import Model


class OutOfTime(Exception):
    pass


@contextmanager
def deadline(model: Model, seconds: float) -> Iterator[None]:
    end = time.monotonic() + seconds

    def check(*_: object) -> None:
        if time.monotonic() > end:
            raise OutOfTime

    with token_embedding(model).register_forward_pre_hook(check):
        yield
