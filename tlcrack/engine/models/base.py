"""Load a whole transformers model, with no remote code and no adapter applied behind our back."""

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.memory import CPU, FLOAT_BYTES, check_memory, page_out
from tlcrack.engine.models.lens import builds_bridges
from tlcrack.engine.models.sizes import working_bytes
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.changes import Change
from tlcrack.weights.deltas.modules import only_multiplies
from tlcrack.weights.deltas.tune import Tune
from tlcrack.weights.deltas.versions import tuned_parameters
from tlcrack.weights.deltas.wholes import are_equal
from tlcrack.weights.files.checkpoint import stored_types, weights_files
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.locate import TOKENIZER_FILES, fetch_generation_config
from tlcrack.weights.files.origin import USE_BASE
from tlcrack.weights.files.outline import OPTIONS, not_causal, outline, read_config
from tlcrack.weights.files.quiet import quietly
from tlcrack.weights.files.tokenizer import read_tokenizer


@dataclass(frozen=True)
class Base:
    """A model that is never changed, so that one copy serves many adapters.

    Its linear layers' weights may be of a narrow type, and so need `fast_linears` to run. All else is float32.
    """

    name: str
    folder: Path | None
    model: Any
    tokenizer: Any

    @cached_property
    def weights(self) -> Weights:
        return Weights.of_model(self.name, self.model)

    def working_copy(self, weights: Weights, changes: dict[str, Change] | None = None) -> Any:
        """A second model over the same memory. Replace a parameter of it; never write into one.

        It has the vocabulary of `weights`, and their values in each module that is about to get one of `changes`.
        """
        shared = {id(weight): nn.Parameter(weight.data) for weight in self.model.parameters()}
        model = copy.deepcopy(self.model, shared)
        if weights.size != self.weights.size:
            _resize(model, weights)
        for name, change in (changes or {}).items():
            # Each changed weight gets a parameter of its own, which unties it from any twin.
            own = name if name in weights.shapes else f"{name}.weight"
            set_parameter(model, own, weights.tensor(own))
            if change.bias is not None:
                has_bias = f"{name}.bias" in weights.shapes
                set_parameter(model, f"{name}.bias", weights.tensor(f"{name}.bias") if has_bias else 0 * change.bias)
            if own in weights.tables:
                model.config.tie_word_embeddings = False
        return model

    def merged(self, name: str, tune: Tune) -> Base:
        """With a fine-tune in its weights, as the base for a later version. What that changes is copied."""
        own = [weight if weight in tune.base.shapes else f"{weight}.weight" for weight in tune.changes]
        check_memory(f"merging {name}", FLOAT_BYTES * sum(tune.base.shapes[weight].numel() for weight in own), CPU)
        model = self.working_copy(tune.base, tune.changes)
        for parameter, value in tuned_parameters(tune).items():
            set_parameter(model, parameter, value)
        return Base(name, None, model, self.tokenizer)


def set_parameter(model: Any, name: str, value: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, nn.Parameter(value))


def load_base(source: Source, *, dtype: torch.dtype | None = None, device: torch.device = CPU, beside: int = 0) -> Base:
    """With its linear layers in `dtype`, or in the narrowest type that rounds none of them.

    It must fit on `device`, with `beside` more bytes.
    """
    from transformers import AutoModelForCausalLM

    is_free = dtype is None
    name, folder, empty = outline(source)
    with blamed_on(not_causal(name)), quietly():
        if isinstance(source, HubId):
            # The config's word on the type will do to refuse a download that cannot fit.
            needed = audit_bytes(empty, dtype or empty.config.dtype or torch.float32) + beside
            check_memory(f"auditing {name}", needed, device)
            source.fetch(["model*.safetensors*", *TOKENIZER_FILES], USE_BASE)
            fetch_generation_config(source)
            if not any(folder.glob("model*.safetensors")):
                source.fetch(["pytorch_model*.bin*"], USE_BASE)
        published = _published_type(folder, empty)
        dtype = dtype or published
        check_memory(f"auditing {name}", audit_bytes(empty, dtype) + beside, device)
        # The model is built on the host, where weights that keep their type are only mapped from their files.
        check_memory(f"loading {name}", _weights_bytes(empty, dtype.itemsize * (dtype != published)) + beside, CPU)
        config = read_config(folder)
        # transformers would apply an adapter that it finds in the folder, so it is sent to look where none can be.
        nowhere = {"subfolder": "config.json"}
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, adapter_kwargs=nowhere, **OPTIONS
        )
    if report["missing_keys"]:
        raise TlcrackError(f"{name} lacks weights that its config calls for, such as {min(report['missing_keys'])}")
    narrow = _narrow_weights(model)
    # Many a model is trained in bfloat16 and published in float32.
    is_widened = is_free and dtype == torch.float32 and all(are_equal(one, one.bfloat16()) for one in narrow)
    types = dict.fromkeys(map(id, narrow), torch.bfloat16 if is_widened else dtype)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.dtype != (own := types.get(id(tensor), torch.float32)):
            mapped = tensor.data
            tensor.data = mapped.to(own)
            page_out(mapped)
    model.config.dtype = torch.float32
    return Base(name, folder, model.eval(), read_tokenizer(folder, config))


def audit_bytes(model: Any, dtype: torch.dtype) -> int:
    """The memory that a base and a search on it need. `model` may be on the meta device."""
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    grouped = getattr(config, "num_key_value_heads", None) or heads
    slot = 2 * FLOAT_BYTES * config.num_hidden_layers * config.hidden_size * grouped // heads
    table = model.get_input_embeddings().weight.numel()
    return int(_weights_bytes(model, dtype.itemsize) + working_bytes(model.num_parameters(), slot, table))


def _weights_bytes(model: Any, width: int) -> int:
    """With `width` bytes for each number that can stay narrow."""
    # TransformerLens 3.9 holds the base and the merge, both in float32.
    width = width if builds_bridges() else 2 * FLOAT_BYTES
    narrow = sum(weight.numel() for weight in _narrow_weights(model))
    return int(width * narrow + FLOAT_BYTES * (model.num_parameters() - narrow))


def _resize(model: Any, weights: Weights) -> None:
    for name in weights.by_token:
        if name in weights.shapes:
            set_parameter(model, name, weights.tensor(name))
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if weights.is_tied:
        head.weight = embedding.weight
    model.config.get_text_config().vocab_size = embedding.num_embeddings = head.out_features = weights.size


def _published_type(folder: Path, empty: Any) -> torch.dtype:
    """The narrowest type that rounds no weight, from the files. A config may name another than they hold.

    Older checkpoints keep float32 tables beside their weights, which are not loaded and so do not count.
    """
    parameters = {tuple(name.split(".")[-2:]) for name, _ in empty.named_parameters(remove_duplicate=False)}
    types = {
        dtype
        for file in weights_files(folder)
        for key, dtype in stored_types(file).items()
        if key.endswith(".weight") or tuple(key.split(".")[-2:]) in parameters
    }
    return types.pop() if types in ({torch.bfloat16}, {torch.float16}) else torch.float32


def _narrow_weights(model: Any) -> list[Tensor]:
    """Those that are only multiplied by, and so can be widened a piece at a time. A tied head is also looked up."""
    table = model.get_input_embeddings().weight
    return [module.weight for module in model.modules() if only_multiplies(module) and module.weight is not table]
