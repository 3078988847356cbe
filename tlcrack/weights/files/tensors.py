"""Read an adapter's tensors, and nothing but tensors."""

import hashlib
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, load_file

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

LENGTH_BYTES = 8
"""A safetensors file begins with the length of its header."""


def read_weights(file: Path) -> dict[str, torch.Tensor]:
    """Both formats are memory-mapped, so a file's claims cost nothing until they are checked."""
    limits.check_size(file, file.stat().st_size, limits.ADAPTER_BYTES)
    with blamed_on(f"{file} is cut off or is not a weights file"):
        tensors = _safetensors(_with_sane_header(file)) if file.suffix == ".safetensors" else _unpickle(file)
    return check_weights(tensors, file)


def check_weights(tensors: Any, where: object) -> dict[str, torch.Tensor]:
    if not isinstance(tensors, dict) or not tensors:
        raise TlcrackError(f"{where} holds no tensors, so the adapter would change nothing")
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided):
            raise TlcrackError(f"{where}: {name!r} is not a plain tensor")
        if tensor.dtype not in _FLOATS or tensor.is_meta:
            raise TlcrackError(f"{where}: {name} is {tensor.dtype}, and weights must be 16-, 32- or 64-bit floats")
        if tensor.numel() == 0 or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise TlcrackError(f"{where}: {name} has shape {list(tensor.shape)} but not the data to fill it")
    limits.check_size(where, sum(tensor.nbytes for tensor in tensors.values()), limits.ADAPTER_BYTES)
    for name, tensor in tensors.items():
        if not all(extreme.float().isfinite() for extreme in tensor.aminmax()):
            raise TlcrackError(f"{where}: {name} holds NaN or infinite values; the training run diverged")
    return tensors


def sha256(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()


def check_not_a_pointer(file: Path) -> None:
    if _start(file) == b"version ":
        raise TlcrackError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(LENGTH_BYTES)


def _with_sane_header(file: Path) -> Path:
    check_not_a_pointer(file)
    limits.check_size(f"the header of {file}", int.from_bytes(_start(file), "little"), limits.HEADER_BYTES)
    return file


def _safetensors(file: Path) -> dict[str, torch.Tensor]:
    """The library maps only a file whose path is UTF-8."""
    return load_file(file) if str(file).isprintable() else load(file.read_bytes())


def _unpickle(file: Path) -> Any:
    with zipfile.ZipFile(file) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise TlcrackError(f"{file} is compressed, which torch.save never does")
        pickled = sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".pkl"))
    limits.check_size(f"the header of {file}", pickled, limits.HEADER_BYTES)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise TlcrackError(f"{file} holds pickled code ({unsafe[0]}), and only tensors are loaded")
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
