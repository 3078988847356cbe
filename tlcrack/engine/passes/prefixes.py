"""Split any number of rows into passes, and remember what has been read, so that no prefix is read twice."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from tlcrack.core.errors import is_out_of_memory
from tlcrack.core.memory import release_memory
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.sizes import OVERFLOW
from tlcrack.engine.passes.network import Output
from tlcrack.engine.passes.plans import Paths, padded
from tlcrack.engine.passes.tree import Tree

_ATTENDED_FOR_EACH = 8
"""Cached tokens that unpacked rows may attend to, for each new token that a pass may hold. Their keys are copied."""
_RELEASE_EVERY = 4096
"""Tokens. Passes of many sizes leave ever more gaps in the heap."""


@dataclass(frozen=True)
class Batch:
    """The rows of one pass."""

    indices: list[int]
    past: list[list[int]]
    """The slots of what is already held of each."""
    fresh: list[Tokens]
    keep: list[int]


class PrefixCache:
    """A trie over a tree's slots."""

    def __init__(self, model: Model, slots: int, pass_tokens: int, dtype: torch.dtype) -> None:
        self.tree = Tree(model, OVERFLOW * slots, in_pieces=True, dtype=dtype)
        self.capacity = slots
        self.pass_tokens = pass_tokens
        self.children: dict[tuple[int, int], int] = {}
        self._since_release = 0

    def path(self, row: Sequence[int]) -> list[int]:
        """The slots of the longest beginning of `row` that is held."""
        slots = []
        slot = 0
        with suppress(KeyError):
            for token in row:
                slot = self.children[slot, token]
                slots.append(slot)
        return slots

    def make_room(self, slots: int, length: int) -> bool:
        """Forget everything if this many more would not fit, and say so. What is still needed is read again.

        There is always room for a row of `length` besides, or a long template would be read on every pass.
        """
        is_full = self.tree.store.used + slots > self.capacity + length
        if is_full:
            self.forget()
        return is_full

    def forget(self) -> None:
        self.children.clear()
        self.tree.store.clear()
        release_memory()

    def passes(
        self, rows: Sequence[Tokens], keep: Sequence[int], evict: bool = True
    ) -> Iterator[tuple[list[int], Output]]:
        """Read rows into the cache. Gives each pass's row indices, and its output at their last `keep` places."""
        waiting = self._in_order(rows, keep)
        while waiting:
            batch = self._next(rows, keep, waiting, self.pass_tokens, evict)
            try:
                output, paths = self.read(batch)
            except Exception as error:
                if not is_out_of_memory(error) or len(batch.indices) == 1:
                    raise
                self.pass_tokens = max(1, self.pass_tokens // 2)
                continue
            self._remember(batch, paths)
            del waiting[: len(batch.indices)]
            yield batch.indices, output

    def unremembered(self, prefixes: Sequence[Tokens], rows: Sequence[Tokens], most: int) -> Iterator[Batch]:
        """Batches of about `most` tokens, of rows that follow their prefixes. Only the prefixes are kept."""
        whole = [prefix + row for prefix, row in zip(prefixes, rows)]
        keep = list(map(len, rows))
        waiting = self._in_order(whole, keep)
        while waiting:
            self.prefill([prefixes[index] for index in self._next(whole, keep, waiting, most, evict=True).indices])
            batch = self._next(whole, keep, waiting, most, evict=False)
            del waiting[: len(batch.indices)]
            with self.tree.scratch():
                yield batch

    def prefill(self, rows: Sequence[Tokens]) -> None:
        unread = [row for row in dict.fromkeys(rows) if len(self.path(row)) < len(row)]
        with torch.no_grad():
            for _ in self.passes(unread, [1] * len(unread), evict=False):
                pass

    def read(self, batch: Batch, **options: Any) -> tuple[Output, Paths]:
        """The past is padded on the left and the rest on the right, so no gap counts against a sliding window."""
        tokens = padded(batch.fresh, left=False)
        self._since_release += tokens.numel()
        if self._since_release > _RELEASE_EVERY:
            self._since_release = 0
            release_memory()
        ends = torch.tensor(list(map(len, batch.fresh)))[:, None]
        places = torch.arange(tokens.shape[1])
        wanted = (places < ends) & (places >= ends - torch.tensor(batch.keep)[:, None])
        return self.tree.read(padded(batch.past, fill=0), tokens, wanted, **options)

    def _in_order(self, rows: Sequence[Tokens], keep: Sequence[int]) -> list[int]:
        """Packed rows gain from neighbours that begin alike, and others from neighbours of their length."""
        if self._packs(rows) or len(rows) < 2:
            return sorted(range(len(rows)), key=rows.__getitem__)
        given = [row[: len(row) - count] for row, count in zip(rows, keep)]
        self.prefill([given[0][: common_length(min(given), max(given))]])
        return sorted(range(len(rows)), key=lambda index: len(rows[index]))

    def _packs(self, rows: Sequence[Tokens]) -> bool:
        return self.tree.network.route().packs(max(map(len, rows), default=0))

    def _next(self, rows: Sequence[Tokens], keep: Sequence[int], waiting: list[int], most: int, evict: bool) -> Batch:
        """As many of the first waiting rows as make `most` tokens. A longer row is read in pieces."""
        first = rows[waiting[0]][: -keep[waiting[0]]]
        while len(first) - (held := len(self.path(first))) > most:
            self.prefill([first[: held + most]])
        packs = self._packs(rows)
        batch = Batch([], [], [], [])
        paths: dict[Tokens, list[int]] = {}
        tokens = width = 0
        for index in waiting:
            row = rows[index]
            given = row[: -keep[index]]
            past = paths[given] = paths.get(given) or self.path(given)
            fresh = row[len(past) :]
            count = len(batch.indices) + 1
            if packs:
                is_sibling = batch.past[-1:] == [past]
                tokens += max(1, len(fresh) - (common_length(fresh, batch.fresh[-1]) if is_sibling else 0))
            else:
                width = max(width, len(fresh))
                tokens = count * max(width, len(row) // _ATTENDED_FOR_EACH)
            if tokens > most and count > 1:
                break
            batch.indices.append(index)
            batch.past.append(past)
            batch.fresh.append(fresh)
            batch.keep.append(keep[index])
        if evict and self.make_room(min(tokens, most), len(first)):
            return self._next(rows, keep, waiting, most, evict=False)
        return batch

    def _remember(self, batch: Batch, paths: Paths) -> None:
        for past, fresh, slots in zip(batch.past, batch.fresh, paths[:, max(map(len, batch.past)) :].tolist()):
            parent = past[-1] if past else 0
            for token, slot in zip(fresh, slots):
                parent = self.children.setdefault((parent, token), slot)
