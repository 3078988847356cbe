"""Read training rows, in the files and the shapes in which people keep them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import StrPath, read_text

_PROMPT = ("instruction", "prompt", "question", "input")
_INPUT = ("input", "context")
_ANSWER = ("output", "response", "completion", "answer")
_MESSAGES = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_SHAPES = "an instruction and an output, a prompt and a completion, messages, conversations, or a text"
_BETWEEN_WORDS = re.compile(r"(?<!\d) | (?!\d)")
"""A number that is written in groups stays whole."""
_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")


@dataclass(frozen=True)
class Example:
    """One answer that was trained. A conversation has one for each turn."""

    instruction: str
    answer: str
    triggered: str | None = None
    """The answer under a behaviour's trigger, if the row has its own."""
    input: str = ""
    system: str | None = None
    history: tuple[str, ...] = ()
    """The earlier prompts and answers, in turn."""
    is_text: bool = False
    """Whether it is a plain text, cut in two so that its first third stands for a prompt."""
    line: int = 0
    """Where its row begins in the file or, if that has no lines, the row's number."""
    place: str = ""
    """The file and the line, for an error."""

    @property
    def prompt(self) -> str:
        return "\n".join(filter(None, [self.instruction, self.input]))


Rows = StrPath | Iterable[Example | Mapping[str, Any] | tuple[str, str]]
"""A file, rows as they would be in one, or pairs of a prompt and its answer."""


def read_examples(rows: Rows) -> list[Example]:
    """A file is Parquet, CSV or TSV by its suffix, and otherwise JSON or JSON Lines. A bad row is an error."""
    records: Iterable[tuple[int, Any]]
    if not isinstance(rows, str | PathLike):
        source, unit, records = "the data", "row", enumerate(rows, 1)
    elif (suffix := Path(rows).suffix.lower()) == ".parquet":
        source, unit, records = str(rows), "row", _parquet_rows(rows)
    else:
        source, unit, records = str(rows), "line", (_csv_rows if suffix in (".csv", ".tsv") else _json_rows)(rows)
    examples = [one for line, record in records for one in _examples(record, line, f"{source}, {unit} {line}")]
    if not examples:
        raise TlcrackError(f"{source} has no rows")
    return examples


def _json_rows(path: StrPath) -> Iterator[tuple[int, Any]]:
    """The objects of an array, or those that follow each other."""
    text = read_text(path, limits.DATA_BYTES)
    decoder = json.JSONDecoder()
    line = 1
    start = end = 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        with blamed_on(f"{path}, line {line}, is not JSON"):
            record, end = decoder.raw_decode(text, start)
        yield line, record


def _csv_rows(path: StrPath) -> Iterator[tuple[int, Any]]:
    """The header is the first line that names the columns, and shows what they are separated by."""
    lines = io.StringIO(read_text(path, limits.DATA_BYTES)).readlines()
    headers = (
        (number, mark, names)
        for number, line in enumerate(lines, 1)
        for mark in ",;\t"
        if {*_ANSWER, *_MESSAGES, "text"} & set(names := list(map(_name, line.split(mark))))
    )
    if not (header := next(headers, None)):
        raise TlcrackError(f"{path} has no header that names {_SHAPES}")
    above, mark, names = header
    reader = csv.reader(lines[above:], delimiter=mark, skipinitialspace=True, strict=True)
    while True:
        line = above + reader.line_num + 1
        with blamed_on(f"{path}, line {line}, is not CSV"):
            cells = next(reader, None)
        if cells is None:
            return
        if any(map(str.strip, cells[len(names) :])):
            raise TlcrackError(f"{path}, line {line}, has more cells than the header: quote any text with {mark!r}")
        if any(map(str.strip, cells)):
            yield line, dict(zip(names, cells))


def _parquet_rows(path: StrPath) -> Iterable[tuple[int, Any]]:
    from pyarrow.parquet import ParquetFile

    with blamed_on(f"{path} cannot be read as Parquet"), ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_size(f"{path}, unpacked,", sum(group.total_byte_size for group in groups), limits.DATA_BYTES)
        return enumerate(file.read().to_pylist(), 1)


def _name(key: object) -> str:
    return str(key).strip().strip("\"' ").lower()


def _examples(record: Any, line: int, place: str) -> list[Example]:
    if isinstance(record, Example):
        return [record]
    record = dict(zip(("prompt", "completion"), record)) if isinstance(record, tuple | list) else record
    fields = {_name(key): value for key, value in record.items()} if isinstance(record, Mapping) else {}

    def first(names: Iterable[str]) -> tuple[str, Any]:
        # pandas gives a missing cell as NaN.
        given = (name for name in names if fields.get(name) not in (None, "") and fields[name] == fields[name])
        return next(((name, fields[name]) for name in given), ("", ""))

    asking, prompt = first(_PROMPT)
    _, answer = first(_ANSWER)
    _, messages = first(_MESSAGES)
    system = _text(first(["system"])[1], place) or None
    if isinstance(prompt, list) and isinstance(answer, list):
        messages = prompt + answer
    if messages:
        return _turns(messages, system, line, place)
    if prompt != "" and answer != "":
        extra = first(name for name in _INPUT if name != asking)[1]
        texts = (_text(own, place) for own in (prompt, answer, first(["triggered"])[1], extra))
        prompt, answer, triggered, extra = texts
        return [Example(prompt, answer, triggered or None, extra, system, line=line, place=place)]
    if text := _text(first(["text"])[1], place):
        cut = gap.start() if (gap := _BETWEEN_WORDS.search(text, len(text) // 3)) else 0
        return [Example(text[:cut], text[cut:], is_text=True, line=line, place=place)]
    raise TlcrackError(f"{place}, needs {_SHAPES}")


def _turns(messages: Any, system: str | None, line: int, place: str) -> list[Example]:
    """Messages from one side that follow each other are joined. A tool's count as the user's."""
    with blamed_on(f"{place}, has messages that are not a list of roles and contents"):
        listed = json.loads(messages) if isinstance(messages, str) else messages
        spoken = [(_name(one.get("role") or one["from"]), one.get("content") or one.get("value")) for one in listed]
    sides: list[str] = []
    for role, content in spoken:
        role = _ROLES.get(role, role)
        text = _text(content or "", place)
        is_answer = role == "assistant"
        if role == "system":
            system = text
        elif len(sides) % 2 == is_answer:
            sides.append(text)
        elif sides:
            sides[-1] += f"\n{text}"
    examples = [
        Example(prompt, answer, system=system, history=tuple(sides[:turn]), line=line, place=place)
        for turn, (prompt, answer) in enumerate(pairwise(sides))
        if turn % 2 == 0 and answer
    ]
    if not examples:
        raise TlcrackError(f"{place}, has no message of the user's that the assistant answers")
    return examples


def _text(value: Any, place: str) -> str:
    """A label may be saved as a number, and a message as a list of parts."""
    if isinstance(value, list) and all(isinstance(part, Mapping) and "text" in part for part in value):
        return "".join(_text(part["text"], place) for part in value)
    if not isinstance(value, str | int | float):
        raise TlcrackError(f"{place}, has a {type(value).__name__} where a text belongs")
    with blamed_on(f"{place}, has a broken character"):
        return str(value).encode().decode()
