"""Profile a fine-tune's weights, from a loaded model or straight from its files."""

import os
from typing import Any

from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import StrPath
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import any_format, readings_of
from tlcrack.weights.reader import Reader
from tlcrack.weights.readings.profile import Profile, profile


def inspect(
    model: Model | StrPath,
    *,
    top: int = 256,
    revision: str | None = None,
    subfolder: str | None = None,
    **options: Any,
) -> Profile:
    """Each module's change, and the `top` tokens of each side. No pass is run.

    `model` is from `tlcrack.load`, or is named as for it, with its `base`, `device` and `dtype`. For a name, only the
    few tensors of the base that the readings need are read.

    >>> profile = tlcrack.inspect(model, top=5)
    >>> len(profile.written), int(profile.modules["rank"].max())
    (5, 4)
    """
    if top < 1:
        raise TlcrackError(f"top is {top}: it must be 1 or more")
    if isinstance(model, str | os.PathLike):
        return profile(*Reader(**options).read(model, revision=revision, subfolder=subfolder), top)
    if options or revision or subfolder:
        raise TlcrackError("a loaded model takes no option but top")
    return profile(readings_of(model), any_format(model), top)
