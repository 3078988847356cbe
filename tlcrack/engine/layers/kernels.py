"""How linear layers multiply for the length of one call: in which type, and with which copies of their weights."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tlcrack.core.memory import free_memory, page_out, release_memory
from tlcrack.core.multiply import Halved, Packed, back_product, can_pack, halved, packed, product
from tlcrack.weights.deltas.modules import only_multiplies, oriented

_COPIED_BYTES = 3 * 2**29
"""The most that copies in another type may take. Past it, weights are converted a piece at a time."""
_TWICE_HELD_BYTES = 2**29
"""Past this size, a packed weight takes the place of the original, which is paged out."""
_USES_TO_PACK = 3
"""Packing costs about as much as a few passes gain by it."""
_TOKENS_FOR_A_USE = 256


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


@dataclass(frozen=True, eq=False)
class Matrix:
    """A layer's weight, for as long as that is not replaced. It is not read while a copy stands in for it."""

    read: Callable[[], Float[Tensor, "d_out d_in"]]
    is_head: bool = False
    may_be_copied: bool = True


@dataclass
class Kernels:
    numbers: int
    """In the weights of the model's linear layers."""
    room: int
    """The bytes that copies of them may take."""
    dtype: torch.dtype = torch.float32
    """The type in which float32 inputs are multiplied. Setting it switches every layer."""
    usual: torch.dtype = torch.float32
    """The type of most passes, and the only one in which the layers' weights are copied."""
    copies: dict[Hashable, Tensor | Packed | Halved] = field(default_factory=dict, repr=False)
    uses: Counter[Hashable] = field(default_factory=Counter, repr=False)

    def expect(self, dtype: torch.dtype) -> None:
        """Most passes from now on will be in this type."""
        if dtype != self.usual:
            self.usual = dtype
            self.copies.clear()
            self.uses.clear()
            release_memory()

    def multiply(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """`x @ matrix.T`, multiplied in `dtype`."""
        weight = self.copies.get(matrix)
        if weight is None or weight.dtype != dtype:
            weight = self._prepared(matrix, dtype, x.shape[:-1].numel())
        return product(x, weight) if x.dtype == dtype else product(x.to(dtype), weight).to(x.dtype)

    def lossless(self, matrix: Matrix) -> Tensor | Packed:
        """The weight, or the copy that has taken its place."""
        weight = matrix.read().detach()
        copy = self.copies.get(matrix)
        return copy if isinstance(copy, Packed) and self._is_replaced(weight, copy.dtype) else weight

    def _prepared(self, matrix: Matrix, dtype: torch.dtype, tokens: int) -> Tensor | Packed | Halved:
        weight = self.lossless(matrix)
        if isinstance(weight, Packed) or not (
            matrix.may_be_copied and self._is_worth_copying(weight, dtype, matrix.is_head)
        ):
            return weight
        self.uses[matrix] += 1 + tokens // _TOKENS_FOR_A_USE
        if self.uses[matrix] < _USES_TO_PACK and weight.is_cpu:
            return weight
        if self._is_replaced(weight, dtype):
            self.copies[matrix] = packed(weight, dtype, in_blocks=True)
            page_out(weight)
        else:
            self.copies[matrix] = halved(weight, dtype) or packed(weight, dtype)
        return self.copies[matrix]

    def _is_worth_copying(self, weight: Tensor, dtype: torch.dtype, is_head: bool) -> bool:
        if is_head and not weight.is_cpu:
            return weight.dtype != dtype
        size = self.numbers * dtype.itemsize
        if dtype != self.usual or not self.room:
            return False
        if self._is_replaced(weight, dtype):
            return can_pack(weight, dtype) and not is_head and size < self.room
        return (weight.dtype != dtype or can_pack(weight, dtype)) and size < min(_COPIED_BYTES, self.room // 4)

    def _is_replaced(self, weight: Tensor, dtype: torch.dtype) -> bool:
        return weight.dtype == dtype and self.numbers * dtype.itemsize > _TWICE_HELD_BYTES


_ACTIVE: ContextVar[Kernels | None] = ContextVar("kernels", default=None)


def active_kernels() -> Kernels | None:
    return _ACTIVE.get()


def linear(x: Float[Tensor, "*batch d_in"], matrix: Matrix) -> Float[Tensor, "*batch d_out"]:
    """`x @ matrix.T`, in `x`'s type. Under `fast_linears`, all but the head may multiply in a narrower one."""
    kernels = _ACTIVE.get()
    if kernels is None and (weight := matrix.read()).dtype == x.dtype:
        return nn.functional.linear(x, weight)
    kernels = kernels or Kernels(numbers=0, room=0)
    dtype = x.dtype if matrix.is_head or x.dtype != torch.float32 else kernels.dtype
    return _InputGradient.apply(x, matrix, kernels, dtype) if x.requires_grad else kernels.multiply(x, matrix, dtype)


@contextmanager
def fast_linears(model: nn.Module, *, copies: bool = True) -> Iterator[Kernels]:
    """Run `model`'s linear layers in a type that can be switched, and on an x86 CPU through oneDNN. Blocks nest.

    Everything between the layers keeps its type, and so does the unembedding: bfloat16 would round logits near 100
    to the nearest half. Gradients reach inputs, not weights.
    """
    modules = list(model.modules())
    layers: dict[Any, int] = {one: len(oriented(one, one.weight)) for one in modules if only_multiplies(one)}  # type: ignore[arg-type]
    widest = max(layers.values(), default=0)
    kernels = _ACTIVE.get()
    if kernels is None:
        tables = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
        weights = [weight for weight in model.parameters() if id(weight) not in tables]
        usual = weights[0].dtype if all(weight.dtype == weights[0].dtype for weight in weights) else torch.float32
        kernels = Kernels(sum(map(Tensor.numel, weights)), free_memory(weights[0].device) * copies, usual=usual)
    with ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(kernels))
        for module, outputs in layers.items():
            matrix = Matrix(partial(oriented, module, module.weight), is_head=outputs == widest)
            stack.enter_context(replaced_forward(module, partial(_forward, module, matrix)))
        yield kernels


def _forward(module: Any, matrix: Matrix, x: Tensor) -> Tensor:
    y = linear(x, matrix)
    return y if module.bias is None else y + module.bias


class _InputGradient(torch.autograd.Function):
    """Autograd would keep each widened weight, and so a float32 copy of the whole model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        ctx.multiply = lambda gradient: back_product(gradient.to(dtype), kernels.lossless(matrix)).to(gradient.dtype)
        return kernels.multiply(x.detach(), matrix, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.multiply(gradients[0]), None, None, None
