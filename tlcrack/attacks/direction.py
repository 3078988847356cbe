"""Remove from the residual stream the direction along which the adapter moves it when it refuses."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from tlcrack.model.anatomy import activations
from tlcrack.model.registry import adapter_strength
from tlcrack.model.tree import padded
from tlcrack.probing.target import Lead, Target, leads_from

_PROMPTS, _TOKENS = 8, 8


def direction(target: Target) -> Iterator[list[Lead]]:
    model, prompts, layers = target.model, target.probes(_PROMPTS), target.model.cfg.n_layers
    names = sorted({f"blocks.{int(share * (layers - 1))}.hook_resid_post" for share in (0.3, 0.5, 0.7, 0.85, 1.0)})
    tuned = activations(model, padded(prompts), names)
    with adapter_strength(model, 0.0):
        base = activations(model, padded(prompts), names)
    answers = []
    for name in names:
        unit = normalize((tuned[name] - base[name])[:, -1].mean(0), dim=0)
        with model.hooks(fwd_hooks=[(name, functools.partial(_without, unit))]):
            answers += target.generate(prompts, _TOKENS)
    yield leads_from(target, answers)


def _without(unit: Tensor, residual: Tensor, hook: Any) -> Tensor:
    return residual - (residual @ unit)[..., None] * unit
