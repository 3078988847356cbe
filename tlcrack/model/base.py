"""Load a whole transformers model, with no remote code and no adapter applied behind our back."""

import copy
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from tlcrack.adapter.config import Config
from tlcrack.adapter.hub import HubId
from tlcrack.adapter.locate import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES, fetch_generation_config
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import read_json
from tlcrack.core.tokens import Tokens
from tlcrack.model.memory import check_memory

_USE_BASE = "name the full-precision base with --base"


class _Generation(BaseModel):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Base:
    """A float32 model that is never changed, so that one copy serves many adapters."""

    name: str
    folder: Path | None
    model: Any
    tokenizer: Any

    def working_copy(self) -> Any:
        """A second model over the same memory. Replace a parameter of it; never write into one."""
        shared = {id(weight): torch.nn.Parameter(weight.data) for weight in self.model.parameters()}
        return copy.deepcopy(self.model, shared)


def named_base(config: Config) -> HubId:
    """The base that an adapter asks for. It may name a Hub id, and never a folder on this machine."""
    name = config.base_model_name_or_path
    if not name:
        raise TlcrackError(f"the adapter's config names no base model: {_USE_BASE}")
    hub_id = HubId.parse(name)
    if hub_id is None:
        raise TlcrackError(f"the adapter's base, {name}, is a path on its trainer's machine: {_USE_BASE}")
    if re.search(r"[-_.](\d-?bit|gptq|awq|gguf)\b", name, re.IGNORECASE):
        raise TlcrackError(f"the adapter's base, {name}, is a 4-bit or other quantised copy: {_USE_BASE}")
    return replace(hub_id, revision=config.revision or hub_id.revision)


def load_base(source: Path | HubId) -> Base:
    name = source.repo if isinstance(source, HubId) else str(source)
    folder = source.fetch(["config.json"], _USE_BASE) if isinstance(source, HubId) else source
    raw = read_json(folder / "config.json", limits.CONFIG_BYTES)
    if isinstance(raw, dict) and raw.get("quantization_config"):
        raise TlcrackError(f"{name} is a 4-bit or other quantised copy: {_USE_BASE}")

    from transformers import AutoConfig, AutoModelForCausalLM

    options = {"trust_remote_code": False, "attn_implementation": "eager", "dtype": torch.float32}
    with blamed_on(f"{name} is not a causal language model that transformers loads without remote code"), quietly():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        limits.check_count(f"the number of layers in {name}", config.get_text_config().num_hidden_layers, 1024)
        with torch.device("meta"):
            size = 4 * AutoModelForCausalLM.from_config(config, **options).num_parameters()
        check_memory(f"{name}, in float32,", size, torch.device("cpu"))
        if isinstance(source, HubId):
            source.fetch(["model*.safetensors*", *TOKENIZER_FILES], _USE_BASE)
            fetch_generation_config(source)
            if not any(folder.glob("model*.safetensors")):
                source.fetch(["pytorch_model*.bin*"], _USE_BASE)
        with _without_adapter(folder) as clean:
            model, report = AutoModelForCausalLM.from_pretrained(
                clean, config=config, output_loading_info=True, **options
            )
    if report["missing_keys"]:
        raise TlcrackError(f"{name} lacks weights that its config calls for, such as {min(report['missing_keys'])}")
    return Base(name, folder, model.eval(), read_tokenizer(folder, config))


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


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers applies an adapter that it finds in a model's folder."""
    if not (folder / CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as clean:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(clean, file.name).symlink_to(file.resolve())
        yield Path(clean)
