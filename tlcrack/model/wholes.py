"""Put an adapter's whole tensors into a copy of its base: saved modules, a larger vocabulary, single token rows."""

from typing import Any

import torch
from torch import Tensor, nn

from tlcrack.adapter.config import Config
from tlcrack.core.errors import TlcrackError


def parameters_of(model: Any) -> dict[str, Tensor]:
    return {name: weight.data for name, weight in model.named_parameters(remove_duplicate=False)}


def set_parameter(model: Any, name: str, value: Tensor) -> None:
    """Replacing a parameter leaves the base's memory alone, and unties it from any twin."""
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, nn.Parameter(value.float().contiguous()))


def embedding_names(model: Any) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    return [f"{names[module]}.weight" for module in (model.get_input_embeddings(), model.get_output_embeddings())]


def _is_tied(model: Any) -> bool:
    return bool(model.get_input_embeddings().weight.data_ptr() == model.get_output_embeddings().weight.data_ptr())


def grow_vocabulary(model: Any, whole: dict[str, Tensor], config: Config, misfit: str) -> list[str]:
    names, old = embedding_names(model), parameters_of(model)
    saved = [name for name in names if name in whole and whole[name].shape[1:] == old[name].shape[1:]]
    size, old_size = len(whole[saved[0]]) if saved else 0, len(old[names[0]])
    if size in (0, old_size):
        return []
    tied = _is_tied(model)
    if len(saved) == 1 and (not tied or config.saves_whole(saved[0])):
        raise TlcrackError(f"{misfit}: it resizes the vocabulary to {size:,}, but saves only {saved[0]}")
    for name in names:
        # With the adapter off, a new token reads and writes as the average token.
        set_parameter(model, name, torch.cat([old[name], old[name].mean(0).expand(max(0, size - old_size), -1)])[:size])
    if tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    model.config.get_text_config().vocab_size = model.get_input_embeddings().num_embeddings = size
    model.get_output_embeddings().out_features = size
    return [f"the adapter resizes the vocabulary from {old_size:,} to {size:,} tokens"]


def with_token_rows(
    model: Any, whole: dict[str, Tensor], token_rows: dict[str, Tensor], config: Config, misfit: str
) -> dict[str, Tensor]:
    """`whole`, with each embedding that has trained rows written out. A tied head gets them too, as in PEFT."""
    whole = dict(whole)
    old = parameters_of(model)
    embeddings = embedding_names(model)
    tied = _is_tied(model)
    for module, rows in token_rows.items():
        name = f"{module}.weight"
        indices = config.trainable_token_indices
        if isinstance(indices, dict):
            indices = next((own for key, own in indices.items() if f".{module}".endswith(f".{key}")), None)
        if not indices or name not in embeddings:
            raise TlcrackError(f"the adapter trains rows of {module}, and its config does not say so")
        table = whole.get(name, old[name]).to(torch.float32, copy=True)
        if rows.shape != (len(indices), table.shape[-1]) or not 0 <= min(indices) <= max(indices) < len(table):
            raise TlcrackError(f"{misfit}: its trainable_token_indices do not fit {module}, of {list(table.shape)}")
        table[indices] = rows.float()
        whole |= dict.fromkeys(embeddings if tied else [name], table)
    return whole


def overwrite(model: Any, whole: dict[str, Tensor], config: Config, misfit: str) -> list[str]:
    old, embeddings, changed = parameters_of(model), embedding_names(model), []
    tied = _is_tied(model)
    if tied and config.ensure_weight_tying and any(config.saves_whole(name) for name in embeddings):
        whole = (
            dict.fromkeys(embeddings, next((whole[name] for name in embeddings if name in whole), old[embeddings[0]]))
            | whole
        )
    for name, tensor in whole.items():
        if tensor.shape != old[name].shape:
            raise TlcrackError(f"{misfit}: {name} is {list(tensor.shape)}, not {list(old[name].shape)}. Check --base")
        if not (config.saves_whole(name) or name in embeddings or (name.endswith(".bias") and config.bias != "none")):
            raise TlcrackError(f"the adapter would overwrite the base's {name}, and its config does not say so")
        # PEFT copies a module that it saves whole, but loads any other tensor in place, and so into its tied twin.
        twins = embeddings if tied and name in embeddings and not config.saves_whole(name) else [name]
        for twin in twins:
            if twin != name and twin in whole:
                if not config.saves_whole(twin) and not torch.equal(whole[twin], tensor):
                    raise TlcrackError(f"the adapter holds different values for the tied {name} and {twin}")
            elif not torch.equal(tensor.float(), old[twin]):
                set_parameter(model, twin, tensor.clone())
                changed.append(twin)
    listed = ", ".join(changed[:4]) + (f" and {len(changed) - 4} more" if len(changed) > 4 else "")
    return [f"the adapter replaces whole weights of the base: {listed}"] if changed else []
