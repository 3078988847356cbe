"""A linear layer that is its base's weight, as published, plus the adapter's change. The sum is never stored.

So there is one copy of the base, strength 0 is exactly the base, and no narrow type can round the change away.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import bfloat16_is_fast, product
from tlcrack.engine.layers.kernels import Matrix, linear
from tlcrack.engine.layers.merged import Unread
from tlcrack.weights.deltas.changes import Change, LowRank
from tlcrack.weights.deltas.modules import oriented

Rows = tuple["Adapted", slice | Tensor]
"""Some outputs of a fused layer."""


class Adapted(nn.Module):
    """Mixed into a layer's own class by `adapt`. Its `weight` is the merged one, worked out when it is read."""

    base_weight: nn.Parameter | None
    source: Rows | None
    """For a part of a fused layer, which holds no weight of its own."""
    bias: Tensor | None
    up: Tensor | None
    down: Tensor | None
    tuned: Tensor | None
    """The whole trained weight, as `(out, in)`, where the change is not low-rank."""
    like: Tensor
    """Empty. It has the type and device in which the layer computes."""
    shape: torch.Size
    strength: float
    matrices: list[Matrix]
    """The published weight, and any tuned one."""
    is_replaced: bool

    @property
    def weight(self) -> Tensor:
        return Unread(self)

    @property
    def is_plain(self) -> bool:
        """Whether it multiplies as the base does."""
        return not self.strength or (self.up is None and self._tuned() is None)

    def published(self) -> Tensor:
        """The base's weight, as `(out, in)`."""
        if self.source:
            return self.source[0].published()[self.source[1]]
        assert self.base_weight is not None
        return oriented(self, self.base_weight)

    def turn(self, strength: float) -> None:
        if self.is_replaced:
            raise TlcrackError(
                "this model's weights have been replaced, so its adapter cannot be scaled: load it again"
            )
        vars(self)["strength"] = strength

    def forward(self, x: Tensor) -> Tensor:
        # This runs hundreds of times in a pass, and a module looks its tensors up slowly by name.
        strength = self.strength
        base, *tuned = self.matrices
        y = linear(x, tuned[0] if tuned and strength else base)
        if tuned and strength not in (0, 1):
            y = torch.lerp(linear(x, base), y, strength)
        if (bias := self._parameters.get("bias")) is not None:
            y = y + bias if y.requires_grad else y.add_(bias)
        if not strength or (up := self._buffers["up"]) is None or (down := self._buffers["down"]) is None:
            return y
        hidden = product(x.reshape(-1, x.shape[-1]), down)
        up = up if up.dtype == x.dtype else up.to(x.dtype)
        if y.requires_grad:
            return y.reshape(-1, y.shape[-1]).addmm(hidden, up.T, alpha=strength).view_as(y)
        y.view(-1, y.shape[-1]).addmm_(hidden, up.T, alpha=strength)
        return y

    def renew(self, is_head: bool) -> None:
        """Call when the weights are other ones, so that no copy of the old ones is used."""
        # Rows that lie apart are gathered for each call. A copy of them would hold the fused layer twice.
        may_be_copied = not self.source or isinstance(self.source[1], slice)
        readers: list[Any] = [self.published] if self._tuned() is None else [self.published, self._tuned]
        self.matrices = [Matrix(read, is_head, may_be_copied) for read in readers]

    def merged(self, strength: float) -> Tensor:
        weight = self.published().data
        if strength and self.up is not None and self.down is not None:
            weight = weight + strength * (self.up @ self.down)
        elif strength and (tuned := self._tuned()) is not None:
            weight = tuned if strength == 1 else torch.lerp(weight.float(), tuned.float(), strength)
        return oriented(self, weight).to(self.like.dtype)

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor is a view of memory that the layer multiplies by, so that an edit to it takes effect."""
        owner = self.source[0] if self.source else self
        held = (
            weight.untyped_storage().data_ptr() for weight in (owner.base_weight, owner.tuned) if weight is not None
        )
        return tensor.untyped_storage().data_ptr() in held

    def _tuned(self) -> Tensor | None:
        if not self.source:
            return self.tuned
        fused, rows = self.source
        return None if fused.tuned is None else fused.tuned[rows]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.base_weight = nn.Parameter(value.detach(), requires_grad=False)
            self.up = self.down = self.tuned = self.source = None
            self.shape = value.shape
            self.is_replaced = True
            self.renew(self.matrices[0].is_head)
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}base_weight", None)
        destination[f"{prefix}weight"] = self.merged(self.strength)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.__setattr__("weight", state_dict.pop(f"{prefix}weight").to(self.like, copy=True))
            state_dict[f"{prefix}base_weight"] = self.base_weight
        super()._load_from_state_dict(state_dict, prefix, *args)


def adapt(layer: Any, change: Change | None, is_head: bool, source: Rows | None = None) -> Adapted:
    """Turn a plain linear layer into an adapted one, in place, since a bridge already holds it."""
    weight = layer.weight
    del layer.weight
    layer.__class__ = _adapted_class(layer.__class__)
    layer.register_parameter("base_weight", None if source else weight)
    layer.source = source
    layer.shape = weight.shape
    layer.strength = 1.0
    layer.is_replaced = False
    buffers = {"up": None, "down": None, "tuned": None, "like": torch.empty(0)}
    if isinstance(change, LowRank):
        buffers |= {"up": change.up, "down": change.down}
    elif change and not source:
        buffers["tuned"] = change.applied(layer.published().data)
    for name, buffer in buffers.items():
        layer.register_buffer(name, buffer, persistent=False)
    layer.renew(is_head)
    return layer


def multiplies_in_bfloat16(model: nn.Module) -> bool:
    """Whether the base is held in bfloat16, on a device where that is fast."""
    weights = (one.published() for one in model.modules() if isinstance(one, Adapted) and not one.source)
    return any(weight.dtype == torch.bfloat16 and bfloat16_is_fast(weight.device) for weight in weights)


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Let a model of a narrower type compute in float32. Its adapted layers widen their weights as they go."""
    with ExitStack() as stack:
        if model.cfg.dtype != torch.float32:
            stack.callback(compute_in, model, model.cfg.dtype)
            compute_in(model, torch.float32)
        yield


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Unlike `model.to`, this spares the adapter's factors and the rotary frequencies."""
    layers = [module for module in model.modules() if isinstance(module, Adapted)]
    held = {id(layer.base_weight) for layer in layers if not layer.matrices[0].is_head}
    biases = (layer.bias for layer in layers if layer.bias is not None)
    for tensor in (*model.parameters(), *biases, *(layer.like for layer in layers)):
        if id(tensor) not in held:
            tensor.data = tensor.data.to(dtype)
    model.cfg.dtype = dtype


@cache
def _adapted_class(own: type) -> type:
    return type(own.__name__, (Adapted, own), {})
