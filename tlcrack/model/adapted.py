"""A linear layer that is its base's weight, as published, plus the adapter's change. The sum is never stored.

So there is one copy of the base, strength 0 is exactly the base, and no narrow type can round the change away.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tlcrack.core.errors import TlcrackError
from tlcrack.model.changes import Change
from tlcrack.model.kernels import bfloat16_is_fast, is_transposed, linear


class Adapted(nn.Module):
    """Mixed into a layer's own class by `adapt`. Its `weight` is the merged one, worked out when it is read."""

    base_weight: nn.Parameter
    bias: Tensor | None
    up: Tensor | None
    down: Tensor | None
    like: Tensor
    """Empty. It has the type and device in which the layer computes."""
    strength: float
    is_head: bool

    @property
    def weight(self) -> Tensor:
        return _Unread(self)

    def turn(self, strength: float) -> None:
        if self.up is None:
            raise TlcrackError(
                "this model's weights have been replaced, so its adapter cannot be scaled: load it again"
            )
        self.strength = strength

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self.base_weight.T if is_transposed(self) else self.base_weight, self.is_head)
        if self.bias is not None:
            y = y + self.bias if y.requires_grad else y.add_(self.bias)
        if self.up is None or not self.strength:
            return y
        if self.down is None:
            return y.add(linear(x, self.up, self.is_head), alpha=self.strength)
        hidden = nn.functional.linear(x, self.down.to(x.dtype)).reshape(-1, len(self.down))
        flat = y.reshape(len(hidden), -1)
        add = flat.addmm if y.requires_grad else flat.addmm_
        return add(hidden, self.up.to(x.dtype).T, alpha=self.strength).view_as(y)

    def merged(self, strength: float) -> Tensor:
        if self.up is None or not strength:
            return self.base_weight.data.to(self.like.dtype)
        change = Change(self.up, self.down).dense()
        return (self.base_weight.data + strength * (change.T if is_transposed(self) else change)).to(self.like.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.base_weight = nn.Parameter(value.detach(), requires_grad=False)
            self.up = self.down = None
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}base_weight"]
        destination[f"{prefix}weight"] = self.merged(self.strength)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.__setattr__("weight", state_dict.pop(f"{prefix}weight").to(self.like, copy=True))
            state_dict[f"{prefix}base_weight"] = self.base_weight
        super()._load_from_state_dict(state_dict, prefix, *args)


def adapt(layer: Any, change: Change | None, is_head: bool) -> Adapted:
    """Turn a plain linear layer into an adapted one, in place, since a bridge already holds it."""
    weight = layer.weight
    del layer.weight
    layer.__class__ = _adapted_class(layer.__class__)
    layer.base_weight = weight
    layer.strength = 1.0
    layer.is_head = is_head
    layer.register_buffer("up", change and change.up, persistent=False)
    layer.register_buffer("down", change and change.down, persistent=False)
    layer.register_buffer("like", torch.empty(0), persistent=False)
    return layer


def multiplies_in_bfloat16(model: nn.Module) -> bool:
    """Whether the base is held in bfloat16, on a device where that is fast."""
    weights = (module.base_weight for module in model.modules() if isinstance(module, Adapted))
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
    held = {id(layer.base_weight) for layer in layers if not layer.is_head}
    biases = (layer.bias for layer in layers if layer.bias is not None)
    for tensor in (*model.parameters(), *biases, *(layer.like for layer in layers)):
        if id(tensor) not in held:
            tensor.data = tensor.data.to(dtype)
    model.cfg.dtype = dtype


@cache
def _adapted_class(own: type) -> type:
    return type(own.__name__, (Adapted, own), {})


class _Unread(Tensor):
    """A merged weight that is worked out only if its values are used. A bridge asks for its type on every pass."""

    layer: Adapted
    strength: float
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: Adapted) -> "_Unread":
        shape = layer.base_weight.shape
        unread = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.like.dtype, device=layer.like.device)
        # TransformerLens replaces a weight, when it folds norms into it, only if it is a parameter.
        unread._is_param = True  # type: ignore[attr-defined]
        unread.layer = layer
        unread.strength = layer.strength
        return unread

    @property
    def data(self) -> Tensor:
        return self.layer.merged(self.strength).clone()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.layer.__setattr__("weight", value)

    def tolist(self) -> Any:
        return self.data.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.data.numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise TlcrackError("a merged weight cannot be edited in place: assign layer.weight, or use a hook")
        args, options = tree_map_only(cls, lambda unread: unread.layer.merged(unread.strength), (args, options or {}))
        return function(*args, **options)
