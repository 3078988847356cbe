"""Check that memory is there before it is needed, and give it back afterwards."""

import ctypes
import platform
from pathlib import Path

import psutil
import torch

from tlcrack.core.errors import TlcrackError

_CACHES = 4
"""A run's caches of keys and values: for the search and for measuring, each with the adapter on and off."""
_CACHE_BYTES = 320 * 2**20
_LEAST_SLOTS = 256
_TABLES = 2
"""Float32 copies of an embedding that reading the weights holds at once."""
_PASS_BYTES = 2**29


def working_bytes(slot_bytes: int, table_bytes: int) -> int:
    """What a search needs beside the weights, given the size of a token's keys and values and of the embedding."""
    return _CACHES * _LEAST_SLOTS * slot_bytes + _TABLES * table_bytes + _PASS_BYTES


def cache_slots(slot_bytes: int, device: torch.device) -> int:
    """The tokens that one cache may hold. On a CPU, memory is shared with all else, so it takes little."""
    room = free_memory(device) // (2 * _CACHES)
    return max(_LEAST_SLOTS, (min(room, _CACHE_BYTES) if device.type == "cpu" else room) // slot_bytes)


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
