"""Place a GGUF or an MLX adapter in its base, as the PEFT adapter that makes the same change."""

from dataclasses import replace

import einops
from torch import Tensor, nn

from tlcrack.core.errors import TlcrackError
from tlcrack.weights.deltas.base import Weights, bare_name
from tlcrack.weights.deltas.changes import layer_of
from tlcrack.weights.deltas.roles import head_width
from tlcrack.weights.files.adapter import PEFT_PREFIX, Adapter, Lora

_INTERLEAVED = ("llama", "granite", "smollm3", "olmo")
"""llama.cpp rotates neighbouring channels of their queries and keys, where transformers rotates a head's halves."""
_AS_STORED = ("qwen2", "qwen3", "gemma", "gemma2", "gemma3", "phi3", "olmo2")
_SAME_ARCHITECTURE = {"mistral": "llama", "gemma3_text": "gemma3"}


def as_peft(adapter: Adapter, base: Weights, misfit: str) -> Adapter:
    """A PEFT adapter is returned as it is."""
    if adapter.kind == "peft":
        return adapter
    loras = _from_gguf(adapter, base, misfit) if adapter.kind == "gguf" else _from_mlx(adapter, base, misfit)
    own = {
        "target_modules": list(loras),
        "rank_pattern": {name: lora.rank for name, lora in loras.items() if lora.rank != adapter.config.r},
        "alpha_pattern": {name: lora.alpha for name, lora in loras.items() if lora.alpha != adapter.config.lora_alpha},
    }
    keyed = {
        name: replace(lora, down_key=f"{PEFT_PREFIX}{name}.{lora.factor_names[0]}") for name, lora in loras.items()
    }
    return replace(adapter, config=adapter.config.model_copy(update=own), loras=keyed)


def peft_tensors(adapter: Adapter) -> dict[str, Tensor]:
    """Its LoRAs, under the keys of PEFT's file."""
    loras = adapter.loras.items()
    return {f"{PEFT_PREFIX}{name}.{part}": tensor for name, lora in loras for part, tensor in lora.tensors.items()}


def _from_gguf(adapter: Adapter, base: Weights, misfit: str) -> dict[str, Lora]:
    from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

    architecture = adapter.architecture
    if architecture not in (*_INTERLEAVED, *_AS_STORED):
        known = ", ".join((*_INTERLEAVED, *_AS_STORED))
        raise TlcrackError(f"the GGUF adapter is for {architecture}, and only these load: {known}. Give PEFT's files")
    family = base.config.model_type
    if _SAME_ARCHITECTURE.get(family, family) != architecture:
        raise TlcrackError(f"{misfit}: it is for {architecture}, and not {family}. Check --base")
    code = next(code for code, name in MODEL_ARCH_NAMES.items() if name == architecture)
    table = get_tensor_name_map(code, base.config.num_hidden_layers)
    places = {table.get_name(name.replace("language_model.", "")): name for name in base.text_modules}
    if base.is_tied:
        # llama.cpp has no head of its own there.
        places.pop("output", None)
    loras = {}
    for name, lora in adapter.loras.items():
        if name not in places:
            raise TlcrackError(f"{misfit}: it has no place for {name}, which would go unused. Check --base")
        if architecture in _INTERLEAVED and name.endswith((".attn_q", ".attn_k")):
            up = _in_halves(lora.factors[1], head_width(base), misfit)
            lora = replace(lora, tensors=lora.tensors | {"lora_B.weight": up})
        loras[places[name]] = lora
    return loras


def _in_halves(up: Tensor, width: int, misfit: str) -> Tensor:
    if len(up) % width:
        raise TlcrackError(f"{misfit}: its queries or keys have the wrong shape. Check --base")
    return einops.rearrange(up, "(head pair half) rank -> (head half pair) rank", half=2, pair=width // 2)


def _from_mlx(adapter: Adapter, base: Weights, misfit: str) -> dict[str, Lora]:
    """MLX wraps the layers in its own way, and names what is inside one as transformers does."""
    places = {bare_name(name, base.outline): name for name in base.text_modules}
    first = base.config.num_hidden_layers - adapter.last_layers if adapter.last_layers else 0
    loras = {}
    wrappers = set()
    for name, lora in adapter.loras.items():
        own = places.get(bare_name(name, base.outline), "")
        is_placed = bool(own) and own not in loras and not isinstance(base.modules[own], nn.Embedding)
        if (layer := layer_of(name)) is not None:
            wrapper, _, inner = name.partition(f".{layer}.")
            wrappers.add(wrapper)
            is_placed &= layer >= first and own.endswith(f".{layer}.{inner}") and len(wrappers) == 1
        if not is_placed:
            raise TlcrackError(f"{misfit}: {name} is no linear layer that MLX would adapt there. Check --base")
        loras[own] = lora
    return loras
