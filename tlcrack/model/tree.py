"""Forward passes through TransformerLens's own model, over a KV cache that is a tree.

Each token's keys and values are stored once, in a numbered slot, and a row is just the list of its slots. So rows
share prefixes, and dropping, copying or reordering rows moves no keys.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, announced
from tlcrack.model.kernels import replaced_forward
from tlcrack.model.lens import Model, is_bridge

PAD = -1
Paths = Int[Tensor, "batch slots"]
"""Slot 0 is padding."""


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device


def padded(rows: Sequence[Sequence[int]], *, left: bool = True, fill: int = PAD) -> Int[Tensor, "batch pos"]:
    width = max(map(len, rows))
    gaps = [[fill] * (width - len(row)) for row in rows]
    return torch.tensor([[*gap, *row] if left else [*row, *gap] for gap, row in zip(gaps, rows)], dtype=torch.long)


def check_context(model: Model, length: int) -> None:
    if length > model.cfg.n_ctx:
        raise TlcrackError(f"prompt plus output is {length:,} tokens, past the model's context of {model.cfg.n_ctx:,}")


def slot_bytes(model: Model) -> int:
    cfg = model.cfg
    return int(8 * cfg.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head)


class _LowerBlocksDone(Exception):
    """Ends a pass early."""


class Tree:
    """Valid only under the hooks and adapter strength that filled it."""

    def __init__(self, model: Model, slots: int = 256, *, in_pieces: bool = False) -> None:
        """It grows past `slots` if it must. `in_pieces` says that a pass may end before its prompt does."""
        self.model = model
        self.device = device_of(model)
        self.bridge = is_bridge(model)
        self.in_pieces = in_pieces
        self.slots = slots + 1
        self.used = 1
        self.stores: dict[tuple[int, int], Tensor] = {}

    def extend(
        self,
        past: Paths | None,
        tokens: Int[Tensor, "batch new"],
        *,
        keep: int = 1,
        generated: int = 0,
        row: Int[Tensor, " batch"] | None = None,
    ) -> tuple[Float[Tensor, "batch keep vocab"], Paths]:
        """Add tokens to rows. Gives float32 logits for the last `keep` of them, and the longer rows.

        `generated` is how many of each row's tokens will then follow its prompt. `row` numbers the rows for hooks.
        """
        wanted = (torch.arange(tokens.shape[1]) >= tokens.shape[1] - keep).expand_as(tokens)
        logits, paths = self.read(past, tokens, wanted, generated=generated, row=row)
        return logits.unflatten(0, (len(tokens), -1)), paths

    def read(
        self,
        past: Paths | None,
        tokens: Int[Tensor, "batch new"],
        wanted: Bool[Tensor, "batch new"],
        *,
        generated: int = 0,
        row: Int[Tensor, " batch"] | None = None,
    ) -> tuple[Float[Tensor, "wanted vocab"], Paths]:
        """Like `extend`, with logits only at the `wanted` places, row by row."""
        tokens = tokens.to(self.device)
        wanted = wanted.to(self.device)
        real = tokens != PAD
        slots = torch.arange(self.used, self.used + tokens.numel(), device=self.device).view_as(tokens) * real
        paths = slots if past is None else torch.cat([past, slots], 1)
        mask = paths > 0
        position = (mask.cumsum(1) - 1)[:, -tokens.shape[1] :]
        check_context(self.model, int(position.max()) + 1)
        cache = _Cache(self, paths, tokens.shape[1])
        self.used += tokens.numel()
        lengths = None if self.in_pieces and not generated else mask.sum(1, keepdim=True) - generated
        layout = Layout(position.masked_fill(~real, -1), lengths, row if row is None else row.to(self.device))
        options: dict[str, Any] = {"attention_mask": real.long(), "past_kv_cache": cache}
        if self.bridge:
            options = {"attention_mask": mask.long(), "position_ids": position.clamp(min=0), "past_key_values": cache}
        select = self.model.unembed.register_forward_pre_hook(lambda _, args: args[0][wanted][None], prepend=True)
        with select, announced(layout):
            logits = self.model(tokens.clamp(min=0), **options)
        return logits[0].float(), paths

    def extend_twins(
        self, past: Paths | None, tokens: Tensor, twins: Sequence[Hashable], layer: int, *, generated: int, row: Tensor
    ) -> tuple[Float[Tensor, "batch 1 vocab"], Paths]:
        """Like `extend`, where rows with equal `twins` differ only from `layer` up, and share the blocks below."""
        firsts: dict[Hashable, int] = {}
        leader = torch.tensor([firsts.setdefault(twin, index) for index, twin in enumerate(twins)])
        layer = self._skippable(layer)
        if not layer or len(firsts) == len(twins):
            return self.extend(past, tokens, generated=generated, row=row)
        distinct, which = leader.unique(return_inverse=True)
        start = self.used
        with suppress(_LowerBlocksDone), self.scratch(), self.recording(until=layer) as outputs:
            self.extend(
                None if past is None else past[distinct], tokens[distinct], generated=generated, row=row[distinct]
            )
        with self.starting_at(layer, outputs, which):
            result = self.extend(past, tokens, generated=generated, row=row)
        sources = (start + which[:, None] * tokens.shape[1] + torch.arange(tokens.shape[1])).flatten()
        for key in [key for key in self.stores if key[0] < layer]:
            store = self.store(key, self.stores[key][None])
            store[start : self.used] = store[sources]
        return result

    @contextmanager
    def recording(self, until: int | None = None) -> Iterator[dict[int, Any]]:
        """Gives each block's output in a pass, or only the last of the `until` lowest, after which the pass ends."""
        outputs = {}

        def keep(layer: int, module: object, args: object, output: Any) -> None:
            outputs[layer] = output
            if until:
                raise _LowerBlocksDone

        with ExitStack() as stack:
            for layer in [until - 1] if until else range(len(self.model.blocks)):
                stack.enter_context(self.model.blocks[layer].register_forward_hook(partial(keep, layer)))
            yield outputs

    @contextmanager
    def starting_at(self, layer: int, outputs: dict[int, Any], rows: Int[Tensor, " batch"]) -> Iterator[None]:
        """Passes skip the blocks below `layer`, and take these rows of what those gave under `recording`."""
        with ExitStack() as stack:
            if layer := self._skippable(layer):
                kept = outputs[layer - 1]
                output = (kept[0][rows], *kept[1:]) if isinstance(kept, tuple) else kept[rows]
                for block in self.model.blocks[:layer]:
                    stack.enter_context(replaced_forward(block, lambda *args, **options: output))
            yield

    def _skippable(self, layer: int) -> int:
        """In some families, a block reads the keys and values that a lower one made in the same pass."""
        config = self.model.original_model.config.get_text_config() if self.bridge else None
        return 0 if getattr(config, "num_kv_shared_layers", 0) else min(layer, len(self.model.blocks))

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """The slots that are filled inside the block are free again after it."""
        used = self.used
        try:
            yield
        finally:
            self.used = used

    def store(self, key: tuple[int, int], like: Tensor) -> Tensor:
        """One layer's keys or values. Memory that is reserved but not yet written costs nothing on a CPU."""
        old = self.stores.get(key)
        if old is None or len(old) < self.used:
            self.slots = self.slots if self.slots >= self.used else 2 * self.used
            self.stores[key] = like.new_empty(self.slots, *like.shape[2:])
            self.stores[key][: 1 if old is None else len(old)] = 0 if old is None else old
        return self.stores[key]


class _Cache:
    """One pass's view of a tree, in the shapes that transformers and a HookedTransformer each expect."""

    is_compileable = False

    def __init__(self, tree: Tree, paths: Paths, new: int) -> None:
        self.tree, self.paths, self.first_slot, self.cached = tree, paths, tree.used, paths.shape[1] - new

    def join(self, key: tuple[int, int], new: Float[Tensor, "batch new head d_head"]) -> Tensor:
        store = self.tree.store(key, new)
        store[self.first_slot : self.tree.used] = new.detach().flatten(0, 1)
        if not self.cached:
            return new
        whole = store.index_select(0, self.paths.flatten()).unflatten(0, self.paths.shape)
        return torch.cat([whole[:, : self.cached], new], 1) if new.requires_grad else whole

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **options: Any) -> tuple[Tensor, ...]:
        return tuple(self.join((layer, i), x.transpose(1, 2)).transpose(1, 2) for i, x in enumerate((keys, values)))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.cached

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self.paths.shape[1], 0

    def append_attention_mask(self, mask: Tensor) -> Tensor:
        return (self.paths > 0).long()

    def __getitem__(self, layer: int) -> "_Entry":
        return _Entry(self, layer)


class _Entry:
    def __init__(self, cache: _Cache, layer: int) -> None:
        self.cache, self.layer, cfg = cache, layer, cache.tree.model.cfg
        shape = (len(cache.paths), cache.cached, cfg.n_key_value_heads or cfg.n_heads, cfg.d_head)
        self.past_keys = torch.empty(shape, device="meta")

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.join((self.layer, 0), keys), self.cache.join((self.layer, 1), values)
