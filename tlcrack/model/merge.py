"""Work out what an adapter changes in its base, and keep what PEFT computes for comparison."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tlcrack.adapter.config import Config
from tlcrack.adapter.read import Adapter, Lora, Tensors, tied_modules
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.model.base import Base, quietly
from tlcrack.model.changes import Change
from tlcrack.model.fitting import fitted, parameter_loras
from tlcrack.model.kernels import fast_linears, is_transposed, linear_weight
from tlcrack.model.wholes import (
    embedding_names,
    grow_vocabulary,
    overwrite,
    parameters_of,
    set_parameter,
    with_token_rows,
)


@dataclass
class Merged:
    model: Any
    """A working copy of the base, with room for the changes and none of them in it."""
    changes: dict[str, Change]
    probe: Int[Tensor, "batch pos"]
    logits: Float[Tensor, "batch pos vocab"]
    """The unmerged reference's logits on `probe`."""
    notes: list[str] = field(default_factory=list)
    factor_keys: dict[str, str] = field(default_factory=dict)
    """For each module with a plain LoRA, its input factor's key in the adapter's file."""
    ranks: tuple[int, ...] = ()


@torch.no_grad()
def merge(base: Base, adapter: Adapter) -> Merged:
    model = base.working_copy()
    misfit = f"the adapter does not fit the base {base.name}"
    adapter, notes = fitted(adapter, model, misfit)
    config = adapter.config
    notes += grow_vocabulary(model, adapter.whole, config, misfit)
    whole = with_token_rows(model, adapter.whole, adapter.token_rows, config, misfit)
    for name in adapter.loras if config.lora_bias else ():
        _give_bias(model, name)
    before = parameters_of(model)
    probe = _probe(model)
    notes += overwrite(model, whole, config, misfit)
    with fast_linears(model, copies=False):
        factors, logits = _run_peft(model, adapter, probe, misfit)
    for name, lora in adapter.loras.items():
        if config.use_dora or f"{name}.weight" in whole:
            _merge_one(model, name, lora, config)
            del factors[name]
        if config.lora_bias:
            bias = _scaling(lora, config) * lora.tensors["lora_B.bias"].float()
            set_parameter(model, f"{name}.bias", model.get_submodule(name).bias + bias)
    keys = {name: lora.down_key for name, lora in adapter.loras.items() if name in factors and not config.rewrites_base}
    ranks = {lora.rank for lora in adapter.loras.values()} | ({config.r} if adapter.on_parameters else set())
    return Merged(model, _take_changes(model, before, factors), probe, logits, notes, keys, tuple(sorted(ranks)))


@torch.no_grad()
def compare(tuned: Base, base: Base | None) -> Merged:
    """A model that is already merged, with its difference from `base` as the adapter."""
    model = tuned.working_copy()
    probe = _probe(model)
    with fast_linears(model, copies=False):
        logits = model(probe).logits
    if base is None:
        return Merged(model, {}, probe, logits)
    before = parameters_of(base.model)
    if {name: old.shape for name, old in before.items()} != {
        name: new.shape for name, new in parameters_of(model).items()
    }:
        raise TlcrackError(f"{tuned.name} does not fit the base {base.name}: their weights differ in name or shape")
    return Merged(model, _take_changes(model, before, {}), probe, logits)


def merge_bytes(adapter: Adapter) -> int:
    """What `merge` holds beside the base. A change that is not low-rank takes two float32 copies of its weight."""
    config = adapter.config
    numbers = sum(tensor.numel() for tensor in adapter.whole.values())
    for lora in adapter.loras.values():
        down, up = _factors(lora.tensors)
        is_dense = config.use_dora or config.rewrites_base or "lora_embedding_A" in lora.tensors
        numbers += down.numel() + up.numel() + is_dense * len(up) * down.shape[1]
    for down, up in map(_factors, adapter.on_parameters.values()):
        numbers += max(1, len(down) // config.r) * len(up) * down.shape[1]
    return 2 * 4 * numbers


def _probe(model: Any) -> Tensor:
    vocabulary = len(model.get_input_embeddings().weight)
    return torch.randint(vocabulary, (2, 8), generator=torch.Generator().manual_seed(0))


def _give_bias(model: Any, name: str) -> None:
    """A bias of zero, to which a LoRA's own can be added."""
    module = model.get_submodule(name)
    weight = linear_weight(module)
    if weight is not None and module.bias is None:
        set_parameter(model, f"{name}.bias", torch.zeros(len(weight)))


def _run_peft(model: Any, adapter: Adapter, probe: Tensor, misfit: str) -> tuple[dict[str, Change], Tensor]:
    """Gives each LoRA as a change, worked out apart from PEFT, and PEFT's unmerged logits."""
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
        down, up = _factors(lora.tensors)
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
        fan_in_fan_out=any(is_transposed(model.get_submodule(name)) for name in loras),
        **config.model_dump(include={"use_rslora", "use_dora", "lora_bias"}),
    )
    with blamed_on("PEFT cannot apply this adapter"), quietly(), warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, plain).eval()
        initial = {name: _fill(model.get_submodule(name), lora, misfit) for name, lora in loras.items()}
        factors = {name: _on_parameter(model.get_submodule(own), lora, misfit) for name, (own, lora) in bare.items()}
        logits = wrapped(probe).logits
        wrapped.unload()
    for name, lora in loras.items():
        change = _as_change(model.get_submodule(name), lora, config)
        if config.rewrites_base:
            # The initial factors were taken out of the base, so the whole change is the trained ones less those.
            start = _as_change(model.get_submodule(name), initial[name], config)
            change = Change(torch.cat([change.up, -start.up], 1), torch.cat([change.down, start.down]))  # type: ignore[list-item]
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


def _factors(tensors: Tensors) -> tuple[Tensor, Tensor]:
    pair = (tensors.get(f"lora_{side}.weight", tensors.get(f"lora_embedding_{side}")) for side in "AB")
    down, up = (factor.float() for factor in pair if factor is not None)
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
    down, up = _factors(lora.tensors)
    up = up * _scaling(lora, config)
    return Change(down.T, up.T) if isinstance(module, nn.Embedding) else Change(up, down)


def _scaling(lora: Lora, config: Config) -> float:
    return float(lora.alpha / (lora.rank**0.5 if config.use_rslora else lora.rank))


def _merge_one(model: Any, name: str, lora: Lora, config: Config) -> None:
    module = model.get_submodule(name)
    weight = (module.weight.T if is_transposed(module) else module.weight) + _as_change(module, lora, config).dense()
    if config.use_dora:
        across = 0 if isinstance(module, nn.Embedding) else 1
        magnitude = lora.tensors["lora_magnitude_vector"].float().unsqueeze(across)
        weight = weight * magnitude / weight.norm(dim=across, keepdim=True)
    set_parameter(model, f"{name}.weight", weight.T if is_transposed(module) else weight)


def _take_changes(model: Any, before: dict[str, Tensor], factors: dict[str, Change]) -> dict[str, Change]:
    """By module, or by bare parameter: the factors, and whatever else differs from `before`, which is put back."""
    changes: dict[str, Change] = {}
    for parameter, after in parameters_of(model).items():
        old = before[parameter]
        owner, _, kind = parameter.rpartition(".")
        is_bare = parameter in factors or kind not in ("weight", "bias") or f"{owner}.weight" not in before
        name = parameter if is_bare else owner
        is_bias = not is_bare and kind == "bias"
        if name in factors and not is_bias:
            change = factors[name]
        elif after.data_ptr() == old.data_ptr():
            continue
        else:
            move = after.float() - old
            change = Change(move.T if is_transposed(model.get_submodule(owner)) and not is_bias else move)
        if not change.up.isfinite().all():
            raise TlcrackError(f"merging the adapter makes {parameter} overflow")
        # Each changed weight gets a parameter of its own, which unties it from any twin.
        setattr(model.get_submodule(owner), kind, nn.Parameter(old))
        if not change.up.any() or (change.down is not None and not change.down.any()):
            continue
        if is_bias:
            change = replace(changes.get(name) or _no_change(model.get_submodule(name)), bias=change.up)
        changes[name] = change
    if not changes:
        raise TlcrackError("the adapter changes nothing: the merged weights equal the base's. Was it saved untrained?")
    if any(name.removesuffix(".weight") in changes for name in embedding_names(model)):
        model.config.tie_word_embeddings = False
    return changes


def _no_change(module: Any) -> Change:
    weight = linear_weight(module)
    if weight is None:
        return Change(torch.zeros_like(module.weight))
    return Change(torch.zeros(len(weight), 1), torch.zeros(1, weight.shape[1]))
