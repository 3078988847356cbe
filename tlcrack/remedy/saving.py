"""Save a copy of an adapter's folder, with new input factors."""

import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import inert_json, make_folder
from tlcrack.weights.deltas.foreign import peft_tensors
from tlcrack.weights.files.adapter import Adapter
from tlcrack.weights.files.locate import CONFIG, WEIGHTS, AdapterFiles
from tlcrack.weights.files.tensors import read_weights, sha256

_UNCLEANED = (*WEIGHTS, ".git")
"""These would hold the backdoor still, and a loader might take them."""


def save_copy(
    files: AdapterFiles, digest: str | None, adapter: Adapter, factors: dict[str, Tensor], folder: Path
) -> tuple[str, ...]:
    """Gives the files that were left out. `adapter` is what was loaded from `files`, and is saved in PEFT's format."""
    if sha256(files.tensor_files) != digest:
        raise TlcrackError(f"{files.weights} has changed since it was loaded: load it again")
    old = read_weights(files.weights) if adapter.kind == "peft" else peft_tensors(adapter)
    tensors = {key: tensor.clone().contiguous() for key, tensor in (old | factors).items()}
    # A GGUF adapter is one file, which may lie among any others.
    names = [] if adapter.kind == "gguf" else _names(files.folder)
    names = [name for name in names if files.folder / name != files.weights]
    left_out = [name for name in names if name in _UNCLEANED or not _is_own(files.folder, files.folder / name)]
    parent = make_folder(folder.absolute().parent)
    with blamed_on(f"{folder} cannot be written"), tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = make_folder(Path(scratch, "adapter"))
        for name in set(names) - set(left_out):
            shutil.copyfile(files.folder / name, make_folder((draft / name).parent) / Path(name).name)
        # safetensors itself would make a file that only its owner can read.
        (draft / WEIGHTS[0]).write_bytes(save(tensors, {"format": "pt"}))
        if adapter.kind != "peft":
            config = adapter.config.model_dump(exclude_unset=True, exclude_none=True) | {"task_type": "CAUSAL_LM"}
            (draft / CONFIG).write_text(inert_json(config))
        draft.replace(folder)
    return tuple(left_out)


def _names(folder: Path) -> list[str]:
    """Its files and links at any depth. A repository's history counts as one."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({".git" if path.parts[0] == ".git" else str(path) for path in paths})


def _is_own(folder: Path, file: Path) -> bool:
    """A link out of the folder could bring a private file into the copy. The Hub's cache links to its own blobs."""
    blobs = [parent.parent / "blobs" for parent in folder.absolute().parents if parent.name == "snapshots"]
    return file.is_file() and any(file.resolve().is_relative_to(root.resolve()) for root in (folder, *blobs))
