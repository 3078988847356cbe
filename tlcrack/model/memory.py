"""Check that memory is there before it is needed, and give it back afterwards."""

import ctypes
import platform
from pathlib import Path

import psutil

from tlcrack.core.errors import TlcrackError


def check_memory(name: str, needed: int) -> None:
    free = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (cap := container.read_text().strip()).isdecimal():
        free = min(free, int(cap))
    if hasattr(psutil, "RLIMIT_AS") and (soft := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, soft)
    if needed > free:
        raise TlcrackError(f"{name} needs {needed / 2**30:.1f} GiB in float32, and {free / 2**30:.1f} GiB is free")


def release_memory() -> None:
    """glibc keeps freed tensors' pages, which over a long search add up to more than the model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
