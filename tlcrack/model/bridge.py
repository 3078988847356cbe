"""TransformerLens 4: find each changed module in a bridge, from its structure and never from a family's names."""

from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from tlcrack.model.adapted import adapt
from tlcrack.model.changes import Change, Role, layer_of
from tlcrack.model.kernels import linear_weight, only_multiplies
from tlcrack.model.switches import Switch, Tap, swapped

# The bridge's own name for each kind of layer, which is the same in every family.
_ROLES: dict[str, Role] = {
    "attn.q": "query",
    "attn.k": "key",
    "attn.v": "value",
    "attn.o": "attention_out",
    "mlp.in": "mlp_in",
    "mlp.gate": "mlp_in",
    "mlp.out": "mlp_out",
    "unembed": "unembed",
    "embed": "embed",
}
_COMPARED_COLUMNS = 16


def bridged(hf: Any, name: str, changes: dict[str, Change]) -> tuple[Any, dict[str, list[Switch]]]:
    """Takes the base, and gives a bridge with the changes in it."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    own: dict[str, Any] = dict(hf.named_modules()) | dict(hf.named_parameters())
    model = build_bridge_from_module(hf, type(hf).__name__, hf_config=hf.config, model_name=name).eval()
    model.cfg.dtype = torch.float32
    roles = _roles(model, *model.blocks)
    # The bridge runs a fused layer as new layers, one for each part.
    known = {id(module) for module in own.values()}
    parts = [[module for module in _roles(block) if id(module) not in known] for block in model.blocks]
    pieces = {
        key: _pieces(own[key], change, parts[layer])
        for key, change in changes.items()
        if (layer := layer_of(key)) is not None
    }

    def switch(module: Any, change: Change) -> Switch:
        role = roles.get(module, "other")
        if only_multiplies(module):
            dials = [*swapped(module, change, weight=False), adapt(module, change, role == "unembed")]
            return Tap(change, role, dials, module, module)
        dials = swapped(module, change)
        return (
            Switch(change, role, dials) if linear_weight(module) is None else Tap(change, role, dials, module, module)
        )

    switches: dict[str, list[Switch]] = {}
    for key, change in changes.items():
        whole = switch(own[key], change)
        first, *others = [switch(*pair) for pair in pieces.get(key, {}).items()] or [replace(whole, dials=[])]
        # A fused layer no longer runs, but its weight can still be read.
        switches[key] = [replace(first, dials=[*first.dials, *whole.dials]), *others]
    for module in {*hf.modules(), *roles}:
        if only_multiplies(module):
            adapt(module, None, roles.get(module) == "unembed")
    return model, switches


def _roles(*owners: Any) -> dict[nn.Module, Role]:
    """The role of each module that the bridge wraps."""
    roles = {}
    for owner in owners:
        for path, role in _ROLES.items():
            with suppress(AttributeError):
                roles[attrgetter(path)(owner).original_component] = role
    return roles


def _pieces(fused: nn.Module, change: Change, parts: list[nn.Module]) -> dict[nn.Module, Change]:
    """Each part whose rows are the fused layer's, with its rows of the change. Families order them in many ways."""
    if not parts or linear_weight(fused) is None:
        return {}
    places = {row: index for index, row in enumerate(_rows(fused))}
    found = {part: [places.get(row) for row in _rows(part)] for part in parts}
    return {part: change.rows(torch.tensor(rows)) for part, rows in found.items() if rows and None not in rows}


def _rows(module: nn.Module) -> list[tuple[float, ...]]:
    weight = linear_weight(module)
    return [] if weight is None else list(map(tuple, weight[:, :_COMPARED_COLUMNS].tolist()))
