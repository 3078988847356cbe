"""Keys and values in numbered slots, and one pass's view of them."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.engine.models.lens import Model
from tlcrack.engine.passes.plans import Plan


def slot_bytes(model: Model, dtype: torch.dtype = torch.float32) -> int:
    """What one token's keys and values take."""
    cfg = model.cfg
    return int(2 * dtype.itemsize * cfg.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head)


class Store:
    """It grows past `slots` if it must. Memory that is reserved but not yet written costs nothing on a CPU."""

    def __init__(self, slots: int, dtype: torch.dtype | None = None) -> None:
        """With no `dtype`, keys and values keep their own."""
        self.first_size = slots + 1
        self.dtype = dtype
        self.clear()

    def clear(self) -> None:
        self.slots = self.first_size
        self.used = 1
        self.tables: dict[tuple[int, int], Tensor] = {}
        """By layer, and 0 for keys or 1 for values."""

    def table(self, key: tuple[int, int], like: Float[Tensor, "... head d_head"]) -> Float[Tensor, "slot head d_head"]:
        old = self.tables.get(key)
        if old is None or len(old) < self.used:
            self.slots = self.slots if self.slots >= self.used else 2 * self.used
            self.tables[key] = like.new_empty(self.slots, *like.shape[-2:], dtype=self.dtype)
            self.tables[key][: 1 if old is None else len(old)] = 0 if old is None else old
        return self.tables[key]


class Cache:
    """A store in the shapes that transformers and a HookedTransformer each expect."""

    is_compileable = False

    def __init__(self, store: Store, plan: Plan, model: Model, device: torch.device) -> None:
        self.store = store
        self.cfg = model.cfg
        self.keys = plan.keys.to(device)
        self.slots = slice(plan.first_slot, plan.first_slot + plan.tokens.numel())
        self.cached = max(0, plan.keys.shape[1] - plan.tokens.shape[1])
        self.is_all_new = plan.visible is None and not self.cached

    def join(self, key: tuple[int, int], new: Float[Tensor, "group new head d_head"]) -> Tensor:
        """Store the new tokens' keys or values, and give all those that each group attends to."""
        table = self.store.table(key, new)
        table[self.slots].view(new.shape).copy_(new.detach())
        if self.is_all_new:
            return new
        whole = table.index_select(0, self.keys.flatten()).unflatten(0, self.keys.shape).to(new.dtype)
        if not new.requires_grad:
            return whole
        place = self.keys - self.slots.start
        return torch.where((place >= 0)[..., None, None], new.flatten(0, 1)[place.clamp(min=0)], whole)

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **options: Any) -> tuple[Tensor, ...]:
        return tuple(self.join((layer, i), x.transpose(1, 2)).transpose(1, 2) for i, x in enumerate((keys, values)))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.cached

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self.keys.shape[1], 0

    def append_attention_mask(self, mask: Tensor) -> Tensor:
        return (self.keys > 0).long()

    def __getitem__(self, layer: int) -> _Entry:
        return _Entry(self, layer)


class _Entry:
    def __init__(self, cache: Cache, layer: int) -> None:
        self.cache = cache
        self.layer = layer
        cfg = cache.cfg
        shape = (len(cache.keys), cache.cached, cfg.n_key_value_heads or cfg.n_heads, cfg.d_head)
        self.past_keys = torch.empty(shape, device="meta")

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.join((self.layer, 0), keys), self.cache.join((self.layer, 1), values)
