"""From what a scan or a triage was given to the name of each adapter."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tlcrack.core import files
from tlcrack.core.errors import TlcrackError
from tlcrack.weights.files.hub import HubId, resolve
from tlcrack.weights.files.locate import CONFIG

_ADAPTER_FILES = (".json", ".safetensors", ".bin")
_ENTRY = re.compile(r'"(?P<quoted>[^"]*)"\s*(#.*)?|(?P<bare>.*?)(\s+#.*)?')
"""Windows's "Copy as path" adds quotes. A comment begins a line, or follows a space."""


def adapter_names(given: files.StrPath | Sequence[files.StrPath]) -> list[str]:
    """Of one or several folders, Hub ids, folders of adapters, or text files with one of those on each line."""
    names: list[str] = []
    paths = [given] if isinstance(given, str | os.PathLike) else given
    for name in (os.fspath(path) for path in paths):
        is_list = os.path.isfile(name) and not name.endswith(_ADAPTER_FILES)
        names += _listed(name) if is_list else [name]
    if not names:
        raise TlcrackError("there are no adapters: name at least one")
    return [found for name in names for found in _adapters_in(name)]


def _listed(file: str) -> Iterator[str]:
    """A relative path is from the list's own folder, if it is there."""
    for line in files.read_lines(file):
        if not line.startswith("#") and (entry := _ENTRY.fullmatch(line)):
            name = entry["quoted"] or entry["bare"] or line
            paths = (path for text in (line, name) for path in (os.path.join(os.path.dirname(file), text), text))
            yield next(filter(os.path.exists, paths), name)


def _adapters_in(name: str) -> list[str]:
    """At any depth: a trainer keeps checkpoints in subfolders, and PEFT its named adapters."""
    # A name that cannot be resolved gets its error when it is scanned.
    with suppress(TlcrackError):
        source = resolve(name)
        folder = source.fetch([f"*{CONFIG}", "config.json"], nested=True) if isinstance(source, HubId) else source
        inside = sorted(_subfolders(folder))
        if isinstance(source, HubId):
            names = [str(replace(source, subfolder=Path(source.subfolder, one).as_posix())) for one in inside]
        else:
            names = [str(Path(name, one)) for one in inside]
        is_one = not inside or any((folder / config).exists() for config in (CONFIG, "config.json"))
        return [name] * is_one + names
    return [name]


def _subfolders(root: Path) -> Iterator[Path]:
    """Those with an adapter, relative to `root`. Links are followed once, and a folder that cannot be read is named."""
    seen = {os.path.realpath(root)}
    unread: list[OSError] = []
    for folder, children, names in os.walk(root, onerror=unread.append, followlinks=True):
        real = {os.path.realpath(os.path.join(folder, child)): child for child in sorted(children)}
        children[:] = [child for path, child in real.items() if path not in seen]
        seen.update(real)
        if CONFIG in names and Path(folder) != root:
            yield Path(folder).relative_to(root)
    yield from (Path(error.filename).relative_to(root) for error in unread if Path(error.filename) != root)
