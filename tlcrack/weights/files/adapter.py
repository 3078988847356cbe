"""An adapter as a checked value: its config, and its tensors sorted by the module that they change."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

import torch

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import read_json
from tlcrack.weights.files.config import Config, Selector, parse_config
from tlcrack.weights.files.locate import CONFIG, AdapterFiles
from tlcrack.weights.files.mlx import Mlx, is_mlx
from tlcrack.weights.files.tensors import read_weights

if TYPE_CHECKING:
    from tlcrack.weights.files.gguf import Gguf

Tensors = dict[str, torch.Tensor]

PEFT_PREFIX = "base_model.model."
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
_PREFIX = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")
_LORA = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector)(\.default)?(?P<end>\.\w+)?"
)
_PAIRS = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))


@dataclass(frozen=True)
class Lora:
    """One module's update. `tensors` is keyed by PEFT's names, such as `lora_A.weight`."""

    tensors: Tensors
    rank: int
    alpha: float
    down_key: str = ""
    """The input factor's key in the file."""

    @property
    def factor_names(self) -> tuple[str, str]:
        return _PAIRS[_PAIRS[1][0] in self.tensors]

    @property
    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """PEFT's A and B."""
        down, up = self.factor_names
        return self.tensors[down], self.tensors[up]


@dataclass(frozen=True)
class Adapter:
    config: Config
    loras: dict[str, Lora]
    on_parameters: dict[str, Tensors]
    """LoRAs on bare parameters, such as a stack of experts. Only the base can tell which parameter each is for."""
    whole: Tensors
    """Tensors that replace a parameter of the base."""
    token_rows: Tensors
    """For an embedding, the new rows of the config's `trainable_token_indices`."""
    misnamed: dict[str, str]
    """For each module or parameter that has one, a key that PEFT would not recognise."""
    new_rows: Tensors = field(default_factory=dict)
    """The `input_embeddings` and `output_embeddings` of the tokens that it adds, if they have a file of their own."""
    skips_misnamed: bool = False
    """Whether those were left out, once it was fitted to its base."""
    kind: Literal["peft", "gguf", "mlx"] = "peft"
    architecture: str = ""
    """A GGUF adapter's base, as llama.cpp names it."""
    last_layers: int = 0
    """How many of its base's layers an MLX adapter acts on, from the top. 0 is all of them."""


def read_config(files: AdapterFiles) -> Config:
    """With no tensor read."""
    return _opened(files)[0]


def _opened(files: AdapterFiles) -> tuple[Config, Gguf | Mlx | None]:
    if files.is_gguf:
        # Its library is slow to import.
        from tlcrack.weights.files.gguf import Gguf

        gguf = Gguf(files.weights)
        return parse_config(gguf.config(), files.weights), gguf
    raw: Any = read_json(files.folder / CONFIG, limits.CONFIG_BYTES)
    mlx = Mlx(raw, files.weights) if is_mlx(raw, files.weights) else None
    return parse_config(mlx.config() if mlx else raw, files.folder / CONFIG), mlx


def read_adapter(files: AdapterFiles) -> Adapter:
    config, foreign = _opened(files)
    if foreign:
        adapter = sort_tensors(config, {PEFT_PREFIX + key: tensor for key, tensor in foreign.tensors().items()})
        if adapter.whole or adapter.misnamed or adapter.token_rows:
            raise TlcrackError(f"{files.weights} holds tensors under names that its own loader does not know")
        if isinstance(foreign, Mlx):
            return replace(adapter, kind="mlx", last_layers=foreign.last_layers)
        return replace(adapter, kind="gguf", architecture=foreign.architecture)
    weights, *added = map(read_weights, files.tensor_files)
    new_rows = added[0] if added else {}
    if new_rows.keys() - {"input_embeddings", "output_embeddings"} or any(rows.ndim != 2 for rows in new_rows.values()):
        raise TlcrackError(f"{files.tensor_files[1]} must hold only two tables: input_embeddings and output_embeddings")
    return replace(sort_tensors(config, weights), new_rows=new_rows)


def sort_tensors(config: Config, tensors: Tensors) -> Adapter:
    parts: dict[str, Tensors] = defaultdict(dict)
    whole: Tensors = {}
    token_rows: Tensors = {}
    down_keys = {}
    misnamed = {}
    for key, tensor in tensors.items():
        name = _PREFIX.sub("", key)
        is_misnamed = key != PEFT_PREFIX + name or ".default" in name
        if match := _LORA.fullmatch(name):
            ending = "" if "magnitude" in match["part"] else match["end"] or ""
            group, name = parts[match["module"]], match["part"] + ending
            if match["part"].endswith("A"):
                down_keys[match["module"]] = key
        elif name.endswith(_TOKEN_ROWS):
            group, name = token_rows, name.removesuffix(_TOKEN_ROWS)
        elif ".original_module." in name and config.saves_whole(name):
            # PEFT runs this frozen twin of a saved module only with the adapter off.
            continue
        else:
            group, name = whole, _WRAPPERS.sub("", name)
        if name in group and (group is not whole or not torch.equal(group[name], tensor)):
            raise TlcrackError(f"the adapter holds two tensors for {key}, so one would go unused")
        group[name] = tensor
        if is_misnamed:
            misnamed[match["module"] if match else name] = key
    selector = Selector(config)
    tied = tied_modules(parts) if config.ensure_weight_tying else ()
    loras = {}
    on_parameters = {}
    for module, found in parts.items():
        if selector.targets(module) or (module in tied and any(map(selector.targets, tied))):
            loras[module] = replace(_lora(module, found, selector), down_key=down_keys[module])
        elif config.target_parameters and set(found) == set(_PAIRS[0]):
            on_parameters[module] = found
        else:
            raise TlcrackError(f"the tensors for {module} would go unused: the config's target_modules leave it out")
    return Adapter(config, loras, on_parameters, whole, token_rows, misnamed)


def tied_modules(parts: dict[str, Tensors]) -> tuple[str, ...]:
    """An embedding and a head whose LoRAs are each other's transposes, or nothing."""
    embeddings = {module: found for module, found in parts.items() if found.keys() >= set(_PAIRS[1])}
    heads = {module: found for module, found in parts.items() if found.keys() >= set(_PAIRS[0])}
    for embedding, head in product(embeddings, heads):
        pairs = zip(_PAIRS[1], reversed(_PAIRS[0]))
        if all(torch.equal(embeddings[embedding][own].transpose(0, -1), heads[head][twin]) for own, twin in pairs):
            return embedding, head
    return ()


def _lora(module: str, tensors: Tensors, selector: Selector) -> Lora:
    config = selector.config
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
