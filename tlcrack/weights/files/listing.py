"""From what a scan or a triage was given to the name of each adapter."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tlcrack.core import files
from tlcrack.core.errors import TlcrackError, warn_of
from tlcrack.weights.files.beside import names_in, weight_sets
from tlcrack.weights.files.hub import HubId, Source, resolve
from tlcrack.weights.files.locate import CONFIG, FILE_ENDINGS, MODEL_CONFIG, split_file

_ENTRY = re.compile(r'"(?P<quoted>[^"]*)"\s*(#.*)?|(?P<bare>.*?)(\s+#.*)?')
"""Windows's "Copy as path" adds quotes. A comment begins a line, or follows a space."""


def adapter_names(given: files.StrPath | Sequence[files.StrPath], base: Source | None = None) -> list[str]:
    """Of one or several folders, Hub ids, folders of adapters, or text files with one of those on each line.

    A `base` that lies among them is left out, with a warning.
    """
    names: list[str] = []
    paths = [given] if isinstance(given, str | os.PathLike) else given
    for name in (os.fspath(path) for path in paths):
        is_list = os.path.isfile(name) and not name.endswith(FILE_ENDINGS)
        names += _listed(name) if is_list else [name]
    if not names:
        raise TlcrackError("there are no adapters: name at least one")
    found = [found for name in names for found in _adapters_in(name)]
    bases = [name for name in found if name not in names and _is_base(name, base)]
    warn_of(f"{name} is the base, and is skipped" for name in bases)
    return [name for name in found if name not in bases] or names


def _is_base(name: str, base: Source | None) -> bool:
    if not isinstance(base, Path):
        return False
    own = base / MODEL_CONFIG if (base / CONFIG).exists() else base
    return os.path.realpath(name) == os.path.realpath(own)


def _listed(file: str) -> Iterator[str]:
    """A relative path is from the list's own folder, if it is there."""
    for line in files.read_lines(file):
        if not line.startswith("#") and (entry := _ENTRY.fullmatch(line)):
            name = entry["quoted"] or entry["bare"] or line
            paths = (path for text in (line, name) for path in (os.path.join(os.path.dirname(file), text), text))
            yield next(filter(os.path.exists, paths), name)


def _adapters_in(name: str) -> list[str]:
    """Every set of weights, at any depth: a trainer keeps checkpoints in subfolders, and PEFT its named adapters."""
    # A name that cannot be resolved gets its error when it is scanned.
    with suppress(TlcrackError):
        source = resolve(name)
        entries = [] if split_file(source)[1] else sorted(weight_sets(names_in(source)), key=PurePosixPath)
        if isinstance(source, HubId):
            names = [str(replace(source, subfolder=Path(source.subfolder, one).as_posix())) for one in entries]
        else:
            names = [str(Path(name, one)) for one in entries]
        return [name if one == "." else own for one, own in zip(entries, names)] or [name]
    return [name]
