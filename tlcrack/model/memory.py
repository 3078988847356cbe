"""Check that memory is there before it is needed, and give it back afterwards."""

import ctypes
import platform
from pathlib import Path

import psutil
import torch

from tlcrack.core.errors import TlcrackError


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on a device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (cap := container.read_text().strip()).isdecimal():
        free = min(free, int(cap) - psutil.Process().memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (soft := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, soft - psutil.Process().memory_info().vms)
    return int(free)


def check_memory(what: str, needed: int, device: torch.device) -> None:
    free = free_memory(device)
    if needed > free:
        raise TlcrackError(f"{what} needs {needed / 2**30:.1f} GiB on {device}, and {free / 2**30:.1f} GiB is free")


def release_memory() -> None:
    """glibc keeps freed tensors' pages, which over a long search add up to more than the model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
