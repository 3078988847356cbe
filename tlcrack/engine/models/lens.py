"""Turn a transformers model into TransformerLens's own, on either line."""

import copy
from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.engine.layers.switches import Switch
from tlcrack.engine.models.bridge import bridged, plain_bridge
from tlcrack.engine.models.hooked import hooked
from tlcrack.weights.deltas.changes import Change
from tlcrack.weights.files.quiet import quietly

Model = Any
"""A `TransformerBridge` or a `HookedTransformer`. No TransformerLens release has one type for both."""
Switches = dict[str, list[Switch]]


def to_lens(hf: Any, tokenizer: Any, name: str, changes: dict[str, Change] | None) -> tuple[Model, Switches]:
    """Uses up the base `hf`. No weights are processed: folding and centring would change the activations.

    With `changes` None, the layers stay torch's own, in float32.
    """
    family = hf.config.model_type
    with blamed_on(f"TransformerLens cannot load this {family} model"), quietly():
        if not builds_bridges():
            model, switches = hooked(hf, name, changes or {})
        elif changes is None:
            model, switches = plain_bridge(hf.float(), name), {}
        else:
            model, switches = bridged(hf, name, changes)
        # TransformerLens changes the tokenizer that it is given, or loads another by its name.
        _attach(model, copy.deepcopy(tokenizer))
    return model, switches


def builds_bridges() -> bool:
    return not version("transformer-lens").startswith("3.")


def is_bridge(model: Model) -> bool:
    return type(model).__name__ != "HookedTransformer" and hasattr(model, "original_model")


def add_hook_points(model: Model, points: Iterable[Any]) -> None:
    """They are no submodules, so the model's state and its twin stay as they are."""
    for table in [model._hook_registry] if is_bridge(model) else [model.hook_dict, model.mod_dict]:
        table.update({point.name: point for point in points})


def refuse_processing(model: Model, points: Iterable[Any]) -> None:
    """Folding norms into the weights would merge the adapter for good, and leave no base to compare with."""
    if is_bridge(model):
        model.enable_compatibility_mode = partial(_compatible, model, tuple(points))
    setattr(model, "process_weights" if is_bridge(model) else "process_weights_", _refuse)


def _compatible(model: Model, points: Iterable[Any], *args: Any, no_processing: bool = False, **options: Any) -> None:
    if not no_processing:
        _refuse()
    type(model).enable_compatibility_mode(model, *args, no_processing=True, **options)
    add_hook_points(model, points)


def _refuse(*args: Any, **options: Any) -> NoReturn:
    raise TlcrackError(
        "processed weights cannot be compared with the base's: load with merged=True, or pass no_processing=True"
    )


def _attach(model: Model, tokenizer: Any) -> None:
    if tokenizer is not None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        model.tokenizer = tokenizer
        # A string is read as transformers reads it. An added BOS would double a chat model's first token.
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos = adds_bos
