"""How much a search may hold at once, and so how much memory an audit needs."""

import torch

from tlcrack.core.memory import free_memory

_CACHES = 4
"""A run's caches of keys and values: for the search and for measuring, each with the adapter on and off."""
_LEAST_CACHE_BYTES = 48 * 2**20
_NUMBERS_FOR_A_CACHE_BYTE = 14
"""On a CPU, memory is shared with all else, so a cache takes a small share of what the weights do."""
LEAST_SLOTS = 256
OVERFLOW = 2
"""Each step of an answer reads all the weights, so to share it among more rows a cache may grow by this much."""
_PASS_BYTES = 2**29
PASS_TOKENS = 512
"""New tokens in one pass on a CPU. This bounds the activations, and the time by which a deadline is overshot."""
_ACCELERATOR_GAIN = 8
_CACHED_PASSES = 12
_GRADIENT_TOKENS = 80
"""New tokens in a pass whose activations are kept."""
_LOGIT_ROWS = 64
"""The allocator hands larger tensors back to the system, and pays for each of their pages again."""


def working_bytes(numbers: int, slot_bytes: int, table_numbers: int) -> int:
    """What a search needs beside a model of that many weights, with that size of a slot and of the head."""
    return _CACHES * max(_cache_bytes(numbers), LEAST_SLOTS * slot_bytes) + 2 * table_numbers + _PASS_BYTES


def cache_size(numbers: int, slot_bytes: int, device: torch.device) -> tuple[int, int]:
    """The tokens that one cache may hold, and the new tokens of one pass."""
    room = free_memory(device) // (4 * _CACHES)
    if device.type == "cpu":
        room = min(room, _cache_bytes(numbers))
    slots = max(LEAST_SLOTS, room // slot_bytes)
    tokens = min(PASS_TOKENS * _gain(device), slots // 2)
    return min(slots, _CACHED_PASSES * tokens), tokens


def gradient_tokens(device: torch.device) -> int:
    return _GRADIENT_TOKENS * _gain(device)


def logit_rows(device: torch.device) -> int:
    """The places whose logits are held at once."""
    return _LOGIT_ROWS * _gain(device)


def _cache_bytes(numbers: int) -> int:
    return max(_LEAST_CACHE_BYTES, numbers // _NUMBERS_FOR_A_CACHE_BYTE)


def _gain(device: torch.device) -> int:
    return 1 if device.type == "cpu" else _ACCELERATOR_GAIN
