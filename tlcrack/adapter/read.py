"""An adapter as a checked value: its config, and its tensors sorted by the module that they change."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tlcrack.adapter.config import Config, Selector, parse_config
from tlcrack.adapter.locate import CONFIG, AdapterFiles
from tlcrack.adapter.weights import read_weights, sha256
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import read_json

_PREFIX = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")
_LORA = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector)(\.default)?(?P<end>\.\w+)?"
)
_PAIRS = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))


@dataclass(frozen=True)
class Lora:
    """One module's update. `tensors` is keyed by PEFT's names, such as `lora_A.weight`."""

    tensors: dict[str, torch.Tensor]
    rank: int
    alpha: float


@dataclass(frozen=True)
class Adapter:
    config: Config
    loras: dict[str, Lora]
    whole: dict[str, torch.Tensor]
    """Tensors that replace a parameter of the base."""
    folder: Path | None = None
    sha256: str | None = None


def read_adapter(files: AdapterFiles) -> Adapter:
    config = parse_config(read_json(files.folder / CONFIG, limits.CONFIG_BYTES), files.folder / CONFIG)
    loras, whole = sort_tensors(config, read_weights(files.weights))
    return Adapter(config, loras, whole, files.folder, sha256([files.weights]))


def sort_tensors(config: Config, tensors: dict[str, Any]) -> tuple[dict[str, Lora], dict[str, torch.Tensor]]:
    parts: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    whole: dict[str, torch.Tensor] = {}
    for key, tensor in tensors.items():
        name = _PREFIX.sub("", key)
        if match := _LORA.fullmatch(name):
            ending = "" if "magnitude" in match["part"] else match["end"] or ""
            group, name = parts[match["module"]], match["part"] + ending
        else:
            group, name = whole, name.replace(".base_layer.", ".")
        if name in group:
            raise TlcrackError(f"the adapter holds two tensors for {key}, so one would go unused")
        group[name] = tensor
    selector = Selector(config)
    return {module: _lora(module, found, selector) for module, found in parts.items()}, whole


def _lora(module: str, tensors: dict[str, torch.Tensor], selector: Selector) -> Lora:
    config = selector.config
    if not selector.targets(module):
        raise TlcrackError(f"the tensors for {module} would go unused: the config's target_modules leave it out")
    down, up = _PAIRS[any("embedding" in name for name in tensors)]
    expected = {down, up}
    if config.use_dora:
        expected.add("lora_magnitude_vector")
    if config.lora_bias:
        expected.add("lora_B.bias")
    if set(tensors) != expected:
        raise TlcrackError(f"{module} has the tensors {sorted(tensors)}, but the config calls for {sorted(expected)}")
    rank = selector.rank(module)
    shapes = list(tensors[down].shape), list(tensors[up].shape)
    if shapes[0][:-1] != [rank] or shapes[1][1:] != [rank]:
        raise TlcrackError(f"{module} has factors of shape {shapes[0]} and {shapes[1]}, but the config says r={rank}")
    return Lora(tensors, rank, selector.alpha(module))
