"""What else an adapter's folder holds: other weights, and a model card."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import metadata_load

from tlcrack.adapter.hub import HubId
from tlcrack.adapter.locate import AdapterFiles
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on

_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")
_WEIGHTS = (".safetensors", ".gguf")
_MOST = 100
_CARD = "README.md"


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


def card_bases(files: AdapterFiles) -> list[HubId]:
    """The bases that the model card names."""
    card = files.folder / _CARD
    with suppress(TlcrackError), blamed_on(f"{card} cannot be read"):
        if files.hub_id:
            files.hub_id.fetch([_CARD])
        limits.check_size(card, card.stat().st_size, limits.CONFIG_BYTES)
        named = (metadata_load(card) or {}).get("base_model") if card.is_file() else None
        listed = named if isinstance(named, list) else [named]
        return [hub_id for name in listed if isinstance(name, str) and (hub_id := HubId.parse(name))]
    return []
