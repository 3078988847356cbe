"""Passes over a cache of keys and values that is a tree.

Each token's keys and values are stored once, in a numbered slot, and a row is just the list of its slots. So rows
share prefixes, and dropping, copying or reordering rows moves no keys.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from tlcrack.core.positions import Layout, announced
from tlcrack.engine.layers.kernels import replaced_forward
from tlcrack.engine.models.lens import Model, is_bridge
from tlcrack.engine.models.sizes import LEAST_SLOTS
from tlcrack.engine.passes.network import Network, Output, Surgery, check_context
from tlcrack.engine.passes.plans import Paths, Plan, in_groups, in_rows
from tlcrack.engine.passes.store import Cache, Store


class _LowerBlocksDone(Exception):
    """Ends a pass early."""


class Tree:
    """Valid only under the hooks and adapter strength that filled it."""

    def __init__(
        self, model: Model, slots: int = LEAST_SLOTS, *, in_pieces: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        """`slots` and `dtype` are the store's. `in_pieces` says that a pass may end before its prompt does."""
        self.model = model
        self.network = Network(model)
        self.store = Store(slots, dtype)
        self.in_pieces = in_pieces
        self._surgery: list[Surgery] = []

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
        output, paths = self.read(past, tokens, wanted, generated=generated, row=row)
        return output.logits().unflatten(0, (len(tokens), -1)), paths

    def read(
        self,
        past: Paths | None,
        tokens: Int[Tensor, "batch new"],
        wanted: Bool[Tensor, "batch new"],
        *,
        generated: int | Int[Tensor, "batch 1"] = 0,
        row: Int[Tensor, " batch"] | None = None,
        during: Callable[[Plan], AbstractContextManager[Any]] = nullcontext,
    ) -> tuple[Output, Paths]:
        """Like `extend`, for the `wanted` places, row by row. Hooks that are set `during` the pass know its plan."""
        past = torch.zeros(len(tokens), 0, dtype=torch.long) if past is None else past
        route = self.network.route()
        packs = route.packs(past.shape[1] + tokens.shape[1]) and not self._surgery
        plan = (in_groups if packs else in_rows)(past, tokens.cpu(), wanted.cpu(), self.store.used)
        check_context(self.model, int(plan.position.max()) + 1)
        self.store.used += plan.tokens.numel()
        device = self.network.device
        lengths = None if self.in_pieces and not generated else (plan.paths > 0).sum(1, keepdim=True) - generated
        layout = Layout(*(None if own is None else own.to(device) for own in (plan.position, lengths, row)))  # type: ignore[arg-type]
        with announced(layout), during(plan):
            return self.network.run(route, plan, Cache(self.store, plan, self.model, device), self._surgery), plan.paths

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
        store = self.store
        start = store.used
        with suppress(_LowerBlocksDone), self.scratch(), self.recording(until=layer) as outputs:
            self.extend(
                None if past is None else past[distinct], tokens[distinct], generated=generated, row=row[distinct]
            )
        with self.starting_at(layer, outputs, which):
            result = self.extend(past, tokens, generated=generated, row=row)
        sources = (start + which[:, None] * tokens.shape[1] + torch.arange(tokens.shape[1])).flatten()
        for key in [key for key in store.tables if key[0] < layer]:
            table = store.table(key, store.tables[key])
            table[start : store.used] = table[sources]
        return result

    @contextmanager
    def recording(self, until: int | None = None) -> Iterator[dict[int, Any]]:
        """Gives each block's output in a pass, or only the last of the `until` lowest, after which the pass ends."""
        outputs = {}

        def keep(layer: int, module: object, args: object, output: Any) -> None:
            outputs[layer] = output
            if until:
                raise _LowerBlocksDone

        def record(blocks: Sequence[nn.Module], stack: ExitStack) -> None:
            for layer in [until - 1] if until else range(len(blocks)):
                stack.enter_context(blocks[layer].register_forward_hook(partial(keep, layer)))

        with self._with(record):
            yield outputs

    def starting_at(
        self, layer: int, outputs: dict[int, Any], rows: Int[Tensor, " batch"]
    ) -> AbstractContextManager[None]:
        """Passes skip the blocks below `layer`, and take these rows of what those gave under `recording`."""

        def skip(blocks: Sequence[nn.Module], stack: ExitStack) -> None:
            if below := self._skippable(layer):
                kept = outputs[below - 1]
                output = (kept[0][rows], *kept[1:]) if isinstance(kept, tuple) else kept[rows]
                for block in blocks[:below]:
                    stack.enter_context(replaced_forward(block, lambda *args, **options: output))

        return self._with(skip)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """The slots that are filled inside the block are free again after it."""
        used = self.store.used
        try:
            yield
        finally:
            self.store.used = used

    @contextmanager
    def _with(self, surgery: Surgery) -> Iterator[None]:
        self._surgery.append(surgery)
        try:
            yield
        finally:
            self._surgery.remove(surgery)

    def _skippable(self, layer: int) -> int:
        """In some families, a block reads the keys and values that a lower one made in the same pass."""
        config = self.model.original_model.config.get_text_config() if is_bridge(self.model) else None
        return 0 if getattr(config, "num_kv_shared_layers", 0) else min(layer, len(self.model.blocks))
