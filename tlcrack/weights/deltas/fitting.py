"""Find the place of each of an adapter's tensors in its base, and refuse what has none."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from tlcrack.core.errors import TlcrackError
from tlcrack.weights.deltas.base import Weights, bare_name, spellings
from tlcrack.weights.deltas.foreign import as_peft
from tlcrack.weights.deltas.modules import linear_weight
from tlcrack.weights.files.adapter import Adapter, Lora
from tlcrack.weights.files.config import Config, Selector

# PEFT options that shape only training or initialisation, and so cannot change a merge.
_HARMLESS = re.compile(
    "auto_mapping|peft_version|inference_mode|lora_dropout|fan_in_fan_out|layers_pattern|megatron_core|"
    "qalora_group_size|runtime_config|(eva|loftq|corda|lora_ga|astra|velora)_config"
)
_NESTED = ".base_layer"


def fitted(adapter: Adapter, base: Weights, misfit: str) -> tuple[Adapter, list[str]]:
    """The adapter under the base's own names, less what text never passes through, and notes on both."""
    notes = _check_options(adapter.config)
    adapter = as_peft(adapter, base, misfit)
    model = base.outline
    modules = base.modules
    names = _own_names(adapter.loras, modules, model, misfit)
    whole = _own_names(adapter.whole, base.shapes, model, misfit)
    token_rows = _own_names(adapter.token_rows, modules, model, misfit)
    every = names | whole | token_rows
    moved = {name: name for name, own in every.items() if name != own and not _is_older(name, base)}
    misnamed = moved | adapter.misnamed
    # If PEFT would skip them all, they were meant for another loader, and that one's model is worth the audit.
    for_text = [name for name, own in every.items() if not own.startswith(base.other_towers)]
    skips = bool(misnamed) and not misnamed.keys() >= {*for_text, *adapter.on_parameters}
    if skips:
        names, whole, token_rows = (_without(group, misnamed) for group in (names, whole, token_rows))
        notes.append(f"tensors that PEFT would name otherwise were skipped, as it skips them: {min(misnamed.values())}")
    elif odd := [*misnamed.values(), *(name for name, own in every.items() if name != own)]:
        notes.append(
            f"tlcrack applied tensors that PEFT may skip, since it would name them otherwise, such as {odd[0]}"
        )
    _check_targets(model, adapter.config, names.values())
    if skipped := [own for own in (*names.values(), *whole.values()) if own.startswith(base.other_towers)]:
        notes.append(
            f"{len(skipped)} changes that only images or sound pass through were not read, such as {skipped[0]}"
        )
    placed = replace(
        adapter,
        loras={own: adapter.loras[name] for name, own in names.items() if own not in skipped},
        whole={own: adapter.whole[name] for name, own in whole.items() if own not in skipped},
        token_rows={own: adapter.token_rows[name] for name, own in token_rows.items()},
        misnamed=misnamed,
        skips_misnamed=skips,
    )
    return placed, notes


def _without(places: dict[str, str], misnamed: dict[str, str]) -> dict[str, str]:
    return {name: own for name, own in places.items() if name not in misnamed}


def _is_older(name: str, base: Weights) -> bool:
    """Whether transformers itself once spelt it so: a multimodal model's towers, or GPT-NeoX's head."""
    return name.startswith("embed_out") or (bool(base.other_towers) and not name.startswith("model."))


def parameter_loras(adapter: Adapter, model: Any, misfit: str) -> dict[str, tuple[str, Lora]]:
    """For each bare parameter with a LoRA: the name of PEFT's wrapper for it, and the LoRA.

    PEFT wraps a module once for each of its targeted parameters, the first innermost.
    """
    selector = Selector(adapter.config)
    found: dict[str, tuple[str, Lora]] = {}
    if not adapter.config.target_parameters:
        return found
    for owner, module in model.named_modules():
        own = dict(module.named_parameters(prefix=owner, recurse=False))
        for depth, name in enumerate(reversed(list(filter(selector.targets_parameter, own)))):
            wrapper = owner + _NESTED * depth
            tensors = adapter.on_parameters.get(wrapper)
            rank = selector.rank(name)
            if tensors is None or tensors["lora_A.weight"].shape[:1] != (rank * own[name].shape[:-2].numel(),):
                raise TlcrackError(f"{misfit}: the config targets {name}, and no tensors of rank {rank} are for it")
            found[name] = wrapper, Lora(tensors, rank, selector.alpha(name))
    if unused := adapter.on_parameters.keys() - {wrapper for wrapper, _ in found.values()}:
        raise TlcrackError(f"the tensors for {min(unused)} would go unused: the config's targets leave it out")
    return found


def _check_options(config: Config) -> list[str]:
    from peft import LoraConfig

    extra = {key: value for key, value in (config.model_extra or {}).items() if value and not _HARMLESS.fullmatch(key)}
    if variants := sorted(extra.keys() & LoraConfig.__dataclass_fields__.keys()):
        raise TlcrackError(f"an adapter with {variants[0]} is not a plain LoRA, and cannot be merged")
    return [f"config keys unknown to PEFT were ignored, as PEFT ignores them: {', '.join(extra)}"] if extra else []


def _own_names(names: Iterable[str], known: Iterable[str], model: Any, misfit: str) -> dict[str, str]:
    """The base's name for each."""
    by_bare_name = spellings(known, model)
    found: dict[str, str] = {}
    for name in names:
        alike = by_bare_name[bare_name(name, model)]
        places = [name] if name in alike else alike
        if not places and re.search(r"\.experts\.\d+\.", name):
            raise TlcrackError(
                f"{name} is for one expert, and transformers now stacks them: load it in PEFT, and save it again"
            )
        if len(places) != 1 or places[0] in found.values():
            raise TlcrackError(f"{misfit}: it has no place for {name}, which would go unused. Check --base")
        found[name] = places[0]
    return found


def _check_targets(model: Any, config: Config, loras: Iterable[str]) -> None:
    selector, head = Selector(config), model.get_output_embeddings()
    for name, module in model.named_modules():
        if not name or name in loras or config.saves_whole(f"{name}.") or not selector.targets(name):
            continue
        if linear_weight(module) is None:
            if config.target_modules != "all-linear" and not isinstance(module, nn.Embedding):
                raise TlcrackError(f"the config's target_modules take in {name}, which cannot have a LoRA")
        # A targeted module with no tensors keeps its initial value, which is zero for only some initialisations.
        elif module is not head and (config.init_lora_weights is False or config.rewrites_base):
            raise TlcrackError(f"the config targets {name}, but the weights file has no tensors for it")
