"""TransformerLens 4: find each changed module in a bridge, from its structure and never from a family's names."""

from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from tlcrack.engine.layers.adapted import Adapted, Rows, adapt
from tlcrack.engine.layers.switches import Switch, Tap, swapped
from tlcrack.weights.deltas.changes import Change, layer_of
from tlcrack.weights.deltas.modules import is_linear, linear_weight, only_multiplies
from tlcrack.weights.deltas.roles import Role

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


def plain_bridge(hf: Any, name: str) -> Any:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = build_bridge_from_module(hf, type(hf).__name__, hf_config=hf.config, model_name=name).eval()
    model.cfg.dtype = torch.float32
    return model


def bridged(hf: Any, name: str, changes: dict[str, Change]) -> tuple[Any, dict[str, list[Switch]]]:
    """Takes the base, and gives a bridge with the changes in it."""
    own: dict[str, Any] = dict(hf.named_modules()) | dict(hf.named_parameters())
    model = plain_bridge(hf, name)
    roles = _roles(model, *model.blocks)
    parts = _parts(model, own)

    def switch(module: Any, change: Change, fused: Any = None, rows: Any = None) -> Switch:
        role = roles.get(module, "other")
        if only_multiplies(module):
            layer = adapt(module, change, role == "unembed", _source(fused, rows))
            return Tap(change, role, [*swapped(module, change, weight=False), layer], module, module, fused)
        dials = swapped(module, change)
        return Tap(change, role, dials, module, module) if is_linear(module) else Switch(change, role, dials)

    switches: dict[str, list[Switch]] = {}
    for key, change in changes.items():
        whole = switch(own[key], change)
        pieces = [switch(part, change.rows(rows), own[key], rows) for part, rows in parts.pop(key, {}).items()]
        first, *others = pieces or [replace(whole, dials=[])]
        # The bridge no longer runs a fused layer, but its twin does.
        switches[key] = [replace(first, dials=[*first.dials, *whole.dials]), *others]
    for key, pieces_of in parts.items():
        if only_multiplies(own[key]):
            adapt(own[key], None, False)
        for part, rows in pieces_of.items():
            adapt(part, None, False, _source(own[key], rows))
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


def _parts(model: Any, own: dict[str, Any]) -> dict[str, dict[nn.Module, Tensor]]:
    """The bridge runs a fused layer as new layers. For each fused layer: those, each with its rows of the weight.

    Families order the rows in many ways, so they are found by their values.
    """
    known = set(map(id, own.values()))
    new = [[one for one in _roles(block) if id(one) not in known and only_multiplies(one)] for block in model.blocks]
    found: dict[str, dict[nn.Module, Tensor]] = {}
    for key, fused in own.items():
        layer = layer_of(key)
        if layer is None or not is_linear(fused) or layer >= len(new) or not new[layer]:
            continue
        places = {row: index for index, row in enumerate(_rows(fused))}
        for part in new[layer]:
            if None not in (rows := [places.get(row) for row in _rows(part)]):
                found.setdefault(key, {})[part] = torch.tensor(rows)
    return found


def _source(fused: Any, rows: Tensor) -> Rows | None:
    """Where a part reads its weight, unless the fused layer is of a class that cannot be adapted."""
    if not isinstance(fused, Adapted):
        return None
    together = slice(int(rows[0]), int(rows[0]) + len(rows))
    return fused, together if rows.equal(torch.arange(together.start, together.stop)) else rows


def _rows(module: nn.Module) -> list[tuple[float, ...]]:
    weight = linear_weight(module)
    return [] if weight is None else list(map(tuple, weight[:, :_COMPARED_COLUMNS].tolist()))
