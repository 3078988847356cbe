"""Read files that people type, and write ours without losing theirs."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on

StrPath = str | os.PathLike[str]

Kind = Literal[
    "result", "benchmark", "calibration", "list of allowed findings", "truth", "page", "summary", "picture", "SARIF"
]

_JSON = rb'\{\s*"generator": "tlcrack",?\s*'
# The first bytes of each kind of file that tlcrack writes. The first that matches counts.
_KINDS: dict[Kind, bytes] = {
    "result": _JSON + rb'"format": \d+,\s*"verdict"',
    "benchmark": _JSON + rb'"format": \d+,\s*"summary"',
    "calibration": _JSON + rb'"thresholds"',
    "list of allowed findings": rb"(\xef\xbb\xbf)?" + _JSON + rb'"allowed"',
    "truth": _JSON,
    "page": rb'<!doctype html>\s*<meta name="generator" content="tlcrack">',
    "summary": rb'(\xef\xbb\xbf)?"adapter","tlcrack_verdict"',
    "SARIF": rb'\{\s*"\$schema": "[^"]*sarif[^"]*",.*"driver": \{\s*"name": "tlcrack"',
    "picture": rb"\x89PNG.*tEXtSoftware\x00tlcrack",
}
_FIRST_BYTES = 256


def read_text(path: StrPath, limit: int = limits.TEXT_BYTES) -> str:
    file = Path(path)
    if not file.is_file():
        raise TlcrackError(f"{file} is not a file")
    limits.check_size(file, file.stat().st_size, limit)
    with blamed_on(f"{file} cannot be read as UTF-8 text"):
        return file.read_text(encoding="utf-8-sig")


def read_lines(path: StrPath) -> list[str]:
    """The lines that are not blank, without the spaces around them."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise TlcrackError(f"{path} is empty: put one entry on each line")
    return lines


def read_json(path: StrPath, limit: int = limits.TEXT_BYTES) -> Any:
    text = read_text(path, limit)
    with blamed_on(f"{path} is not valid JSON"):
        return json.loads(text)


def json_text(content: dict[str, Any]) -> str:
    """A file of tlcrack's own, which says so in its first field."""
    return inert_json({"generator": "tlcrack", **content})


def inert_json(value: Any) -> str:
    """ASCII only, so that it is inert in a terminal."""
    return json.dumps(value, indent=2, allow_nan=False).replace("\x7f", "\\u007f") + "\n"


def check_writable(path: StrPath, kind: Kind | None) -> None:
    """Fail now, before a long run, if writing a file of this kind would fail after it."""
    file = Path(path)
    found = None
    with blamed_on(f"{file} cannot be written"):
        if not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
            raise TlcrackError(f"{file} cannot be written: {file.parent} is not a writable folder")
        if not os.path.lexists(file):
            return
        if file.is_file() and not file.is_symlink():
            with file.open("rb") as stream:
                found = _kind_of(stream.read(_FIRST_BYTES))
    if found is None:
        raise TlcrackError(f"{file} exists and tlcrack did not write it: choose another name")
    if found != kind:
        raise TlcrackError(f"{file} is a {found} file, which a {kind} would replace: choose another name")


def check_outputs(**outputs: tuple[StrPath | None, Kind]) -> None:
    """Each option's file, if it was given, can be written, and no two are the same."""
    seen: dict[str, str] = {}
    for option, (path, kind) in outputs.items():
        if path is not None:
            check_writable(path, kind)
            if (first := seen.setdefault(os.path.realpath(path), option)) != option:
                raise TlcrackError(f"--{first} and --{option} both name {path}")


def _kind_of(content: bytes) -> Kind | None:
    return next((kind for kind, start in _KINDS.items() if re.match(start, content[:_FIRST_BYTES], re.DOTALL)), None)


def write(path: StrPath, content: str | bytes) -> None:
    """Write atomically, and only over an earlier output of the same kind."""
    file = Path(path)
    content = content.encode() if isinstance(content, str) else content
    check_writable(file, _kind_of(content))
    with blamed_on(f"{file} cannot be written"), replacing(file) as draft, draft.open("xb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a name to write to. Another process sees all of the file or none of it."""
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: StrPath) -> Path:
    with blamed_on(f"{path} cannot be made a folder"):
        Path(path).mkdir(parents=True, exist_ok=True)
    return Path(path)


def check_new_folder(path: StrPath) -> None:
    folder = Path(path)
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise TlcrackError(f"{path} already exists: choose a new folder")


def short_hash(content: bytes) -> str:
    """Tells files of one name apart."""
    return hashlib.sha256(content).hexdigest()[:8]
