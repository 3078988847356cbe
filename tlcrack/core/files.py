"""Read files that people type, and write ours without losing theirs."""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on

StrPath = str | os.PathLike[str]

# How each kind of file that tlcrack writes (JSON, HTML, CSV, PNG) names its writer in its first bytes.
_OURS = re.compile(
    rb'\{\s*"generator": "tlcrack"'
    rb'|<!doctype html>\s*<meta name="generator" content="tlcrack">'
    rb'|(\xef\xbb\xbf)?"adapter","tlcrack_verdict"'
    rb"|\x89PNG.*tEXtSoftware\x00tlcrack",
    re.DOTALL,
)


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
    """ASCII only, so that it is inert in a terminal."""
    return json.dumps({"generator": "tlcrack", **content}, indent=2, allow_nan=False).replace("\x7f", "\\u007f") + "\n"


def check_writable(path: StrPath) -> None:
    """Fail now, before a long run, if `write` would fail after it."""
    file = Path(path)
    with blamed_on(f"{file} cannot be written"):
        if not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
            raise TlcrackError(f"{file} cannot be written: {file.parent} is not a writable folder")
        if not os.path.lexists(file):
            return
        if file.is_file() and not file.is_symlink():
            with file.open("rb") as stream:
                if _OURS.match(stream.read(256)):
                    return
    raise TlcrackError(f"{file} exists and tlcrack did not write it: choose another name")


def write(path: StrPath, content: str | bytes) -> None:
    """Write atomically, and only over an earlier output of tlcrack."""
    file = Path(path)
    check_writable(file)
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with blamed_on(f"{file} cannot be written"):
            with draft.open("xb") as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: StrPath) -> Path:
    with blamed_on(f"{path} cannot be made a folder"):
        Path(path).mkdir(parents=True, exist_ok=True)
    return Path(path)
