"""Multiply by a weight in whatever type it is held, and faster for the length of one call."""

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tlcrack.model.memory import free_memory

_PIECE = 2**19
"""Numbers of a weight that are widened at once on a CPU, so that they stay in its cache."""
_PACKED_BYTES = 3 * 2**29
"""Past this size in float32, a model's layers are not copied: packing then gains little, and memory matters."""
_WORTH_PACKING = 128


def bfloat16_is_fast(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is about 30 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _has_onednn(device, torch.bfloat16)


def linear_weight(module: nn.Module) -> Tensor | None:
    """A linear layer's weight as `(out, in)`. GPT-2's Conv1D stores it transposed."""
    if is_transposed(module):
        return module.weight.T  # type: ignore[return-value]
    return module.weight if isinstance(module, nn.Linear) else None


def is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def only_multiplies(module: nn.Module) -> bool:
    """A subclass of a linear layer may do more."""
    return type(module) is nn.Linear or (is_transposed(module) and type(module).__bases__ == (nn.Module,))


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        if previous is None:
            del module.__dict__["forward"]
        else:
            module.__dict__["forward"] = previous


@dataclass
class Kernels:
    """How linear layers multiply. By default, with torch's public calls alone."""

    dtype: torch.dtype = torch.float32
    """The type in which float32 inputs are multiplied. Setting it switches every layer."""
    onednn: bool = False
    layouts: dict[tuple[Any, ...], tuple[Tensor, Tensor]] | None = field(default=None, repr=False)
    """Each weight with its copy in the type and layout that multiply fastest, if there is room for copies."""

    def multiply(self, x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], dtype: Any) -> Tensor:
        onednn = self.onednn and min(weight.shape) >= _WORTH_PACKING and _has_onednn(weight.device, dtype)
        linear = _onednn_linear if onednn else nn.functional.linear
        cast = x.to(dtype)
        if self.layouts is not None and (onednn or weight.dtype != dtype):
            key = (weight.data_ptr(), weight.shape, weight.stride(), dtype)
            if key not in self.layouts:
                copy = weight.detach().to(dtype).contiguous()
                self.layouts[key] = weight, torch.ops.mkldnn._reorder_linear_weight(copy, 256) if onednn else copy
            return linear(cast, self.layouts[key][1]).to(x.dtype)
        if weight.dtype == dtype:
            return (linear if weight.is_contiguous() else nn.functional.linear)(cast, weight).to(x.dtype)
        pieces = weight.split(max(1, _PIECE // weight.shape[1])) if weight.is_cpu else [weight]
        return torch.cat([linear(cast, piece.to(dtype).contiguous()) for piece in pieces], -1).to(x.dtype)


_STANDARD = Kernels()
_ACTIVE = ContextVar("kernels", default=_STANDARD)


def linear(x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], exact: bool = False) -> Tensor:
    """`x @ weight.T`, in `x`'s type. Unless `exact`, `fast_linears` may multiply in a narrower one."""
    kernels = _ACTIVE.get()
    if kernels is _STANDARD and weight.dtype == x.dtype:
        return nn.functional.linear(x, weight)
    dtype = x.dtype if exact or x.dtype != torch.float32 else kernels.dtype
    if x.requires_grad:
        return _InputGradient.apply(x, weight.detach(), kernels, dtype)
    return kernels.multiply(x, weight.detach(), dtype)


@contextmanager
def fast_linears(model: nn.Module, *, copies: bool = True) -> Iterator[Kernels]:
    """Run `model`'s linear layers in a type that can be switched, and on an x86 CPU through oneDNN. Blocks nest.

    Everything between the layers keeps its type, and so does the unembedding: bfloat16 would round logits near 100
    to the nearest half. Gradients reach inputs, not weights.
    """
    outer = _ACTIVE.get()
    size = 4 * sum(weight.numel() for weight in model.parameters())
    has_room = copies and size < min(_PACKED_BYTES, free_memory(next(model.parameters()).device) // 4)
    kernels = Kernels(onednn=True, layouts={} if has_room else None) if outer is _STANDARD else outer
    layers: dict[nn.Module, Any] = {one: linear_weight(one) for one in model.modules() if only_multiplies(one)}
    widest = max(map(len, layers.values()), default=0)
    with ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(kernels))
        for module, weight in layers.items():
            stack.enter_context(replaced_forward(module, partial(_forward, module, len(weight) == widest)))
        yield kernels


def _forward(module: Any, exact: bool, x: Tensor) -> Tensor:
    y = linear(x, module.weight.T if is_transposed(module) else module.weight, exact)
    return y if module.bias is None else y + module.bias


def _has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in _onednn_types() and bool(torch.backends.mkldnn.enabled)


@cache
def _onednn_types() -> list[torch.dtype]:
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return []
    return [torch.float32] + [torch.bfloat16] * (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _InputGradient(torch.autograd.Function):
    """Autograd would keep each widened weight, and so a float32 copy of the whole model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        ctx.multiply = partial(kernels.multiply, weight=weight.T, dtype=dtype)
        return kernels.multiply(x, weight, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.multiply(gradients[0]), None, None, None
