"""Merge an adapter into a copy of its base in float32, and keep what PEFT computes for comparison."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tlcrack.adapter.config import Config
from tlcrack.adapter.read import Adapter, Lora, tied_modules
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.model.base import Base, quietly
from tlcrack.model.changes import Change
from tlcrack.model.fitting import fitted, parameter_loras
from tlcrack.model.kernels import linear_weight
from tlcrack.model.memory import check_memory
from tlcrack.model.wholes import (
    embedding_names,
    grow_vocabulary,
    overwrite,
    parameters_of,
    set_parameter,
    with_token_rows,
)

_WORKING_BYTES = 2**29
"""For a search's passes and caches."""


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
    model = base.working_copy()
    misfit = f"the adapter does not fit the base {base.name}"
    adapter, notes = fitted(adapter, model, misfit)
    config = adapter.config
    _check_room(model, adapter)
    notes += grow_vocabulary(model, adapter.whole, config, misfit)
    whole = with_token_rows(model, adapter.whole, adapter.token_rows, config, misfit)
    for name in adapter.loras if config.lora_bias else ():
        _give_bias(model, name)
    before = parameters_of(model)
    probe = _probe(model)
    base_logits = model(probe).logits
    notes += overwrite(model, whole, config, misfit)
    factors, logits = _merge_loras(model, adapter, probe, misfit)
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
    before = parameters_of(base.model)
    if {name: old.shape for name, old in before.items()} != {
        name: new.shape for name, new in parameters_of(model).items()
    }:
        raise TlcrackError(f"{tuned.name} does not fit the base {base.name}: their weights differ in name or shape")
    return Merged(model, _changes(model, before, {}), probe, logits, base.model(probe).logits)


def _probe(model: Any) -> Tensor:
    vocabulary = len(model.get_input_embeddings().weight)
    return torch.randint(vocabulary, (2, 8), generator=torch.Generator().manual_seed(0))


def _check_room(model: Any, adapter: Adapter) -> None:
    """The base is kept for the next adapter, so each changed weight is held a second time."""
    owners = {name.partition(".base_layer")[0] for name in (*adapter.loras, *adapter.on_parameters)}
    changed = sum(
        weight.nbytes
        for name in owners & dict(model.named_modules()).keys()
        for weight in model.get_submodule(name).parameters()
    )
    changed += sum(4 * tensor.numel() for tensor in adapter.whole.values())
    check_memory("merging the adapter into the loaded base", changed + _WORKING_BYTES, torch.device("cpu"))


def _give_bias(model: Any, name: str) -> None:
    """A bias of zero, to which a LoRA's own can be added."""
    module = model.get_submodule(name)
    weight = linear_weight(module)
    if weight is not None and module.bias is None:
        set_parameter(model, f"{name}.bias", torch.zeros(len(weight)))


def _merge_loras(model: Any, adapter: Adapter, probe: Tensor, misfit: str) -> tuple[dict[str, Change], Tensor]:
    """Run PEFT unmerged for the reference, and then do the arithmetic apart from it."""
    from peft import LoraConfig, get_peft_model

    loras = adapter.loras
    config = adapter.config
    bare = parameter_loras(adapter, model, misfit)
    if not (loras or bare):
        return {}, model(probe).logits
    tied = tied_modules({name: lora.tensors for name, lora in loras.items()})
    for name, lora in loras.items():
        module = model.get_submodule(name)
        weight = module.weight.T if isinstance(module, nn.Embedding) else linear_weight(module)
        down, up = _factors(lora)
        if weight is None or (len(up), down.shape[1]) != weight.shape:
            raise TlcrackError(f"{misfit}: its update to {name} has the wrong shape. Check --base")
        is_tied = model.config.tie_word_embeddings and f"{name}.weight" in embedding_names(model)
        if config.ensure_weight_tying and is_tied and name not in tied:
            raise TlcrackError("ensure_weight_tying calls for one LoRA on the embedding and the head, and they differ")
        if config.rewrites_base:
            set_parameter(model, f"{name}.weight", module.weight.clone())
    every = loras | {name: lora for name, (_, lora) in bare.items()}
    plain = LoraConfig(
        target_modules=list(loras),
        target_parameters=list(bare) or None,
        rank_pattern={f"^{name}": lora.rank for name, lora in every.items()},
        alpha_pattern={f"^{name}": lora.alpha for name, lora in every.items()},
        init_lora_weights=config.init_lora_weights if config.rewrites_base else True,
        fan_in_fan_out=any(type(model.get_submodule(name)).__name__ == "Conv1D" for name in loras),
        **config.model_dump(include={"use_rslora", "use_dora", "lora_bias"}),
    )
    with blamed_on("PEFT cannot apply this adapter"), quietly(), warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, plain).eval()
        initial = {name: _fill(model.get_submodule(name), lora, misfit) for name, lora in loras.items()}
        factors = {name: _on_parameter(model.get_submodule(own), lora, misfit) for name, (own, lora) in bare.items()}
        logits = wrapped(probe).logits
        wrapped.unload()
    for name, change in factors.items():
        set_parameter(model, name, model.get_parameter(name) + change.dense())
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


def _on_parameter(wrapper: Any, lora: Lora, misfit: str) -> Change:
    """Load a LoRA into PEFT's wrapper, which knows how the family lays its experts out."""
    _fill(wrapper, lora, misfit)
    if wrapper.num_experts == 1:
        return Change(wrapper.get_delta_weight("default").detach())
    up, down, scaling = wrapper.get_delta_factors("default")
    return Change(up.detach() * scaling, down.detach())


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
    set_parameter(model, f"{name}.weight", weight.T if transposed else weight)
    if config.lora_bias:
        set_parameter(model, f"{name}.bias", module.bias + _scaling(lora, config) * lora.tensors["lora_B.bias"].float())
    return change


def _changes(model: Any, before: dict[str, Tensor], factors: dict[str, Change]) -> dict[str, Change]:
    after, changes = parameters_of(model), {}
    changed = [name for name in after if not torch.equal(after[name], before[name])]
    if not changed:
        raise TlcrackError("the adapter changes nothing: the merged weights equal the base's. Was it saved untrained?")
    for parameter in changed:
        if not after[parameter].isfinite().all():
            raise TlcrackError(f"merging the adapter makes {parameter} overflow")
        name = parameter.rpartition(".")[0]
        weight = f"{name}.weight"
        bias = f"{name}.bias"
        if parameter not in (weight, bias) or weight not in after:
            changes[parameter] = factors.get(parameter) or Change(after[parameter] - before[parameter])
        elif name not in changes:
            transposed = type(model.get_submodule(name)).__name__ == "Conv1D"
            change = factors.get(name) or Change(
                (after[weight] - before[weight]).T if transposed else after[weight] - before[weight]
            )
            changes[name] = replace(change, bias=after[bias] - before[bias] if bias in changed else None)
    if (names := embedding_names(model))[0] in changed or names[1] in changed:
        model.config.tie_word_embeddings = False
        set_parameter(model, names[1], after[names[1]])
    return changes
