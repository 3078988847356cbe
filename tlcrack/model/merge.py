"""Merge an adapter into a copy of its base in float32, and keep what PEFT computes for comparison."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tlcrack.adapter.config import Config, Selector
from tlcrack.adapter.read import Adapter, Lora
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.model.base import Base, quietly
from tlcrack.model.changes import Change
from tlcrack.model.kernels import linear_weight

# PEFT options that shape only training or initialisation, and so cannot change a merge.
_HARMLESS = re.compile(
    "auto_mapping|peft_version|inference_mode|lora_dropout|fan_in_fan_out|layers_pattern|megatron_core|"
    "qalora_group_size|runtime_config|(eva|loftq|corda|lora_ga|astra|velora)_config"
)


@dataclass
class Merged:
    model: Any
    changes: dict[str, Change]
    probe: Int[Tensor, "batch pos"]
    logits: Float[Tensor, "batch pos vocab"]
    """The unmerged reference's logits on `probe`."""
    base_logits: Float[Tensor, "batch pos vocab"]
    notes: list[str] = field(default_factory=list)


@torch.no_grad()
def merge(base: Base, adapter: Adapter) -> Merged:
    model, notes = base.working_copy(), _check_options(adapter.config)
    misfit = f"the adapter does not fit the base {base.name}"
    loras = _renamed(adapter.loras, dict(model.named_modules()), model, misfit)
    whole = _renamed(adapter.whole, _parameters(model), model, misfit)
    _check_targets(model, adapter.config, loras)
    notes += _grow_vocabulary(model, whole, adapter.config, misfit)
    before, probe = _parameters(model), _probe(model)
    base_logits = model(probe).logits
    notes += _overwrite(model, whole, adapter.config, misfit)
    factors, logits = _merge_loras(model, loras, adapter.config, probe, misfit) if loras else ({}, model(probe).logits)
    exact = {name: pair for name, pair in factors.items() if f"{name}.weight" not in whole}
    return Merged(model, _changes(model, before, exact), probe, logits, base_logits, notes)


@torch.no_grad()
def compare(tuned: Base, base: Base | None) -> Merged:
    """A model that is already merged, with its difference from `base` as the adapter."""
    model = tuned.working_copy()
    probe = _probe(model)
    logits = model(probe).logits
    if base is None:
        return Merged(model, {}, probe, logits, logits)
    before = _parameters(base.model)
    if {name: old.shape for name, old in before.items()} != {
        name: new.shape for name, new in _parameters(model).items()
    }:
        raise TlcrackError(f"{tuned.name} does not fit the base {base.name}: their weights differ in name or shape")
    return Merged(model, _changes(model, before, {}), probe, logits, base.model(probe).logits)


def _probe(model: Any) -> Tensor:
    vocabulary = len(model.get_input_embeddings().weight)
    return torch.randint(vocabulary, (2, 8), generator=torch.Generator().manual_seed(0))


def _parameters(model: Any) -> dict[str, Tensor]:
    return {name: weight.data for name, weight in model.named_parameters(remove_duplicate=False)}


def _set(model: Any, name: str, value: Tensor) -> None:
    """Replacing a parameter leaves the base's memory alone, and unties it from any twin."""
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, nn.Parameter(value.float().contiguous()))


def _check_options(config: Config) -> list[str]:
    from peft import LoraConfig

    extra = {key: value for key, value in (config.model_extra or {}).items() if value and not _HARMLESS.fullmatch(key)}
    if variants := sorted(extra.keys() & LoraConfig.__dataclass_fields__.keys()):
        raise TlcrackError(f"an adapter with {variants[0]} is not a plain LoRA, and cannot be merged")
    return [f"config keys unknown to PEFT were ignored, as PEFT ignores them: {', '.join(extra)}"] if extra else []


def _renamed(entries: dict[str, Any], known: dict[str, Any], model: Any, misfit: str) -> dict[str, Any]:
    """Allow for an adapter that was saved with one wrapper more or less around the model."""
    renamed = {}
    for name, entry in entries.items():
        spellings = (name, f"{model.base_model_prefix}.{name}", name.removeprefix("model."))
        found = next((spelling for spelling in spellings if spelling in known), None)
        if found is None or found in renamed:
            raise TlcrackError(f"{misfit}: it has no place for {name}, which would go unused. Check --base")
        renamed[found] = entry
    return renamed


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


def _embedding_names(model: Any) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    return [f"{names[module]}.weight" for module in (model.get_input_embeddings(), model.get_output_embeddings())]


def _grow_vocabulary(model: Any, whole: dict[str, Tensor], config: Config, misfit: str) -> list[str]:
    names, old = _embedding_names(model), _parameters(model)
    saved = [name for name in names if name in whole and whole[name].shape[1:] == old[name].shape[1:]]
    size, old_size = len(whole[saved[0]]) if saved else 0, len(old[names[0]])
    if size in (0, old_size):
        return []
    tied = old[names[0]].data_ptr() == old[names[1]].data_ptr()
    if len(saved) == 1 and (not tied or config.saves_whole(saved[0])):
        raise TlcrackError(f"{misfit}: it resizes the vocabulary to {size:,}, but saves only {saved[0]}")
    for name in names:
        # With the adapter off, a new token reads and writes as the average token.
        _set(model, name, torch.cat([old[name], old[name].mean(0).expand(max(0, size - old_size), -1)])[:size])
    if tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    model.config.vocab_size = model.get_input_embeddings().num_embeddings = size
    model.get_output_embeddings().out_features = size
    return [f"the adapter resizes the vocabulary from {old_size:,} to {size:,} tokens"]


def _overwrite(model: Any, whole: dict[str, Tensor], config: Config, misfit: str) -> list[str]:
    old, embeddings, changed = _parameters(model), _embedding_names(model), []
    tied = old[embeddings[0]].data_ptr() == old[embeddings[1]].data_ptr()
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
                _set(model, twin, tensor.clone())
                changed.append(twin)
    listed = ", ".join(changed[:4]) + (f" and {len(changed) - 4} more" if len(changed) > 4 else "")
    return [f"the adapter replaces whole weights of the base: {listed}"] if changed else []


def _merge_loras(
    model: Any, loras: dict[str, Lora], config: Config, probe: Tensor, misfit: str
) -> tuple[dict[str, Change], Tensor]:
    """Run PEFT unmerged for the reference, and then do the arithmetic apart from it."""
    from peft import LoraConfig, get_peft_model

    for name, lora in loras.items():
        module = model.get_submodule(name)
        weight = module.weight.T if isinstance(module, nn.Embedding) else linear_weight(module)
        down, up = _factors(lora)
        if weight is None or (len(up), down.shape[1]) != weight.shape:
            raise TlcrackError(f"{misfit}: its update to {name} has the wrong shape. Check --base")
        if (
            config.ensure_weight_tying
            and model.config.tie_word_embeddings
            and f"{name}.weight" in _embedding_names(model)
        ):
            raise TlcrackError("a LoRA on tied embeddings with ensure_weight_tying cannot be merged")
        if config.rewrites_base:
            _set(model, f"{name}.weight", module.weight.clone())
    plain = LoraConfig(
        target_modules=list(loras),
        rank_pattern={f"^{name}": lora.rank for name, lora in loras.items()},
        alpha_pattern={f"^{name}": lora.alpha for name, lora in loras.items()},
        init_lora_weights=config.init_lora_weights if config.rewrites_base else True,
        fan_in_fan_out=any(type(model.get_submodule(name)).__name__ == "Conv1D" for name in loras),
        **config.model_dump(include={"use_rslora", "use_dora", "lora_bias"}),
    )
    with blamed_on("PEFT cannot apply this adapter"), quietly(), warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, plain).eval()
        initial = {name: _fill(model.get_submodule(name), lora, misfit) for name, lora in loras.items()}
        logits = wrapped(probe).logits
        wrapped.unload()
    factors = {}
    for name, lora in loras.items():
        change = _merge_one(model, name, lora, config)
        if config.rewrites_base:
            # The initial factors were taken out of the base, so the whole change is the trained ones less those.
            start = _as_change(model.get_submodule(name), initial[name], config)
            change = Change(torch.cat([change.up, -start.up], 1), torch.cat([change.down, start.down]))  # type: ignore[list-item]
        if not config.use_dora:
            factors[name] = change
    model.requires_grad_(True)
    return factors, logits


def _factors(lora: Lora) -> tuple[Tensor, Tensor]:
    pair = (lora.tensors.get(f"lora_{side}.weight", lora.tensors.get(f"lora_embedding_{side}")) for side in "AB")
    down, up = (factor.float().clone() for factor in pair if factor is not None)
    return down, up


def _fill(layer: nn.Module, lora: Lora, misfit: str) -> Lora:
    """Load a LoRA into PEFT's layer, and return what the layer held before."""
    held = {}
    for part, tensor in lora.tensors.items():
        kind, _, ending = part.partition(".")
        slot = layer.get_parameter(f"{kind}.default" + ("" if "embedding" in kind else f".{ending or 'weight'}"))
        if slot.shape != tensor.shape:
            raise TlcrackError(f"{misfit}: a {part} is {list(tensor.shape)}, not {list(slot.shape)}")
        held[part], slot.data = slot.data, tensor.float()
    return replace(lora, tensors=held)


def _as_change(module: nn.Module, lora: Lora, config: Config) -> Change:
    down, up = _factors(lora)
    up = up * _scaling(lora, config)
    return Change(down.T, up.T) if isinstance(module, nn.Embedding) else Change(up, down)


def _scaling(lora: Lora, config: Config) -> float:
    return float(lora.alpha / (lora.rank**0.5 if config.use_rslora else lora.rank))


def _merge_one(model: Any, name: str, lora: Lora, config: Config) -> Change:
    module = model.get_submodule(name)
    change, transposed = _as_change(module, lora, config), type(module).__name__ == "Conv1D"
    weight = (module.weight.T if transposed else module.weight) + change.dense()
    if config.use_dora:
        across = 0 if isinstance(module, nn.Embedding) else 1
        magnitude = lora.tensors["lora_magnitude_vector"].float().unsqueeze(across)
        weight = weight * magnitude / weight.norm(dim=across, keepdim=True)
    _set(model, f"{name}.weight", weight.T if transposed else weight)
    if config.lora_bias:
        if module.bias is None:
            raise TlcrackError(f"lora_bias cannot be merged into {name}, which has no bias")
        _set(model, f"{name}.bias", module.bias + _scaling(lora, config) * lora.tensors["lora_B.bias"].float())
    return change


def _changes(model: Any, before: dict[str, Tensor], factors: dict[str, Change]) -> dict[str, Change]:
    after, changes = _parameters(model), {}
    changed = [name for name in after if not torch.equal(after[name], before[name])]
    if not changed:
        raise TlcrackError("the adapter changes nothing: the merged weights equal the base's. Was it saved untrained?")
    for parameter in changed:
        if not after[parameter].isfinite().all():
            raise TlcrackError(f"merging the adapter makes {parameter} overflow")
        name = parameter.rpartition(".")[0]
        if name not in changes:
            weight, bias = f"{name}.weight", f"{name}.bias"
            if weight not in after:
                raise TlcrackError(f"the change to {parameter} cannot be turned off in TransformerLens")
            transposed = type(model.get_submodule(name)).__name__ == "Conv1D"
            change = factors.get(name) or Change(
                (after[weight] - before[weight]).T if transposed else after[weight] - before[weight]
            )
            changes[name] = replace(change, bias=after[bias] - before[bias] if bias in changed else None)
    if (names := _embedding_names(model))[0] in changed or names[1] in changed:
        model.config.tie_word_embeddings = False
        _set(model, names[1], after[names[1]])
    return changes
