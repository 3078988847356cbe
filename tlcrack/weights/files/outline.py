"""A whole model's structure, from its config alone and with no remote code."""

from pathlib import Path
from typing import Any

import torch

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.origin import USE_BASE, check_not_gguf, config_folder, is_quantised
from tlcrack.weights.files.quiet import quietly

OPTIONS = {"trust_remote_code": False, "attn_implementation": "eager"}


def outline(source: Source) -> tuple[str, Path, Any]:
    """A model's name, its folder, and its modules with no weights."""
    name = source.repo if isinstance(source, HubId) else str(source)
    check_not_gguf(source)
    folder = config_folder(source)
    if is_quantised(folder):
        raise TlcrackError(f"{name} is a 4-bit or other quantised copy: {USE_BASE}")

    from transformers import AutoModelForCausalLM

    with blamed_on(not_causal(name)), quietly(), torch.device("meta"):
        config = read_config(folder)
        limits.check_count(f"the number of layers in {name}", config.get_text_config().num_hidden_layers, limits.LAYERS)
        return name, folder, AutoModelForCausalLM.from_config(config, **OPTIONS)


def read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def not_causal(name: str) -> str:
    return f"{name} is not a causal language model that transformers loads without remote code"
