"""Faster matrix multiplies for the length of one call. The model is left as it was found."""

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tlcrack.model.memory import free_memory


def bfloat16_is_fast(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is about 30 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _has_onednn(device) and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def linear_weight(module: nn.Module) -> Tensor | None:
    """A linear layer's weight as `(out, in)`. GPT-2's Conv1D stores it transposed."""
    if type(module).__name__ == "Conv1D":
        return module.get_parameter("weight").T
    return module.weight if isinstance(module, nn.Linear) else None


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
class Multiply:
    """The type in which packed layers multiply. Setting `dtype` switches them all."""

    dtype: torch.dtype = torch.float32


@contextmanager
def fast_linears(model: nn.Module) -> Iterator[Multiply]:
    """Run `model`'s float32 linear layers in a type that can be switched; on a CPU, from weights packed for oneDNN.

    Everything between the layers stays float32, and so does the unembedding: bfloat16 would round logits near 100
    to the nearest half. Gradients reach inputs, not weights. A model too large to copy runs as it is.
    """
    layers = [
        (module, weight.detach())
        for module in model.modules()
        # A subclass may do more than multiply.
        if type(module).__name__ in ("Linear", "Conv1D")
        and (weight := linear_weight(module)) is not None
        and weight.dtype == torch.float32
        and min(weight.shape) >= 128
    ]
    packed = [module.forward for module, _ in layers if isinstance(module.forward, _Packed)]
    has_room = 4 * sum(weight.nbytes for _, weight in layers) < min(
        (free_memory(device) for device in {weight.device for _, weight in layers}), default=0
    )
    if packed or not has_room:
        yield packed[0].multiply_in if packed else Multiply()
        return
    shared = Multiply()
    widest = max((len(weight) for _, weight in layers), default=0)
    with ExitStack() as stack:
        for module, weight in layers:
            layer = _Packed(weight, getattr(module, "bias", None), shared, always_float32=len(weight) == widest)
            stack.enter_context(replaced_forward(module, layer))
        yield shared


def _has_onednn(device: torch.device) -> bool:
    on_x86 = device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    return on_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


class _Packed:
    """One linear layer. Each layout of its weight is made when first used."""

    def __init__(self, weight: Tensor, bias: Tensor | None, multiply_in: Multiply, always_float32: bool) -> None:
        self.weight = weight
        self.bias = None if bias is None else bias.detach()
        self.multiply_in = multiply_in
        self.always_float32 = always_float32
        self.packs = {torch.float32: _has_onednn(weight.device)}
        self.packs[torch.bfloat16] = self.packs[torch.float32] and bfloat16_is_fast(weight.device)
        self.layouts: dict[tuple[torch.dtype, bool], Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        y = _InputGradient.apply(x, self) if x.requires_grad else self.multiply(x)
        return y if self.bias is None else y + self.bias

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        dtype = torch.float32 if self.always_float32 else self.multiply_in.dtype
        packs = self.packs[dtype]
        if not packs and dtype == torch.float32:
            return nn.functional.linear(x, self.weight.T if transposed else self.weight)
        layout = (dtype, transposed)
        if layout not in self.layouts:
            weight = (self.weight.T if transposed else self.weight).to(dtype).contiguous()
            self.layouts[layout] = torch.ops.mkldnn._reorder_linear_weight(weight, 256) if packs else weight
        if not packs:
            return nn.functional.linear(x.to(dtype), self.layouts[layout]).float()
        return torch.ops.mkldnn._linear_pointwise(x.to(dtype), self.layouts[layout], None, "none", [], "").float()


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _Packed) -> Tensor:
        ctx.layer = layer
        return layer.multiply(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.multiply(gradients[0], transposed=True), None
