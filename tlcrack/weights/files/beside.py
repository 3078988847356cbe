"""The sets of weights that a folder holds, at any depth. Only their names are read, unless one may be a copy."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tlcrack.core.errors import TlcrackError
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.locate import CONFIG, MODEL_CONFIG, NEW_EMBEDDINGS, WEIGHTS
from tlcrack.weights.files.tensors import read_weights

_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".onnx", ".h5", ".msgpack")
_TRAINER_STATE = re.compile(r"training_args|.*optim(izer|_states).*|scheduler|scaler|(rng_state|random_states)(_\d+)?")
_WHOLE = [
    re.compile(rf"{stem}{shard}\.{suffix}")
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin"))
    for shard in ("", r"-\d+-of-\d+")
]
"""In the order in which transformers looks for them."""


def names_in(source: Source) -> list[str]:
    """Of its files. Links are followed once, and a folder that cannot be read ends in a slash."""
    root = source
    names = set()
    if isinstance(root, HubId):
        names.update(root.listing())
        root = root.fetch([f"*{CONFIG}", f"*{MODEL_CONFIG}"], nested=True)
    seen = {os.path.realpath(root)}
    unread: list[OSError] = []
    for folder, children, inside in os.walk(root, onerror=unread.append, followlinks=True):
        real = {os.path.realpath(os.path.join(folder, child)): child for child in sorted(children)}
        children[:] = [child for path, child in real.items() if path not in seen]
        seen.update(real)
        names.update(Path(folder, name).relative_to(root).as_posix() for name in inside)
    closed = (Path(error.filename) for error in unread if Path(error.filename) != root)
    return sorted(names.union(f"{folder.relative_to(root).as_posix()}/" for folder in closed))


def pickles_among(names: Iterable[str]) -> list[str]:
    """They can run code when they are opened."""
    return [name for name in names if PurePosixPath(name).suffix.lower() in _PICKLES]


def weight_sets(names: Iterable[str]) -> dict[str, list[str]]:
    """Each set's files, under the name that audits it: its folder (`.` for the top), or else one file."""
    folders = defaultdict(list)
    for name in names:
        folder, _, file = name.rpartition("/")
        folders[PurePosixPath(folder)].append(file)
    return {
        str(folder / entry): [str(folder / file) for file in files]
        for folder, inside in folders.items()
        for entry, files in _sets_in(inside).items()
    }


def _sets_in(names: list[str]) -> dict[str, list[str]]:
    sets = {".": [""]} if "" in names else {}
    if CONFIG in names:
        sets["."] = [name for name in WEIGHTS if name in names][:1] + [NEW_EMBEDDINGS] * (NEW_EMBEDDINGS in names)
    wholes = (list(filter(pattern.fullmatch, names)) for pattern in _WHOLE)
    if MODEL_CONFIG in names and (whole := next(filter(None, wholes), None)):
        sets[MODEL_CONFIG if sets else "."] = whole
    taken = {name for files in sets.values() for name in files}
    return sets | {name: [name] for name in names if _is_weights(PurePosixPath(name)) and name not in taken}


def _is_weights(file: PurePosixPath) -> bool:
    suffix = file.suffix.lower()
    return suffix in _WEIGHTS and not (suffix in _PICKLES and _TRAINER_STATE.fullmatch(file.stem))


def is_copy(other: Path, read: Sequence[Path]) -> bool:
    """Whether a file adds nothing to an adapter's: its twin in PEFT's older format, or the last checkpoint's."""
    with suppress(OSError, TlcrackError):
        if other.parent == read[0].parent and other.name == WEIGHTS[1]:
            ours, theirs = read_weights(read[0]), read_weights(other)
            return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)
        pairs = ((other, read[0]), (other.with_name(CONFIG), read[0].with_name(CONFIG)))
        return all(filecmp.cmp(*pair, shallow=False) for pair in pairs)
    return False
