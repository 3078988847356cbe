"""What PEFT or transformers computes for a fine-tune, which a loaded model is checked against."""

import warnings
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tlcrack.core.errors import blamed_on
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.base import Base, set_parameter
from tlcrack.weights.deltas.fitting import parameter_loras
from tlcrack.weights.deltas.modules import is_transposed
from tlcrack.weights.deltas.tune import Tune
from tlcrack.weights.files.adapter import Adapter, Lora
from tlcrack.weights.files.quiet import quietly

Logits = Float[Tensor, "batch pos vocab"]


def probe(size: int) -> Int[Tensor, "batch pos"]:
    """Random tokens of a vocabulary of this size."""
    return torch.randint(size, (2, 8), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def own_logits(model: Any) -> Logits:
    with fast_linears(model, copies=False):
        logits: Tensor = model(probe(len(model.get_input_embeddings().weight))).logits
    return logits


@torch.no_grad()
def peft_logits(base: Base, tune: Tune) -> Logits:
    """With the adapter's LoRAs unmerged."""
    assert tune.adapter
    adapter = tune.adapter
    model = base.working_copy(tune.base)
    for name, tensor in adapter.whole.items():
        set_parameter(model, name, tensor.float())
    for name in adapter.loras if adapter.config.rewrites_base else ():
        set_parameter(model, f"{name}.weight", model.get_submodule(name).weight.to(torch.float32, copy=True))
    if not (adapter.loras or adapter.on_parameters):
        return own_logits(model)
    with blamed_on("PEFT cannot apply this adapter"), quietly(), warnings.catch_warnings(action="ignore"):
        with fast_linears(model, copies=False):
            logits: Tensor = _wrapped(model, adapter)(probe(tune.base.size)).logits
        return logits


def _wrapped(model: Any, adapter: Adapter) -> Any:
    """PEFT gets a config that is built from checked values, and never the adapter's own."""
    from peft import LoraConfig, get_peft_model

    loras = adapter.loras
    config = adapter.config
    bare = parameter_loras(adapter, model, "the adapter does not fit its base")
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
    wrapped = get_peft_model(model, plain).eval()
    for name, lora in (*loras.items(), *bare.values()):
        _fill(model.get_submodule(name), lora)
    return wrapped


def _fill(layer: nn.Module, lora: Lora) -> None:
    for part, tensor in lora.tensors.items():
        kind, _, ending = part.partition(".")
        slot = layer.get_parameter(f"{kind}.default" + ("" if "embedding" in kind else f".{ending or 'weight'}"))
        slot.data = tensor.float().view_as(slot)
