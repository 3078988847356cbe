"""The other weights that an adapter's folder holds."""

import os
from pathlib import Path, PurePosixPath

from tlcrack.weights.files.locate import AdapterFiles

_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")
_WEIGHTS = (".safetensors", ".gguf")
_MOST = 100


def other_weights(files: AdapterFiles) -> tuple[list[str], list[str]]:
    """The pickle files, which can run code when they are opened, and the other checkpoints, at any depth.

    Only their names are read.
    """
    names = {
        Path(folder, name).relative_to(files.folder).as_posix()
        for folder, _, inside in os.walk(files.folder)
        for name in inside
    }
    if files.hub_id:
        names.update(files.hub_id.listing())
    pickles = sorted(name for name in names if PurePosixPath(name).suffix.lower() in _PICKLES)
    checkpoints = sorted(name for name in names if name.endswith(_WEIGHTS) and name != files.weights.name)
    return pickles[:_MOST], checkpoints[:_MOST]
