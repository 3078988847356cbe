"""TransformerLens 4: find each changed module in a bridge, from its structure and never from a family's names."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from tlcrack.model.changes import Change, Role, Swap, Tap, layer_of
from tlcrack.model.kernels import linear_weight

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


def bridged(hf: Any, name: str, changes: dict[str, Change]) -> tuple[Any, dict[str, list[Tap | Swap]]]:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    own: dict[str, Any] = dict(hf.named_modules()) | dict(hf.named_parameters())
    model = build_bridge_from_module(hf, type(hf).__name__, hf_config=hf.config, model_name=name).eval()
    roles = _roles(model, *model.blocks)
    # The bridge runs a fused layer as new layers, one for each part.
    known = {id(module) for module in own.values()}
    parts = [[module for module in _roles(block) if id(module) not in known] for block in model.blocks]
    switches: dict[str, list[Tap | Swap]] = {}
    for key, change in changes.items():
        module = own[key]
        layer = layer_of(key)
        if isinstance(module, Tensor):
            switches[key] = [Swap(change, module, None, "other")]
        elif linear_weight(module) is None:
            switches[key] = [Swap(change, module.weight, getattr(module, "bias", None), roles.get(module, "other"))]
        else:
            pieces = _pieces(module, change, [] if layer is None else parts[layer]) or {module: change}
            switches[key] = [Tap(piece, part, part, roles.get(part, "other")) for part, piece in pieces.items()]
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
    if not parts:
        return {}
    places = {row: index for index, row in enumerate(_rows(fused))}
    found = {part: [places.get(row) for row in _rows(part)] for part in parts}
    return {part: change.rows(torch.tensor(rows)) for part, rows in found.items() if rows and None not in rows}


def _rows(module: nn.Module) -> list[tuple[float, ...]]:
    weight = linear_weight(module)
    return [] if weight is None else list(map(tuple, weight[:, :_COMPARED_COLUMNS].tolist()))
