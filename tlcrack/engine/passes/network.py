"""The one place where a model is called. It takes the cheapest way that still fires the model's hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tlcrack.core.errors import TlcrackError
from tlcrack.engine.models.bare import TWINS, Bare, hooked_layers
from tlcrack.engine.models.lens import Model, is_bridge
from tlcrack.engine.passes.plans import Plan

Surgery = Callable[[Sequence[nn.Module], ExitStack], None]
"""Changes the blocks that a pass is about to run, until the stack closes."""


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device


def check_context(model: Model, length: int) -> None:
    if length > model.cfg.n_ctx:
        raise TlcrackError(f"prompt plus output is {length:,} tokens, past the model's context of {model.cfg.n_ctx:,}")


@dataclass(frozen=True)
class Output:
    """A pass's wanted places. Their logits are large, so they are worked out only when they are asked for."""

    states: Float[Tensor, "wanted width"]
    head: Callable[[Tensor], Tensor]

    def logits(self, places: Int[Tensor, " place"] | slice = slice(None)) -> Float[Tensor, "place vocab"]:
        return self.head(self.states[places])


@dataclass(frozen=True)
class Route:
    bare: Bare | None
    """None if the whole pass must go through TransformerLens."""
    hooked: set[int]
    """The blocks that must."""

    def packs(self, length: int) -> bool:
        """Whether rows of this length can be packed. A hook expects them as they are."""
        bare = self.bare
        return bare is not None and bare.packs and not self.hooked and length <= (bare.window or length)


class Network:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.device = device_of(model)
        bare = TWINS.get(model)
        self.bare = bare if bare and bare.matches(model) else None
        self.watchlist = self.bare.watchlist(model) if self.bare else []
        self._unhooked_at: int | None = None

    def route(self) -> Route:
        """For the hooks that the model has now."""
        # torch numbers every hook that is made, so the model need not be searched again until there is a new one.
        hooked = set() if self._unhooked_at == RemovableHandle.next_id else hooked_layers(self.watchlist)
        self._unhooked_at = None if hooked else RemovableHandle.next_id
        return Route(None if None in hooked else self.bare, {layer for layer in hooked if layer is not None})

    def run(
        self, route: Route, plan: Plan, cache: Any = None, surgery: Sequence[Surgery] = (), whole: bool = False
    ) -> Output:
        """With `whole`, TransformerLens's head reads every place, for the sake of a hook on it."""
        model = self.model
        bare = route.bare
        tokens = plan.tokens.to(self.device)
        wanted = plan.wanted.to(self.device)
        if plan.visible is None:
            mask = (plan.keys > 0).to(self.device, torch.long)
        else:
            mask = torch.where(plan.visible[:, None].to(self.device), 0.0, -torch.inf).to(model.cfg.dtype)
        options = {"attention_mask": mask[:, -tokens.shape[1] :], "past_kv_cache": cache}
        if is_bridge(model):
            options = {"attention_mask": mask, "position_ids": plan.position.clamp(min=0).to(self.device)}
            options |= {"past_key_values": cache, "use_cache": cache is not None}
        with ExitStack() as stack:
            if bare:
                stack.enter_context(bare.borrowing(model.blocks, route.hooked))
            for change in surgery:
                change(list(bare.blocks if bare else model.blocks), stack)
            if bare:
                return Output(bare.body(input_ids=tokens, **options)[0].flatten(0, 1)[wanted], bare.head)
            if whole:
                return Output(model(tokens, **options).flatten(0, 1)[wanted], Tensor.float)
            stack.enter_context(
                model.unembed.register_forward_pre_hook(lambda _, x: x[0].flatten(0, 1)[wanted][None], prepend=True)
            )
            return Output(model(tokens, **options)[0], Tensor.float)
