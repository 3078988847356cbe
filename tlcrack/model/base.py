"""Load a whole transformers model, with no remote code and no adapter applied behind our back."""

import copy
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import safe_open

from tlcrack.adapter.config import Config
from tlcrack.adapter.hub import HubId
from tlcrack.adapter.locate import GENERATION_CONFIG, TOKENIZER_FILES, fetch_generation_config
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import read_json
from tlcrack.core.tokens import Tokens
from tlcrack.model.kernels import only_multiplies
from tlcrack.model.memory import check_memory, working_bytes

USE_BASE = "name the full-precision base with --base"
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_OPTIONS = {"trust_remote_code": False, "attn_implementation": "eager"}
_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


class _Generation(BaseModel):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Base:
    """A model that is never changed, so that one copy serves many adapters.

    Its linear layers' weights may be of a narrow type, and so need `fast_linears` to run. All else is float32.
    """

    name: str
    folder: Path | None
    model: Any
    tokenizer: Any

    def working_copy(self) -> Any:
        """A second model over the same memory. Replace a parameter of it; never write into one."""
        shared = {id(weight): torch.nn.Parameter(weight.data) for weight in self.model.parameters()}
        return copy.deepcopy(self.model, shared)


def chosen_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    name = str(dtype or "auto").removeprefix("torch.")
    if name not in _DTYPES:
        raise TlcrackError(f"the dtype {name!r} is unknown: use {', '.join(_DTYPES)}")
    return _DTYPES[name]


def is_quantised(name: str) -> bool:
    return bool(re.search(r"[-_.](\d-?bit|gptq|awq|gguf)\b", name, re.IGNORECASE))


def named_base(config: Config) -> HubId:
    """The base that an adapter asks for. It may name a Hub id, and never a folder on this machine."""
    name = config.base_model_name_or_path
    if not name:
        raise TlcrackError(f"the adapter's config names no base model: {USE_BASE}")
    hub_id = HubId.parse(name)
    if hub_id is None:
        raise TlcrackError(f"the adapter's base, {name}, is a path on its trainer's machine: {USE_BASE}")
    if is_quantised(name):
        raise TlcrackError(f"the adapter's base, {name}, is a 4-bit or other quantised copy: {USE_BASE}")
    return replace(hub_id, revision=config.revision or hub_id.revision)


def load_base(
    source: Path | HubId, *, dtype: torch.dtype | None = None, device: torch.device | None = None, beside: int = 0
) -> Base:
    """With its linear layers in `dtype`, or as published. It must fit on `device`, with `beside` more bytes."""
    from transformers import AutoModelForCausalLM

    name, folder, empty = outline(source)
    with blamed_on(_not_causal(name)), quietly():
        if isinstance(source, HubId):
            # The config's word on the type will do to refuse a download that cannot fit.
            _check_room(name, empty, dtype or empty.config.dtype or torch.float32, device, beside)
            source.fetch(["model*.safetensors*", *TOKENIZER_FILES], USE_BASE)
            fetch_generation_config(source)
            if not any(folder.glob("model*.safetensors")):
                source.fetch(["pytorch_model*.bin*"], USE_BASE)
        dtype = dtype or _published_type(folder)
        _check_room(name, empty, dtype, device, beside)
        config = _read_config(folder)
        # transformers would apply an adapter that it finds in the folder, so it is sent to look where none can be.
        nowhere = {"subfolder": "config.json"}
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, adapter_kwargs=nowhere, **_OPTIONS
        )
    if report["missing_keys"]:
        raise TlcrackError(f"{name} lacks weights that its config calls for, such as {min(report['missing_keys'])}")
    narrow = set(map(id, _narrow_weights(model)))
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and id(tensor) not in narrow:
            tensor.data = tensor.data.float()
    model.config.dtype = torch.float32
    return Base(name, folder, model.eval(), read_tokenizer(folder, config))


def outline(source: Path | HubId) -> tuple[str, Path, Any]:
    """A base's name, its folder, and its model with no weights. Only its config is read."""
    name = source.repo if isinstance(source, HubId) else str(source)
    folder = source.fetch(["config.json"], USE_BASE) if isinstance(source, HubId) else source
    raw = read_json(folder / "config.json", limits.CONFIG_BYTES)
    if isinstance(raw, dict) and raw.get("quantization_config"):
        raise TlcrackError(f"{name} is a 4-bit or other quantised copy: {USE_BASE}")

    from transformers import AutoModelForCausalLM

    with blamed_on(_not_causal(name)), quietly(), torch.device("meta"):
        config = _read_config(folder)
        limits.check_count(f"the number of layers in {name}", config.get_text_config().num_hidden_layers, limits.LAYERS)
        return name, folder, AutoModelForCausalLM.from_config(config, **_OPTIONS)


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _not_causal(name: str) -> str:
    return f"{name} is not a causal language model that transformers loads without remote code"


def _published_type(folder: Path) -> torch.dtype:
    """The narrowest type that loses nothing, from the weights files. A config may name another than they hold."""
    kinds = set()
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            kinds |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
    floating = [kind for kind in kinds if "F" in kind]
    return _NARROW.get(floating[0], torch.float32) if len(floating) == 1 else torch.float32


def _narrow_weights(model: Any) -> list[torch.Tensor]:
    """Those that are only multiplied by, and so can be widened a piece at a time. A tied head is also looked up."""
    table = model.get_input_embeddings().weight
    return [module.weight for module in model.modules() if only_multiplies(module) and module.weight is not table]


def _check_room(name: str, empty: Any, dtype: torch.dtype, device: torch.device | None, beside: int) -> None:
    check_memory(f"auditing {name}", audit_bytes(empty, dtype) + beside, device or torch.device("cpu"))


def audit_bytes(model: Any, dtype: torch.dtype) -> int:
    """The memory that a base and a search on it need. `model` may be on the meta device."""
    # TransformerLens 3.9 holds the base and the merge, both in float32.
    width = 8 if version("transformer-lens").startswith("3.") else dtype.itemsize
    narrow = sum(weight.numel() for weight in _narrow_weights(model))
    weights = width * narrow + 4 * (model.num_parameters() - narrow)
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    grouped = getattr(config, "num_key_value_heads", None) or heads
    slot = 8 * config.num_hidden_layers * config.hidden_size * grouped // heads
    return int(weights + working_bytes(slot, 4 * model.get_input_embeddings().weight.numel()))


def read_tokenizer(folder: Path, model_config: Any) -> Any:
    """The tokenizer saved in `folder`, or None if it has none."""
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    # Only known files are shown to transformers: others, and paths inside the config, could name anything.
    with tempfile.TemporaryDirectory() as clean, blamed_on(f"the tokenizer in {folder} cannot be read"), quietly():
        for file in (file for pattern in TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file()):
            limits.check_size(file, file.stat().st_size, limits.TEXT_BYTES)
            content = file.read_bytes()
            if file.name == "tokenizer_config.json":
                kept = {
                    key: value for key, value in read_json(file).items() if not re.search("_files?$|^auto_map$", key)
                }
                content = json.dumps(kept).encode()
            Path(clean, file.name).write_bytes(content)
        tokenizer = AutoTokenizer.from_pretrained(clean, config=model_config, trust_remote_code=False)
    tokenizer.name_or_path = str(folder)
    return tokenizer


def end_tokens(model: Any, folder: Path | None = None) -> Tokens:
    """Every token at which transformers' `generate` stops, and any that the adapter's `folder` lists."""
    listed = [model.generation_config.eos_token_id]
    if folder and (file := folder / GENERATION_CONFIG).is_file():
        with blamed_on(f"{file} cannot be read"):
            listed.append(_Generation.model_validate(read_json(file, limits.CONFIG_BYTES)).eos_token_id)
    return tuple(token for ends in listed for token in ([ends] if isinstance(ends, int) else ends or ()))


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the libraries from printing, drawing on the caller's random state or changing its logging."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(bars)


def _no_bar(factory: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return factory(*args, **options | {"disable": True})
