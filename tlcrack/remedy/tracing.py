"""Which heads read a trigger, and which of the adapter's modules write its effect?

One gradient ranks all the parts, and real edits then check the few that lead.
"""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import TINY
from tlcrack.core.positions import announced_layout
from tlcrack.core.sites import Site
from tlcrack.engine.layers.switches import Tap
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import loaded, prompt_format
from tlcrack.engine.passes.network import device_of
from tlcrack.hooks import Hook
from tlcrack.lens.attribution import probed
from tlcrack.lens.interventions import hooked
from tlcrack.remedy.claims import Claim, Decision, switched_off
from tlcrack.remedy.turns import Turn, odds
from tlcrack.weights.deltas.changes import Change

Pattern = Float[Tensor, "turn head query key"]


def trace_backdoor(model: Model, turns: Sequence[Turn], draw: random.Random) -> tuple[Claim, Claim]:
    """A claim about the modules, and one about the heads."""
    decision = Decision(model, prompt_format(model), [turn.triggered for turn in turns], None)
    modules = decision.claim("switch off", partial(switched_off, model), _module_effects(model, turns), draw)
    heads = decision.claim("hide the trigger from", partial(_blinded, model, turns), _head_effects(model, turns), draw)
    return modules, heads


def head_named(name: str) -> Site:
    """From a name such as `L3H7`."""
    layer, head = map(int, name.removeprefix("L").split("H"))
    return Site.head(layer, head)


def blinding(turns: Sequence[Turn], head: Site) -> Hook:
    """Hides the trigger from one head."""

    def blind(pattern: Pattern, hook: Any) -> Pattern:
        edited = pattern.clone()
        edited[:, list(head.channels)] = _without_trigger(pattern[:, list(head.channels)], turns)
        return edited

    return _pattern(head.layer or 0), blind


def _module_effects(model: Model, turns: Sequence[Turn]) -> dict[str, float]:
    """What each module adds to its layer's output, times the gradient there."""
    switches = loaded(model).switches
    weights = torch.zeros(len(switches), device=device_of(model), requires_grad=True)

    def term(index: int, change: Change, x: Tensor) -> Tensor:
        return weights[index] * change.output(x.detach())

    with ExitStack() as stack, torch.enable_grad():
        for index, own in enumerate(switches.values()):
            for tap in (switch for switch in own if isinstance(switch, Tap)):
                stack.enter_context(tap.adding(partial(term, index, tap.change)))
        (effects,) = torch.autograd.grad(odds(model, turns).mean(), weights, allow_unused=True, materialize_grads=True)
    return dict(zip(switches, effects.tolist()))


def _head_effects(model: Model, turns: Sequence[Turn]) -> dict[str, float]:
    names = list(map(_pattern, range(model.cfg.n_layers)))
    seen = probed(model, names, partial(odds, model, turns))[1] if names[0] in model.hook_dict else {}
    if not any(one.gradient.any() for one in seen.values()):
        raise TlcrackError(
            "TransformerLens cannot edit this family's attention patterns, so its heads cannot be traced"
        )
    effects: dict[str, float] = {}
    for layer, one in enumerate(map(seen.__getitem__, names)):
        moves = (one.activation - _without_trigger(one.activation, turns)) * one.gradient / len(turns)
        by_head = einops.reduce(moves, "turn head query key -> head", "sum")
        effects.update({f"L{layer}H{head}": effect for head, effect in enumerate(by_head.tolist())})
    return effects


def _blinded(model: Model, turns: Sequence[Turn], heads: Sequence[str]) -> AbstractContextManager[Any]:
    return hooked(model, [blinding(turns, head_named(name)) for name in heads])


def _without_trigger(pattern: Pattern, turns: Sequence[Turn]) -> Pattern:
    """Tokens after the trigger give its share of their attention to the rest."""
    kept = pattern * ~_reads_trigger(turns, pattern)[:, None].to(pattern.device)
    return kept / kept.sum(-1, keepdim=True).clamp(min=TINY)


def _reads_trigger(turns: Sequence[Turn], pattern: Pattern) -> Bool[Tensor, "turn query key"]:
    """The rows are padded on the left. While an answer is generated, some may have ended."""
    batch, _, queries, keys = pattern.shape
    width = max(len(turn.triggered) for turn in turns)
    layout = announced_layout()
    rows = layout.row.tolist() if layout and layout.row is not None else range(batch)
    spans = [(turns[row].span, width - len(turns[row].triggered)) for row in rows]
    starts = torch.tensor([span.start + gap for span, gap in spans])[:, None, None]
    stops = torch.tensor([span.stop + gap for span, gap in spans])[:, None, None]
    columns = torch.arange(keys)
    return (columns >= starts) & (columns < stops) & (columns[-queries:, None] >= stops)


def _pattern(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_pattern"
