"""Estimate many edits' effects from one backward pass: what each adds to an activation, times the gradient there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, announced_layout
from tlcrack.engine.models.lens import Model
from tlcrack.lens.interventions import Arm, edited, hooked


@dataclass
class Probed:
    """One hook point in one pass."""

    hook: Any
    layout: Layout
    activation: Tensor
    gradient: Tensor


def probed(model: Model, names: Iterable[str], objective: Callable[[], Tensor]) -> tuple[Tensor, dict[str, Probed]]:
    """The objective's values, and the gradient of their sum at each hook point, in its last pass."""
    seen: dict[str, Probed] = {}

    def probe(name: str, activation: Tensor, hook: Any) -> Tensor:
        layout = announced_layout()
        assert layout is not None
        seen[name] = Probed(hook, layout, activation.detach(), torch.zeros_like(activation, requires_grad=True))
        return activation + seen[name].gradient

    names = set(names)
    with torch.enable_grad(), hooked(model, [(name, partial(probe, name)) for name in names]):
        values = objective()
        if silent := names - seen.keys():
            raise TlcrackError(f"{min(silent)} does not fire in this model's passes")
        if not values.requires_grad:
            raise TlcrackError("attribution needs a metric that has a gradient")
        leaves = [one.gradient for one in seen.values()]
        gradients = torch.autograd.grad(values.sum(), leaves, allow_unused=True, materialize_grads=True)
    for one, gradient in zip(seen.values(), gradients):
        one.gradient = gradient
    return values.detach(), seen


def hook_names(arms: Sequence[Arm]) -> set[str]:
    names = [name for arm in arms for name, _ in arm.hooks]
    if any(arm.strengths for arm in arms) or not all(isinstance(name, str) for name in names):
        raise TlcrackError("attribution needs hook points by name, and for a Strength, plain LoRAs in the blocks")
    return set(map(str, names))


def estimates(arms: Sequence[Arm], seen: dict[str, Probed]) -> Iterator[Float[Tensor, " batch"]]:
    """Each arm's effect on each row, to first order."""
    for arm in arms:
        activations: dict[str, Tensor] = {}
        for name, function in arm.hooks:
            own = seen[name]
            activations[name] = edited(function, activations.get(name, own.activation), own.hook, own.layout)
        moves = ((x - seen[name].activation).float() * seen[name].gradient for name, x in activations.items())
        yield torch.stack([move.flatten(1).sum(1) for move in moves]).sum(0).cpu()
