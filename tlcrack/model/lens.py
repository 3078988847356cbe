"""Turn a transformers model into TransformerLens's own, and find each changed module in it."""

import copy
import re
from contextlib import suppress
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import torch

from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.model.base import quietly
from tlcrack.model.changes import Change, Role, Swap, Tap
from tlcrack.model.kernels import linear_weight

Model = Any
"""A `TransformerBridge` or a `HookedTransformer`. No TransformerLens release has one type for both."""
Switches = dict[str, list[Tap | Swap]]

# For a HookedTransformer: the end of a transformers name, and what the layer reads and writes inside its block.
_LINEARS: dict[str, tuple[str, str, Role]] = {
    "q_proj": ("attn", "attn.hook_q", "query"),
    "k_proj": ("attn", "attn.hook_k", "key"),
    "v_proj": ("attn", "attn.hook_v", "value"),
    r"o_proj|attn\.c_proj|attention\.dense": ("attn.hook_z", "attn", "attention_out"),
    "gate_proj|c_fc|dense_h_to_4h": ("mlp", "mlp.hook_pre", "mlp_in"),
    "up_proj": ("mlp", "mlp.hook_pre_linear", "mlp_in"),
    r"down_proj|mlp\.c_proj|dense_4h_to_h": ("mlp.hook_post", "mlp", "mlp_out"),
}
# For a bridge: its own name for each kind of layer, which is the same in every family.
_BRIDGE_ROLES: dict[str, Role] = {
    "attn.q": "query",
    "attn.k": "key",
    "attn.v": "value",
    "attn.o": "attention_out",
    "mlp.in": "mlp_in",
    "mlp.gate": "mlp_in",
    "mlp.out": "mlp_out",
    "unembed": "unembed",
    "embed": "embed",
}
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


def to_lens(hf: Any, tokenizer: Any, name: str, changes: dict[str, Change]) -> tuple[Model, Switches]:
    """Uses up `hf`. No weights are processed: folding and centring would change the activations."""
    modules, family = dict(hf.named_modules()), hf.config.model_type
    with blamed_on(f"TransformerLens cannot load this {family} model"), quietly():
        # TransformerLens changes the tokenizer that it is given, or loads another by its name.
        tokenizer = copy.deepcopy(tokenizer)
        if version("transformer-lens").startswith("3."):
            model = _hooked_transformer(hf, name)
            _attach(model, tokenizer)
            return model, {key: _in_hooked(model, family, key, change) for key, change in changes.items()}

        from transformer_lens.model_bridge.sources import build_bridge_from_module

        model = build_bridge_from_module(hf, type(hf).__name__, hf_config=hf.config, model_name=name).eval()
        _attach(model, tokenizer)
        roles = _bridge_roles(model)
        return model, {key: _in_bridge(model, modules[key], key, change, roles) for key, change in changes.items()}


def is_bridge(model: Model) -> bool:
    return type(model).__name__ != "HookedTransformer" and hasattr(model, "original_model")


def layer_of(name: str) -> int | None:
    match = re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else None


def _attach(model: Model, tokenizer: Any) -> None:
    if tokenizer is not None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        model.tokenizer = tokenizer
        # A string is read as transformers reads it. An added BOS would double a chat model's first token.
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos = adds_bos


def _split_qkv(model: Model, name: str, change: Change) -> dict[str, Change]:
    rows, cfg = torch.arange(len(change.up)), model.cfg
    if name.endswith("query_key_value"):
        parts = [part.flatten() for part in rows.view(cfg.n_heads, 3, -1).unbind(1)]
    else:
        queries = cfg.n_heads * cfg.d_head
        parts = [rows[:queries], *rows[queries:].chunk(2)]
    return {letter: change.rows(part) for letter, part in zip("qkv", parts)}


def _is_fused(name: str) -> bool:
    return name.endswith(("c_attn", "query_key_value", "qkv_proj"))


def _bridge_roles(model: Model) -> dict[Any, Role]:
    """The role of each transformers module that the bridge wraps."""
    roles = {}
    for owner in (model, *model.blocks):
        for path, role in _BRIDGE_ROLES.items():
            with suppress(AttributeError):
                roles[attrgetter(path)(owner).original_component] = role
    return roles


def _in_bridge(model: Model, module: Any, name: str, change: Change, roles: dict[Any, Role]) -> list[Tap | Swap]:
    role = roles.get(module, "other")
    if linear_weight(module) is None:
        return [Swap(change, module.weight, getattr(module, "bias", None), role)]
    if not _is_fused(name):
        return [Tap(change, module, module, role)]
    attention = model.blocks[layer_of(name)].attn
    parts = [
        (getattr(attention, key).original_component, part) for key, part in _split_qkv(model, name, change).items()
    ]
    return [Tap(part, linear, linear, roles[linear]) for linear, part in parts]


def _in_hooked(model: Model, family: str, name: str, change: Change) -> list[Tap | Swap]:
    layer = layer_of(name)
    owner = model if layer is None else model.blocks[layer]
    if name in ("lm_head", "embed_out"):
        return [Tap(change, model.unembed, model.unembed, "unembed")]
    if _is_fused(name):
        parts = _split_qkv(model, name, change)
        return [
            Tap(part, owner.attn, owner.get_submodule(f"attn.hook_{key}"), _BRIDGE_ROLES[f"attn.{key}"])
            for key, part in parts.items()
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


def _hooked_transformer(hf: Any, name: str) -> Model:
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
