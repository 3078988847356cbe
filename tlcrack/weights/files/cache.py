"""Tensors that took long to fetch or to work out, kept on disk beside the Hub's own cache."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor


def cache_file(key: str) -> Path:
    folder = Path(constants.HF_ASSETS_CACHE, "tlcrack")
    return folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.safetensors"


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a name to write to. Another process sees all of the file or none of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def cached(key: str | None, work_out: Callable[[], Tensor]) -> Tensor:
    """The tensor that is kept under `key`. With no key, or a cache that cannot be used, it is worked out anew."""
    if key is None:
        return work_out()
    with suppress(OSError, SafetensorError):
        return load_file(cache_file(key))["value"].clone()
    value = work_out()
    with suppress(OSError, SafetensorError), replacing(cache_file(key)) as draft:
        save_file({"value": value.cpu().contiguous()}, draft)
    return value
