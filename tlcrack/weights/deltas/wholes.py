"""The parameters that an adapter replaces outright: saved modules and biases, and the rows of single tokens."""

import torch

from tlcrack.core.display import listed
from tlcrack.core.errors import TlcrackError
from tlcrack.core.memory import PIECE_ROWS
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.files.adapter import Adapter, Tensors
from tlcrack.weights.files.locate import NEW_EMBEDDINGS


def replacements(base: Weights, adapter: Adapter, misfit: str) -> tuple[Tensors, list[str]]:
    """Each parameter that differs from the base's once a fitted adapter is loaded, before any LoRA; and notes."""
    whole = _with_twins(base, adapter, _with_token_rows(base, adapter, misfit), misfit)
    whole |= _with_new_rows(base, adapter, whole, misfit)
    changed = {name: tensor for name, tensor in whole.items() if not are_equal(tensor, base.tensor(name))}
    notes = [f"the adapter replaces whole weights of the base: {listed(list(changed))}"] * bool(changed)
    if adapter.new_rows:
        notes.append(f"the added tokens' rows were read from {NEW_EMBEDDINGS}, as vLLM reads them and PEFT does not")
    return changed, notes


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """In value, whatever their types, and with no copy of either."""
    pieces = (torch.atleast_1d(tensor).split(PIECE_ROWS) for tensor in (one, other))
    return all(torch.equal(ours.float(), theirs.float()) for ours, theirs in zip(*pieces))


def _with_token_rows(base: Weights, adapter: Adapter, misfit: str) -> Tensors:
    """The whole tensors, with each embedding that has trained rows written out. A tied head gets them, as in PEFT."""
    whole = dict(adapter.whole)
    for module, rows in adapter.token_rows.items():
        name = f"{module}.weight"
        indices = adapter.config.trainable_token_indices
        if isinstance(indices, dict):
            indices = next((own for key, own in indices.items() if f".{module}".endswith(f".{key}")), None)
        if not indices or name not in base.tables:
            raise TlcrackError(f"the adapter trains rows of {module}, and its config does not say so")
        table = (whole[name] if name in whole else base.tensor(name)).to(torch.float32, copy=True)
        if rows.shape != (len(indices), table.shape[-1]) or not 0 <= min(indices) <= max(indices) < len(table):
            raise TlcrackError(f"{misfit}: its trainable_token_indices do not fit {module}, of {list(table.shape)}")
        table[indices] = rows.float()
        whole |= dict.fromkeys(base.tables if base.is_tied else [name], table)
    return whole


def _with_twins(base: Weights, adapter: Adapter, whole: Tensors, misfit: str) -> Tensors:
    """The whole tensors, checked, and with a tied table's twin where PEFT would change that too."""
    config = adapter.config
    tables = base.tables
    if base.is_tied and config.ensure_weight_tying and any(map(config.saves_whole, tables)):
        whole = {twin: whole[name] for name in reversed(tables) if name in whole for twin in tables} | whole
    twins = {}
    for name, tensor in whole.items():
        if tensor.shape != base.shapes[name]:
            raise TlcrackError(f"{misfit}: {name} is {list(tensor.shape)}, not {list(base.shapes[name])}. Check --base")
        is_trained_bias = name.endswith(".bias") and config.bias != "none"
        if not (config.saves_whole(name) or name in base.by_token or is_trained_bias):
            raise TlcrackError(f"the adapter would overwrite the base's {name}, and its config does not say so")
        # PEFT copies a module that it saves whole, but loads any other tensor in place, and so into its tied twin.
        if base.is_tied and name in tables and not config.saves_whole(name):
            twin = tables[name == tables[0]]
            if twin not in whole:
                twins[twin] = tensor
            elif not config.saves_whole(twin) and not are_equal(whole[twin], tensor):
                raise TlcrackError(f"the adapter holds different values for the tied {name} and {twin}")
    return whole | twins


def _with_new_rows(base: Weights, adapter: Adapter, whole: Tensors, misfit: str) -> Tensors:
    """The tables, with the rows that follow the base's own."""
    tables = {}
    start = len(base.outline.get_input_embeddings().weight)
    for name, side in zip(base.tables, ("input_embeddings", "output_embeddings")):
        rows = adapter.new_rows.get(side, adapter.new_rows.get("input_embeddings") if base.is_tied else None)
        if rows is not None:
            table = (whole[name] if name in whole else base.tensor(name)).to(torch.float32, copy=True)
            if table[start : start + len(rows)].shape != rows.shape:
                raise TlcrackError(f"{misfit}: the {side} of {NEW_EMBEDDINGS} are {list(rows.shape)}. Check --base")
            table[start : start + len(rows)] = rows
            tables[name] = table
    return tables
