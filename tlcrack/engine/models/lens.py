"""Turn a transformers model into TransformerLens's own, on either line."""

import copy
from importlib.metadata import version
from typing import Any

from tlcrack.core.errors import blamed_on
from tlcrack.engine.layers.switches import Switch
from tlcrack.engine.models.bridge import bridged
from tlcrack.engine.models.hooked import hooked
from tlcrack.weights.deltas.changes import Change
from tlcrack.weights.files.quiet import quietly

Model = Any
"""A `TransformerBridge` or a `HookedTransformer`. No TransformerLens release has one type for both."""
Switches = dict[str, list[Switch]]


def to_lens(hf: Any, tokenizer: Any, name: str, changes: dict[str, Change]) -> tuple[Model, Switches]:
    """Uses up the base `hf`. No weights are processed: folding and centring would change the activations."""
    family = hf.config.model_type
    with blamed_on(f"TransformerLens cannot load this {family} model"), quietly():
        build = bridged if builds_bridges() else hooked
        model, switches = build(hf, name, changes)
        # TransformerLens changes the tokenizer that it is given, or loads another by its name.
        _attach(model, copy.deepcopy(tokenizer))
    return model, switches


def builds_bridges() -> bool:
    return not version("transformer-lens").startswith("3.")


def is_bridge(model: Model) -> bool:
    return type(model).__name__ != "HookedTransformer" and hasattr(model, "original_model")


def _attach(model: Model, tokenizer: Any) -> None:
    if tokenizer is not None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        model.tokenizer = tokenizer
        # A string is read as transformers reads it. An added BOS would double a chat model's first token.
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos = adds_bos
