"""What a module does in the model, from the names that transformers' families give it."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.changes import Change, layer_of
from tlcrack.weights.deltas.modules import is_linear, linear_weight

Role = Literal["query", "key", "value", "attention_out", "mlp_in", "mlp_out", "unembed", "embed", "other"]

_ENDINGS: dict[Role, str] = {
    "query": "q_proj|q_a_proj|query|wq",
    "key": "k_proj|key|wk",
    "value": "v_proj|value|wv",
    "attention_out": r"o_proj|out_proj|wo|\w*att\w*\.(c_proj|dense)",
    "mlp_in": "gate_proj|up_proj|gate_up_proj|fc1|fc_in|c_fc|dense_h_to_4h|input_linear|w1|w3",
    "mlp_out": "down_proj|fc2|fc_out|c_proj|dense_4h_to_h|output_linear|w2",
}
_FUSED = re.compile(r"\.(c_attn|qkv_proj|Wqkv|query_key_value)$")
_CODEGEN_SHARDS = 4


@dataclass(frozen=True, eq=False)
class Part:
    """A module's change, or for a fused layer its change to the queries, the keys or the values."""

    module: str
    role: Role
    change: Change

    @property
    def layer(self) -> int | None:
        return layer_of(self.module)


def parts_of(base: Weights, name: str, change: Change) -> list[Part]:
    if name in base.modules and is_linear(base.modules[name]) and _FUSED.search(name):
        return [Part(name, role, change.rows(rows)) for role, rows in fused_rows(base, name).items()]
    return [Part(name, role_of(base, name), change)]


def role_of(base: Weights, name: str) -> Role:
    if f"{name}.weight" in base.tables:
        return "embed" if f"{name}.weight" == base.tables[0] else "unembed"
    is_in_block = layer_of(name) is not None and name in base.modules and is_linear(base.modules[name])
    return _role_by_ending(".".join(name.split(".")[-2:])) if is_in_block else "other"


def fused_rows(base: Weights, name: str) -> dict[Role, Tensor]:
    """The outputs of a fused layer that are its queries, its keys and its values."""
    weight = linear_weight(base.modules[name])
    assert weight is not None
    rows = torch.arange(len(weight))
    heads = base.config.num_attention_heads
    width = head_width(base)
    groups = (len(rows) // width - heads) // 2
    if name.endswith("query_key_value"):
        query, key, value = rows.view(groups, -1, width).split([heads // groups, 1, 1], 1)
    elif base.config.model_type == "codegen":
        query, value, key = rows.view(_CODEGEN_SHARDS, 3, -1).unbind(1)
    else:
        query, key, value = rows.split([heads * width, groups * width, groups * width])
    return {"query": query.flatten(), "key": key.flatten(), "value": value.flatten()}


def head_width(base: Weights) -> int:
    config = base.config
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


@cache
def _role_by_ending(ending: str) -> Role:
    return next((role for role, pattern in _ENDINGS.items() if re.search(rf"(^|\.)({pattern})$", ending)), "other")
