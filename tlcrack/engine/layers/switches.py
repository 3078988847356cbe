"""Where a change lives in a loaded model, and how its strength is set."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tlcrack.weights.deltas.changes import Change
from tlcrack.weights.deltas.modules import oriented
from tlcrack.weights.deltas.roles import Role


class Dial(Protocol):
    def turn(self, strength: float) -> None: ...


class Swap:
    """A parameter that holds its trained value, with the base's kept beside it. It starts from the base's."""

    def __init__(self, parameter: Tensor, trained: Tensor) -> None:
        self.parameter = parameter
        self.base = parameter.data
        self.set_aside: Tensor | None = None
        parameter.data = trained

    def turn(self, strength: float) -> None:
        trained = self.parameter.data if self.set_aside is None else self.set_aside
        self.set_aside = None if strength == 1 else trained
        self.base = self.base.to(trained.device)
        ends = {0: self.base, 1: trained}
        value = ends[int(strength)] if strength in ends else torch.lerp(self.base.float(), trained.float(), strength)
        self.parameter.data = value.to(self.parameter.dtype)


def swapped(module: Any, change: Change, weight: bool = True) -> list[Dial]:
    """Apply a change to a bare parameter, or to a module's bias and, with `weight`, its weight."""
    if isinstance(module, Tensor):
        return [Swap(module, change.applied(module.data))]
    dials: list[Dial] = [] if change.bias is None else [Swap(module.bias, module.bias.data + change.bias)]
    if weight:
        tuned = change.applied(oriented(module, module.weight.data))
        dials.append(Swap(module.weight, oriented(module, tuned).to(module.weight.dtype)))
    return dials


@dataclass(frozen=True)
class Switch:
    change: Change
    role: Role
    dials: list[Dial]


@dataclass(frozen=True)
class Tap(Switch):
    """A linear layer's switch, whose input can be watched."""

    reads: nn.Module
    """Its first input is the layer's input."""
    writes: nn.Module
    """Its output is the layer's output."""
    fused: nn.Module | None = None
    """The layer that it is a part of, which a bridge's twin runs in its place."""

    @contextmanager
    def watching(self, see: Callable[[Tensor], None]) -> Iterator[None]:
        """Show `see` the layer's input on each pass inside the block."""

        def before(module: nn.Module, args: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
            see(args[0] if args else options["query_input"])

        with ExitStack() as stack:
            if hasattr(self.reads, "fwd_hooks"):
                # A hook point's output includes the caller's edits.
                stack.enter_context(self.reads.register_forward_hook(lambda module, args, x: see(x.flatten(2))))
            else:
                for module in filter(None, (self.reads, self.fused)):
                    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            yield

    @contextmanager
    def adding(self, term: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Add a function of the layer's input to its output inside the block."""
        inputs: list[Tensor] = []

        def add(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return output + term(inputs.pop()).to(output.dtype).view_as(output)

        with self.watching(inputs.append), self.writes.register_forward_hook(add, prepend=True):
            yield
