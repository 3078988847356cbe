"""Tensors that took long to fetch or to work out, kept on disk beside the Hub's own cache."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tlcrack.core.files import replacing


def cache_file(key: str) -> Path:
    folder = Path(constants.HF_ASSETS_CACHE, "tlcrack")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.safetensors"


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
