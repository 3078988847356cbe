"""TransformerLens 3.9: build a HookedTransformer, and find each changed module in it."""

import re
from typing import Any

import torch
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.engine.layers.switches import Dial, Swap, Switch, Tap, swapped
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.changes import Change, layer_of
from tlcrack.weights.deltas.roles import Part, Role, parts_of

# The end of a transformers name; inside its block, what the layer reads and writes; its role; its parameters' names.
_LINEARS: dict[str, tuple[str, str, Role, str]] = {
    "q_proj": ("attn", "attn.hook_q", "query", "attn.[Wb]_Q"),
    "k_proj": ("attn", "attn.hook_k", "key", "attn._?[Wb]_K"),
    "v_proj": ("attn", "attn.hook_v", "value", "attn._?[Wb]_V"),
    r"o_proj|attn\.c_proj|attention\.dense": ("attn.hook_z", "attn", "attention_out", "attn.[Wb]_O"),
    "gate_proj": ("mlp", "mlp.hook_pre", "mlp_in", "mlp.W_gate"),
    "c_fc|dense_h_to_4h": ("mlp", "mlp.hook_pre", "mlp_in", "mlp.[Wb]_in"),
    "up_proj": ("mlp", "mlp.hook_pre_linear", "mlp_in", "mlp.[Wb]_in"),
    r"down_proj|mlp\.c_proj|dense_4h_to_h": ("mlp.hook_post", "mlp", "mlp_out", "mlp.[Wb]_out"),
    "lm_head|embed_out": ("unembed", "unembed", "unembed", "unembed.[Wb]_U"),
}
_WEIGHTS = {
    "embed_tokens|wte|embed_in": "embed.W_E",
    "wpe": "pos_embed.W_pos",
    "input_layernorm|ln_1": "ln1.[wb]",
    "post_attention_layernorm|ln_2": "ln2.[wb]",
    "norm|ln_f|final_layer_norm": "ln_final.[wb]",
}
_CONVERTERS = {
    "llama": "llama",
    "gpt2": "gpt2",
    "gpt_neox": "neox",
    "qwen2": "qwen2",
    "mistral": "mistral",
    "gemma": "gemma",
}


def hooked(hf: Any, name: str, changes: dict[str, Change]) -> tuple[Any, dict[str, list[Switch]]]:
    """Takes the base, and gives a HookedTransformer with the changes in it. Its weights are float32."""
    model = _hooked_transformer(hf.float(), name)
    own: dict[str, Any] = dict(hf.named_modules()) | dict(hf.named_parameters())
    for key, change in changes.items():
        swapped(own[key], change)
    trained = _converted(hf, model)
    base = Weights.of_model(name, hf)
    return model, {key: _switches(model, parts_of(base, key, change), trained) for key, change in changes.items()}


def _switches(model: Any, parts: list[Part], trained: dict[str, Tensor]) -> list[Switch]:
    name = parts[0].module
    change = parts[0].change
    layer = layer_of(name)
    owner = model if layer is None else model.blocks[layer]

    def dials(pattern: str) -> list[Dial]:
        weights = owner.named_parameters(prefix="" if layer is None else f"blocks.{layer}")
        own = [(key, weight) for key, weight in weights if re.fullmatch(rf"(blocks\.{layer}\.)?{pattern}", key)]
        return [Swap(weight, trained[key]) for key, weight in own if key in trained]

    def tap(ending: str, part: Change) -> Switch:
        reads, writes, role, pattern = _LINEARS[ending]
        return Tap(part, role, dials(pattern), owner.get_submodule(reads), owner.get_submodule(writes))

    if len(parts) > 1:
        return [tap(f"{part.role[0]}_proj", part.change) for part in parts]
    for ending in (*_LINEARS, *_WEIGHTS):
        if re.search(rf"(^|\.)({ending})$", name):
            if ending in _LINEARS:
                return [tap(ending, change)]
            return [Switch(change, "embed" if _WEIGHTS[ending] == "embed.W_E" else "other", dials(_WEIGHTS[ending]))]
    raise TlcrackError(f"TransformerLens 3.9 has no place for the change to {name}: use TransformerLens 4")


@torch.no_grad()
def _converted(hf: Any, model: Any) -> dict[str, Tensor]:
    from transformer_lens.pretrained import weight_conversions

    convert = getattr(weight_conversions, f"convert_{_CONVERTERS[hf.config.model_type]}_weights")
    return {key: weight.detach() for key, weight in convert(hf, model.cfg).items()}


def _hooked_transformer(hf: Any, name: str) -> Any:
    """TransformerLens's own config lookup goes by a model's name, and so fails on most. This reads the config."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    config, family = hf.config, hf.config.model_type
    if family not in _CONVERTERS:
        raise TlcrackError(f"on TransformerLens 3.9 tlcrack loads {', '.join(_CONVERTERS)}, not {family}: use 4.x")
    heads = config.num_attention_heads
    d_head = getattr(config, "head_dim", None) or config.hidden_size // heads
    options: dict[str, Any] = {"d_head": d_head, "normalization_type": "LN"}
    if family == "gpt2":
        options |= {
            "d_mlp": config.n_inner or 4 * config.hidden_size,
            "act_fn": config.activation_function,
            "eps": config.layer_norm_epsilon,
        }
    else:
        rope = config.rope_parameters
        options |= {
            "d_mlp": config.intermediate_size,
            "act_fn": config.hidden_act,
            "positional_embedding_type": "rotary",
            "rotary_base": rope["rope_theta"],
            "rotary_dim": int(d_head * rope.get("partial_rotary_factor", 1)),
        }
        if rope["rope_type"] == "llama3":
            options |= {
                "use_NTK_by_parts_rope": True,
                "NTK_by_parts_factor": rope["factor"],
                "NTK_by_parts_low_freq_factor": rope["low_freq_factor"],
                "NTK_by_parts_high_freq_factor": rope["high_freq_factor"],
                "NTK_original_ctx_len": rope["original_max_position_embeddings"],
            }
    if family == "gpt_neox":
        options |= {"eps": config.layer_norm_eps, "parallel_attn_mlp": config.use_parallel_residual}
    elif family != "gpt2":
        options |= {"eps": config.rms_norm_eps, "normalization_type": "RMS", "final_rms": True, "gated_mlp": True}
        if family != "llama" or config.num_key_value_heads != heads:
            options["n_key_value_heads"] = config.num_key_value_heads
    # A HookedTransformer allocates for its whole context, and here has no sliding window.
    context = min(filter(None, [config.max_position_embeddings, getattr(config, "sliding_window", None), 8192]))
    model = HookedTransformer(
        HookedTransformerConfig(
            n_layers=config.num_hidden_layers,
            d_model=config.hidden_size,
            n_heads=heads,
            n_ctx=config.max_position_embeddings if family == "gpt2" else context,
            d_vocab=config.vocab_size,
            model_name=name,
            original_architecture=type(hf).__name__,
            init_weights=False,
            device="cpu",
            **options,
        ),
        move_to_device=False,
    )
    weights = _converted(hf, model)
    for key, parameter in model.named_parameters():
        # Taking the tensor, not copying it, keeps one copy of the weights in memory.
        parameter.data = weights.get(key, parameter.data)
    return model.eval()
