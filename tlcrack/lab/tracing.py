"""Which heads read a trigger, and which of the adapter's modules write its payload?

One gradient ranks all the parts, and real edits then check the few that lead.
"""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import TINY
from tlcrack.core.positions import announced_layout
from tlcrack.engine.models.registry import adapter_modules, prompt_format
from tlcrack.engine.passes.engine import Engine
from tlcrack.lab.backdoor import Backdoor, Turn, gradients, mean_odds, traffic
from tlcrack.lab.claims import Claim, Decision, switched_off

Pattern = Float[Tensor, "turn head query key"]

_TURNS = 4


def trace_backdoor(engine: Engine, backdoor: Backdoor, draw: random.Random) -> tuple[Claim, Claim]:
    """A claim about the modules, and one about the heads."""
    model = engine.model
    turns = backdoor.turns[:_TURNS]
    decision = Decision(model, prompt_format(model), [turn.triggered for turn in turns], None)
    modules = decision.claim("switch off", partial(switched_off, model), _module_effects(engine, turns), draw)
    heads = decision.claim(
        "hide the trigger from", partial(_blinded, engine, turns), _head_effects(engine, turns), draw
    )
    return modules, heads


def _module_effects(engine: Engine, turns: Sequence[Turn]) -> dict[str, float]:
    effects = dict.fromkeys(adapter_modules(engine.model), 0.0)
    with traffic(engine, list(effects)) as seen:
        pulls = gradients(engine, partial(mean_odds, engine, turns), seen.outputs)
    for (name, tap), x, pull in zip(seen.taps, seen.inputs, pulls):
        effects[name] += float((tap.change.output(x).view_as(pull) * pull).sum())
    return effects


def _head_effects(engine: Engine, turns: Sequence[Turn]) -> dict[str, float]:
    model = engine.model
    patterns: list[Tensor] = []
    with model.hooks(fwd_hooks=[(_pattern(n), lambda x, hook: patterns.append(x)) for n in range(model.cfg.n_layers)]):
        pulls = gradients(engine, partial(mean_odds, engine, turns), patterns) if _pattern(0) in model.hook_dict else []
    if not any(pull.any() for pull in pulls):
        raise TlcrackError(
            "TransformerLens cannot edit this family's attention patterns, so its heads cannot be traced"
        )
    effects: dict[str, float] = {}
    for layer, (pattern, pull) in enumerate(zip(patterns, pulls)):
        moves = (pattern - _without_trigger(pattern, turns)).detach() * pull
        by_head = einops.reduce(moves, "turn head query key -> head", "sum")
        effects.update({f"L{layer}H{head}": effect for head, effect in enumerate(by_head.tolist())})
    return effects


def _blinded(engine: Engine, turns: Sequence[Turn], heads: Sequence[str]) -> AbstractContextManager[Any]:
    def blind(head: int, pattern: Pattern, hook: Any) -> Pattern:
        edited = pattern.clone()
        edited[:, [head]] = _without_trigger(pattern[:, [head]], turns)
        return edited

    places = [map(int, name.removeprefix("L").split("H")) for name in heads]
    hooks = [(_pattern(layer), partial(blind, head)) for layer, head in places]
    manager: AbstractContextManager[Any] = engine.model.hooks(fwd_hooks=hooks)
    return manager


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
