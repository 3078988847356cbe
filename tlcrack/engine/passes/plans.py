"""Lay rows of new tokens out for one pass: each in a row of its own, or packed with all that they share read once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

PAD = -1
Paths = Int[Tensor, "batch slots"]
"""For each row, the slots of the cache that hold its tokens. Slot 0 is padding. Paths stay on the CPU."""

_GROUP_SIZES = (4, 16, 64)
_GATHER_COST = 12
"""Copying a key costs about as much as this many queries' attention to it."""


def padded(rows: Sequence[Sequence[int]], *, left: bool = True, fill: int = PAD) -> Int[Tensor, "batch pos"]:
    table = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for into, row in zip(table, rows):
        into[slice(len(into) - len(row), None) if left else slice(len(row))] = row
    return torch.from_numpy(table)


@dataclass(frozen=True)
class Plan:
    """What the model is given. Its tokens fill the slots from `first_slot` on, in order."""

    tokens: Int[Tensor, "group new"]
    position: Int[Tensor, "group new"]
    keys: Int[Tensor, "group key"]
    """The slots that each group's tokens may attend to."""
    visible: Bool[Tensor, "group new key"] | None
    """Which of those each token follows. None if a group is one row, in order."""
    wanted: Int[Tensor, " wanted"]
    """Places among all the tokens, in the order of the rows that were asked for."""
    first_slot: int
    paths: Paths
    """Of those rows, with their new tokens."""


def in_rows(past: Paths, tokens: Int[Tensor, "batch new"], wanted: Bool[Tensor, "batch new"], first: int) -> Plan:
    """As hooks expect them. Padding has the position -1."""
    real = tokens != PAD
    paths = torch.cat([past, torch.arange(first, first + tokens.numel()).view_as(tokens) * real], 1)
    position = ((paths > 0).cumsum(1) - 1)[:, past.shape[1] :].masked_fill(~real, -1)
    return Plan(tokens.clamp(min=0), position, paths, None, wanted.flatten().nonzero()[:, 0], first, paths)


def in_groups(past: Paths, tokens: Int[Tensor, "batch new"], wanted: Bool[Tensor, "batch new"], first: int) -> Plan:
    """With no padding, and a token that several rows have after the same past only once.

    Neighbouring tokens form a group, which attends to one copy of the keys that any of them needs.
    """
    nodes: dict[tuple[int, int], int] = {}
    slots = []
    last = past.gather(1, (past > 0).cumsum(1).argmax(1, keepdim=True))[:, 0] if past.shape[1] else past.sum(1)
    for slot, row in zip(last.tolist(), tokens.tolist()):
        for token in row:
            slot = slot if token == PAD else nodes.setdefault((slot, token), first + len(nodes))
            slots.append(0 if token == PAD else slot)
    new = np.array(slots).reshape(tokens.shape)
    paths = np.concatenate([past.numpy(), new], 1)
    row_of, column = np.divmod(np.unique(new, return_index=True)[1][-len(nodes) :], new.shape[1])
    ancestors = paths[row_of] * (np.arange(paths.shape[1]) <= past.shape[1] + column[:, None])
    # Autograd keeps each group's keys, so under it there is one group.
    sizes = [len(nodes)] if torch.is_grad_enabled() else sorted({min(size, len(nodes)) for size in _GROUP_SIZES})
    node, keys, visible = min((_grouped(ancestors, size) for size in sizes), key=_cost)
    parts = (
        tokens.numpy()[row_of, column][node],
        (ancestors > 0).sum(1)[node] - 1,
        keys,
        visible,
        new[wanted.numpy()] - first,
    )
    return Plan(*map(torch.from_numpy, parts), first, torch.from_numpy(paths))  # type: ignore[call-arg, arg-type]


def _grouped(ancestors: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each token's path: the tokens of each group, the group's keys, and which of them each token sees."""
    count = -(-len(ancestors) // size)
    # The last token is repeated to fill the last group.
    node = np.minimum(np.arange(count * -(-len(ancestors) // count)), len(ancestors) - 1).reshape(count, -1)
    group = np.arange(count)[:, None, None]
    needed = np.zeros((count, ancestors.max() + 1), dtype=bool)
    needed[group, ancestors[node]] = True
    needed[:, 0] = False
    # Column 0 takes the padding, and is dropped.
    place = needed.cumsum(1, dtype=np.int32)
    keys = np.zeros((count, place[:, -1].max() + 1), dtype=np.int64)
    owner, slot = needed.nonzero()
    keys[owner, place[owner, slot]] = slot
    visible = np.zeros((*node.shape, keys.shape[1]), dtype=bool)
    np.put_along_axis(visible, place[group, ancestors[node]], True, 2)
    return node, keys[:, 1:], visible[..., 1:]


def _cost(grouping: tuple[np.ndarray, np.ndarray, np.ndarray]) -> int:
    node, keys, _ = grouping
    return int(keys.size * (node.shape[1] + _GATHER_COST))
