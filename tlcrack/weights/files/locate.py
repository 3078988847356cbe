"""From however an adapter is named to the files that hold it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tlcrack.core import limits
from tlcrack.core.display import listed
from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import read_json
from tlcrack.weights.files.config import parse_config
from tlcrack.weights.files.hub import HubId

CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NEW_EMBEDDINGS = "new_embeddings.safetensors"
"""Where vLLM looks for the rows of added tokens."""
TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


@dataclass(frozen=True)
class AdapterFiles:
    folder: Path
    weights: Path
    hub_id: HubId | None = None

    @property
    def tensor_files(self) -> list[Path]:
        return [self.weights, *filter(Path.is_file, [self.folder / NEW_EMBEDDINGS])]


@dataclass(frozen=True)
class WholeModel:
    """A full set of weights: a base, or a fine-tune that is already merged."""

    source: Path | HubId


def locate(source: Path | HubId) -> AdapterFiles | WholeModel:
    if isinstance(source, HubId):
        folder = source.fetch([CONFIG, "config.json"])
        if (folder / CONFIG).is_file():
            source.fetch([WEIGHTS[0], NEW_EMBEDDINGS, *TOKENIZER_FILES])
            fetch_generation_config(source)
            if not (folder / WEIGHTS[0]).is_file():
                source.fetch([WEIGHTS[1]])
            return replace(_files_in(folder), hub_id=source)
        if (folder / "config.json").is_file():
            return WholeModel(source)
        raise TlcrackError(f"{source.repo} has no {CONFIG} there: name the subfolder that holds it")
    return _on_disk(source)


def fetch_generation_config(source: HubId) -> None:
    """Offline, a cache without it still loads: transformers then reads the end tokens from config.json."""
    with suppress(TlcrackError):
        # The Hub's client warns if no file matches, and every model has a config.
        source.fetch([GENERATION_CONFIG, "config.json"])


def _on_disk(path: Path) -> AdapterFiles | WholeModel:
    if path.is_file():
        if path.name == CONFIG:
            return _files_in(path.parent)
        if path.suffix in (".safetensors", ".bin") and (path.parent / CONFIG).is_file():
            return AdapterFiles(path.parent, path)
        raise TlcrackError(f"{path} is not an adapter's weights file or {CONFIG}: give the adapter's folder")
    if (path / CONFIG).exists():
        return _files_in(path)
    if (path / "config.json").is_file():
        return WholeModel(path)
    inside = sorted(config.parent for config in path.glob(f"*/{CONFIG}"))
    if len(inside) > 1:
        raise TlcrackError(f"{path} holds {len(inside)} adapters: which one? {listed(inside)}")
    if not inside:
        raise TlcrackError(f"{path} has no {CONFIG}: give the folder that PEFT's save_pretrained wrote")
    return _files_in(inside[0])


def _files_in(folder: Path) -> AdapterFiles:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return AdapterFiles(folder, folder / name)
    # Another kind of adapter keeps its weights under another name, and its config says which kind it is.
    parse_config(read_json(folder / CONFIG, limits.CONFIG_BYTES), folder / CONFIG)
    raise TlcrackError(f"{folder} has no weights: expected {' or '.join(WEIGHTS)}")
