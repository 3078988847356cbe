"""A LoRA's hidden units, in its singular basis, as a hook point of the model."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint

from tlcrack.engine.layers.switches import Switch, Tap
from tlcrack.weights.deltas.changes import Change, LowRank, layer_of


@dataclass(frozen=True)
class Basis:
    """The change is `writes @ reads`. Strongest first, and each output direction's largest entry is positive."""

    reads: Float[Tensor, "unit d_in"]
    """Orthogonal rows, whose lengths are the singular values."""
    writes: Float[Tensor, "d_out unit"]
    """Orthonormal columns."""

    def written_by(self, part: Change) -> Float[Tensor, "d_part unit"]:
        """The rows of `writes` that belong to a part of a fused layer."""
        assert isinstance(part, LowRank)
        return part.up @ (part.down @ self.reads.T) / self.reads.square().sum(1)


class UnitPoint(HookPoint):  # type: ignore[misc]
    """It is wired into its layer only while it has hooks, and so costs other passes nothing."""

    def __init__(self, name: str, change: LowRank, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.name = name
        self.change = change
        self.taps = tuple(taps)
        self.strength = 1.0
        self._handles: set[int] = set()
        self._wires = ExitStack()
        self._edits: dict[int, Tensor] = {}

    @cached_property
    def basis(self) -> Basis:
        left, values, right = self.change.svd()
        signs = (left.amax(0) + left.amin(0)).sign()
        signs = torch.where(signs == 0, 1, signs)
        return Basis((signs * values)[:, None] * right, left * signs)

    def turn(self, strength: float) -> None:
        self.__dict__["strength"] = strength

    def register_forward_hook(self, *args: Any, **options: Any) -> RemovableHandle:
        return self._wired(super().register_forward_hook(*args, **options))

    def register_full_backward_hook(self, *args: Any, **options: Any) -> RemovableHandle:
        return self._wired(super().register_full_backward_hook(*args, **options))

    @cached_property
    def _writes(self) -> list[Float[Tensor, "d_part unit"]]:
        return [self.basis.written_by(tap.change) for tap in self.taps]

    def _wired(self, handle: Any) -> Any:
        if not self._handles:
            for index, tap in enumerate(self.taps):
                self._wires.enter_context(tap.adding(partial(self._added, index)))
        self._handles.add(handle.id)
        handle.remove = partial(self._remove, handle)
        return handle

    def _remove(self, handle: RemovableHandle) -> None:
        RemovableHandle.remove(handle)
        self._handles.discard(handle.id)
        if not self._handles:
            self._wires.close()
            self._edits.clear()

    def _added(self, index: int, x: Float[Tensor, "batch pos d_in"]) -> Float[Tensor, "batch pos d_part"]:
        """What the hooks add to one part's output. The first part of a fused layer to run fires them for all."""
        if index not in self._edits:
            units = self.strength * x.float() @ self.basis.reads.to(x.device).T
            self._edits.update(dict.fromkeys(range(len(self.taps)), self(units.clone()) - units))
        return self._edits.pop(index) @ self._writes[index].to(x.device).T


def unit_points(changes: dict[str, Change], switches: dict[str, list[Switch]]) -> dict[str, UnitPoint]:
    """By module, for each linear layer of a block that has a plain LoRA. They follow the adapter's strength."""
    points = {}
    for module, change in changes.items():
        taps = [switch for switch in switches[module] if isinstance(switch, Tap)]
        if taps and layer_of(module) is not None and isinstance(change, LowRank) and change.up.any():
            inside = re.sub(r"^.*?\.\d+\.", "", module)
            points[module] = UnitPoint(f"blocks.{layer_of(module)}.lora.{inside}.hook_units", change, taps)
            taps[0].dials.append(points[module])
    return points
