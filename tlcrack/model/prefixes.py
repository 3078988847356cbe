"""Which token sequences a KV cache holds, so that no prefix is read twice."""

from collections.abc import Sequence
from itertools import pairwise

from tlcrack.core.tokens import Tokens, common_length
from tlcrack.model.lens import Model
from tlcrack.model.tree import Tree


class PrefixCache:
    """A trie over a tree's slots."""

    def __init__(self, model: Model, slots: int) -> None:
        self.tree = Tree(model, slots, in_pieces=True)
        self.capacity = slots
        self.children: dict[tuple[int, int], int] = {}

    def path(self, row: Sequence[int]) -> list[int]:
        """The slots of the longest beginning of `row` that is held."""
        slots = []
        slot: int | None = 0
        for token in row:
            slot = self.children.get((slot or 0, token))
            if slot is None:
                break
            slots.append(slot)
        return slots

    def add(self, row: Sequence[int], slots: Sequence[int]) -> None:
        parent = 0
        for token, slot in zip(row, slots):
            parent = self.children.setdefault((parent, token), slot)

    def make_room(self, slots: int) -> None:
        """Forget everything if this many more would not fit. What is still needed is read again."""
        if self.tree.used + slots > self.capacity:
            self.children.clear()
            self.tree.used = 1


def shared_prefixes(rows: Sequence[Tokens]) -> list[Tokens]:
    """For each row, its longest beginning that another row has too."""
    order = sorted(range(len(rows)), key=rows.__getitem__)
    lengths = [0] * len(rows)
    for one, other in pairwise(order):
        common = common_length(rows[one], rows[other])
        lengths[one] = max(lengths[one], common)
        lengths[other] = common
    return [row[:length] for row, length in zip(rows, lengths)]
