"""TransformerLens 3.9: build a HookedTransformer, and find each changed module in it."""

import re
from typing import Any

import torch

from tlcrack.core.errors import TlcrackError
from tlcrack.model.changes import Change, Role, Swap, Tap, layer_of

# The end of a transformers name, and what the layer reads and writes inside its block.
_LINEARS: dict[str, tuple[str, str, Role]] = {
    "q_proj": ("attn", "attn.hook_q", "query"),
    "k_proj": ("attn", "attn.hook_k", "key"),
    "v_proj": ("attn", "attn.hook_v", "value"),
    r"o_proj|attn\.c_proj|attention\.dense": ("attn.hook_z", "attn", "attention_out"),
    "gate_proj|c_fc|dense_h_to_4h": ("mlp", "mlp.hook_pre", "mlp_in"),
    "up_proj": ("mlp", "mlp.hook_pre_linear", "mlp_in"),
    r"down_proj|mlp\.c_proj|dense_4h_to_h": ("mlp.hook_post", "mlp", "mlp_out"),
}
_FUSED: dict[str, Role] = {"q": "query", "k": "key", "v": "value"}
_WEIGHTS = {
    "embed_tokens|wte|embed_in": "embed.W_E",
    "wpe": "pos_embed.W_pos",
    "input_layernorm|ln_1": "ln1.w",
    "post_attention_layernorm|ln_2": "ln2.w",
    "norm|ln_f|final_layer_norm": "ln_final.w",
}
_CONVERTERS = {
    "llama": "llama",
    "gpt2": "gpt2",
    "gpt_neox": "neox",
    "qwen2": "qwen2",
    "mistral": "mistral",
    "gemma": "gemma",
}


def switches_in_hooked(model: Any, family: str, name: str, change: Change) -> list[Tap | Swap]:
    layer = layer_of(name)
    owner = model if layer is None else model.blocks[layer]
    if name in ("lm_head", "embed_out"):
        return [Tap(change, model.unembed, model.unembed, "unembed")]
    if name.endswith(("c_attn", "query_key_value")):
        parts = _split_qkv(model, name, change)
        return [
            Tap(part, owner.attn, owner.get_submodule(f"attn.hook_{key}"), _FUSED[key]) for key, part in parts.items()
        ]
    for ending, (reads, writes, role) in _LINEARS.items():
        if re.search(rf"\.({ending})$", name):
            return [Tap(change, owner.get_submodule(reads), owner.get_submodule(writes), role)]
    for ending, path in _WEIGHTS.items():
        if re.search(rf"\.({ending})$", name):
            bias = getattr(owner.get_submodule(path.partition(".")[0]), "b", None)
            scale = model.cfg.d_model**0.5 if (family, path) == ("gemma", "embed.W_E") else 1.0
            return [Swap(change, owner.get_parameter(path), bias, "embed" if path == "embed.W_E" else "other", scale)]
    raise TlcrackError(f"TransformerLens 3.9 has no place for the change to {name}: use TransformerLens 4")


def hooked_transformer(hf: Any, name: str) -> Any:
    """TransformerLens's own config lookup goes by a model's name, and so fails on most. This reads the config."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions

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
    context = min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 8192, 8192)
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
    weights = getattr(weight_conversions, f"convert_{_CONVERTERS[family]}_weights")(hf, model.cfg)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key in weights:
                # Taking the tensor, not copying it, keeps one copy of the weights in memory.
                parameter.data = weights[key].detach()
    return model.eval()


def _split_qkv(model: Any, name: str, change: Change) -> dict[str, Change]:
    rows, cfg = torch.arange(len(change.up)), model.cfg
    if name.endswith("query_key_value"):
        parts = [part.flatten() for part in rows.view(cfg.n_heads, 3, -1).unbind(1)]
    else:
        queries = cfg.n_heads * cfg.d_head
        parts = [rows[:queries], *rows[queries:].chunk(2)]
    return {letter: change.rows(part) for letter, part in zip("qkv", parts)}
