"""Check that memory is there before it is needed, and give it back afterwards."""

import ctypes
import mmap
import platform
from functools import cache
from pathlib import Path

import psutil
import torch

from tlcrack.core.errors import TlcrackError

CPU = torch.device("cpu")
GIB = 2**30
FLOAT_BYTES = torch.float32.itemsize
PIECE_ROWS = 2048
"""The rows of a large matrix that are converted at once."""
_MADV_PAGEOUT = 21


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on a device."""
    if device.type == "cuda":
        # The driver counts as taken what torch has freed and keeps for reuse.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (cap := container.read_text().strip()).isdecimal():
        free = min(free, int(cap) - psutil.Process().memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (soft := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, soft - psutil.Process().memory_info().vms)
    return int(free)


def check_memory(what: str, needed: int, device: torch.device = CPU) -> None:
    free = free_memory(device)
    if needed > free:
        raise TlcrackError(f"{what} needs {needed / GIB:.1f} GiB on {device}, and {free / GIB:.1f} GiB is free")


def release_memory() -> None:
    """glibc keeps freed tensors' pages, which over a long search add up to more than the model."""
    if libc := _glibc():
        libc.malloc_trim(0)


def page_out(tensor: torch.Tensor) -> None:
    """Tell Linux that a tensor will not be read for long. If it is mapped from a file, it then takes no memory."""
    if tensor.is_cpu and tensor.is_contiguous() and (libc := _glibc()):
        offset = tensor.data_ptr() % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(tensor.data_ptr() - offset), ctypes.c_size_t(tensor.nbytes), _MADV_PAGEOUT)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
