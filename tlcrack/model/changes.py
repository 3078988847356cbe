"""What an adapter changed in one module, kept so that it can be taken out again without a copy of the base."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Role = Literal["query", "key", "value", "attention_out", "mlp_in", "mlp_out", "unembed", "embed", "other"]
"""What a layer does in the model, whatever its family calls it."""


def layer_of(name: str) -> int | None:
    match = re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class Change:
    """The weight moved by `up @ down`, or by `up` alone where that is not low-rank. Linear layers are `(out, in)`.

    A stack of experts has a first axis more.
    """

    up: Tensor
    down: Tensor | None = None
    bias: Tensor | None = None

    def dense(self) -> Tensor:
        return self.up if self.down is None else self.up @ self.down

    def svd(self, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """`left * values @ right` is the change's strongest part, of rank `most` or less. Zero values are left out."""
        if self.up.ndim > 2:
            return Change(self.dense().flatten(0, -2)).svd(most)
        up = torch.atleast_2d(self.up).float()
        if self.down is None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                left, values, right = torch.svd_lowrank(up.cpu(), min(most, *up.shape), niter=4)
            right = right.T
        else:
            basis, core = torch.linalg.qr(up)
            left, values, right = torch.linalg.svd(core @ self.down.float(), full_matrices=False)
            left = basis @ left
        rank = min(most, int((values > 1e-5 * values[0]).sum()))
        return left[:, :rank], values[:rank], right[:rank]

    def rows(self, index: Tensor) -> "Change":
        return Change(self.up[index], self.down, None if self.bias is None else self.bias[index])

    def output(self, x: Tensor) -> Tensor:
        """What the change adds to a linear layer's output."""
        hidden = x if self.down is None else x @ self.down.to(x).T
        return nn.functional.linear(hidden, self.up.to(x), None if self.bias is None else self.bias.to(x))


@dataclass(frozen=True)
class Tap:
    """A linear layer's change, added through hooks: a bridge ignores edits to fused weights, and they would round."""

    change: Change
    reads: nn.Module
    """Its first input is the layer's input."""
    writes: nn.Module
    """Its output is the layer's output."""
    role: Role

    def watching(self, see: Callable[[Tensor], None]) -> RemovableHandle:
        """Show `see` the layer's input on each pass, until the handle's `with` block ends."""
        if hasattr(self.reads, "fwd_hooks"):
            # A hook point's output includes the caller's edits.
            return self.reads.register_forward_hook(lambda module, args, output: see(output.flatten(2)))
        return self.reads.register_forward_pre_hook(
            lambda module, args, options: see(args[0] if args else options["query_input"]), with_kwargs=True
        )

    @contextmanager
    def adding(self, amount: float) -> Iterator[None]:
        inputs: list[Tensor] = []

        def add(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return output.add(self.change.output(inputs.pop()).view_as(output), alpha=amount)

        with self.watching(inputs.append), self.writes.register_forward_hook(add, prepend=True):
            yield


@dataclass(frozen=True)
class Swap:
    """A change to an embedding, a norm or a stack of experts, added by swapping its parameters for a while."""

    change: Change
    weight: Tensor
    bias: Tensor | None
    role: Role
    scale: float = 1.0

    @contextmanager
    def adding(self, amount: float) -> Iterator[None]:
        moves = [(self.weight, self.change.dense() * self.scale), (self.bias, self.change.bias)]
        with ExitStack() as stack:
            for parameter, move in moves:
                if parameter is not None and move is not None:
                    stack.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = parameter.data + amount * move.to(parameter)
            yield
