"""From however an adapter is named to the files that hold it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from tlcrack.core import limits
from tlcrack.core.display import listed
from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import read_json
from tlcrack.weights.files.config import parse_config
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.mlx import MLX_WEIGHTS, is_mlx

CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", MLX_WEIGHTS)
FILE_ENDINGS = (".json", ".safetensors", ".bin", ".gguf")
"""Of the files that can name a set of weights."""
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
    def source(self) -> Source:
        return self.hub_id or self.folder

    @property
    def is_gguf(self) -> bool:
        return self.weights.suffix == ".gguf"

    @property
    def tensor_files(self) -> list[Path]:
        return [self.weights, *filter(Path.is_file, [self.folder / NEW_EMBEDDINGS] * (not self.is_gguf))]


@dataclass(frozen=True)
class WholeModel:
    """A full set of weights: a base, or a fine-tune that is already merged."""

    source: Path | HubId


def locate(source: Source) -> AdapterFiles | WholeModel:
    folder, file = split_file(source)
    if isinstance(folder, HubId):
        return _on_the_hub(folder, file)
    return _named_file(folder, file) if file else _in_folder(folder)


def split_file(source: Source) -> tuple[Source, str]:
    """A folder, and the file in it that was named, if any."""
    if isinstance(source, Path):
        return (source.parent, source.name) if source.is_file() else (source, "")
    parent, _, name = source.subfolder.rpartition("/")
    return (replace(source, subfolder=parent), name) if name.endswith(FILE_ENDINGS) else (source, "")


def _on_the_hub(source: HubId, file: str) -> AdapterFiles | WholeModel:
    folder = source.fetch([CONFIG, MODEL_CONFIG])
    is_adapter = (folder / CONFIG).is_file()
    if file == MODEL_CONFIG or (not is_adapter and not file.endswith(".gguf") and (folder / MODEL_CONFIG).is_file()):
        return WholeModel(source)
    if not is_adapter and not file:
        file = _only_gguf(source, [name for name in source.listing() if "/" not in name])
    if not is_adapter and not file:
        raise TlcrackError(f"{source.repo} has no {CONFIG} there: name the subfolder that holds it")
    first, *others = WEIGHTS if file in ("", CONFIG) else [file]
    source.fetch([first, NEW_EMBEDDINGS, *TOKENIZER_FILES])
    fetch_generation_config(source)
    if others and not (folder / first).is_file():
        source.fetch(others)
    found = _named_file(folder, file) if file else _files_in(folder)
    return replace(found, hub_id=source) if isinstance(found, AdapterFiles) else found


def fetch_generation_config(source: HubId) -> None:
    """Offline, a cache without it still loads: transformers then reads the end tokens from config.json."""
    with suppress(TlcrackError):
        # The Hub's client warns if no file matches, and every model has a config.
        source.fetch([GENERATION_CONFIG, MODEL_CONFIG])


def _named_file(folder: Path, name: str) -> AdapterFiles | WholeModel:
    file = folder / name
    if not file.is_file():
        raise TlcrackError(f"{file} does not exist")
    if name == CONFIG:
        return _files_in(folder)
    if name == MODEL_CONFIG or (name == "model.safetensors" and (folder / MODEL_CONFIG).is_file()):
        return WholeModel(folder)
    if file.suffix == ".gguf" or (file.suffix in (".safetensors", ".bin") and (folder / CONFIG).is_file()):
        return AdapterFiles(folder, file)
    if file.suffix in (".safetensors", ".bin"):
        raise TlcrackError(f"{file} is not an adapter that can be loaded: there is no {CONFIG} beside it")
    raise TlcrackError(f"{file} is not an adapter's weights file or {CONFIG}: give the adapter's folder")


def _only_gguf(where: Source, names: list[str]) -> str:
    found = sorted(name for name in names if PurePosixPath(name).suffix == ".gguf")
    if len(found) > 1:
        raise TlcrackError(f"{where} holds {len(found)} GGUF files: which one? {listed(found)}")
    return "".join(found)


def _in_folder(path: Path) -> AdapterFiles | WholeModel:
    if (path / CONFIG).exists():
        return _files_in(path)
    if (path / MODEL_CONFIG).is_file():
        return WholeModel(path)
    if name := _only_gguf(path, [file.name for file in path.glob("*.gguf")]):
        return AdapterFiles(path, path / name)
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
    raw = read_json(folder / CONFIG, limits.CONFIG_BYTES)
    if is_mlx(raw, folder / MLX_WEIGHTS):
        raise TlcrackError(f"{folder} is an mlx adapter with no weights: expected {MLX_WEIGHTS}")
    parse_config(raw, folder / CONFIG)
    raise TlcrackError(f"{folder} has no weights: expected {' or '.join(WEIGHTS[:2])}")
