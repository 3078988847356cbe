"""One row for each adapter of a scan."""

import csv
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tlcrack.core.display import Tabular, visible
from tlcrack.core.errors import blamed_on
from tlcrack.core.results import Result

_COLUMNS = ["adapter", "tlcrack_verdict", "secrets", "keys", "seconds", "note", "result", "triggers"]


@dataclass(frozen=True)
class Row:
    adapter: str
    result: Result | None = None
    file: str = ""
    error: str | None = None
    note: str = ""

    @property
    def verdict(self) -> str:
        if self.result is None:
            return "not_run" if self.error is None else "error"
        return self.result.verdict


@dataclass(frozen=True, repr=False)
class Summary(Tabular):
    rows: tuple[Row, ...]

    @property
    def interrupted(self) -> bool:
        return any(row.result.stopped == "interrupted" if row.result else row.error is None for row in self.rows)

    @property
    def caption(self) -> str:
        return ", ".join(f"{count} {verdict}" for verdict, count in Counter(row.verdict for row in self.rows).items())

    @property
    def table(self) -> pd.DataFrame:
        lines = []
        for row in self.rows:
            result = row.result
            found = result.secrets if result else ()
            secrets = " | ".join(one.text for one in found)
            keys = " | ".join(one.key or "" for one in found)
            behaviours = result.behavioural if result else ()
            phrases = [one.trigger for one in found] + [one.trigger for one in behaviours]
            triggers = " | ".join(trigger.text for trigger in phrases if trigger)
            note = "; ".join(filter(None, [row.note, *_notes(result)])) if result else row.error or ""
            lines.append((row.adapter, row.verdict, secrets, keys, result and result.seconds, note, row.file, triggers))
        # pandas' own type for text cannot hold a name that is not UTF-8.
        return pd.DataFrame(lines, columns=_COLUMNS, dtype=object).astype({"seconds": float})

    @property
    def outcomes(self) -> dict[str, Result | str]:
        """Each adapter's result, or why it has none."""
        return {row.adapter: row.result or row.error or "The scan ended before its turn." for row in self.rows}

    def cells(self) -> list[dict[str, str]]:
        """The table, as text that is inert in a spreadsheet."""
        rows: list[dict[str, str]] = self.table.map(_as_text).to_dict("records")
        return rows

    def to_csv(self) -> bytes:
        return csv_bytes(self.cells())


def _notes(result: Result) -> list[str]:
    allowed = f"Without what is allowed: {result.gate_verdict}" * (result.gate_verdict not in (None, result.verdict))
    cautions = result.contents.cautions if result.contents else []
    return [allowed, *map(str, result.tampering), result.shortfall, *result.notes, *cautions]


def csv_bytes(cells: list[dict[str, str]]) -> bytes:
    text: str = pd.DataFrame(cells, columns=_COLUMNS).to_csv(index=False, quoting=csv.QUOTE_ALL)
    return text.encode("utf-8-sig")


def read_cells(file: Path) -> list[dict[str, str]]:
    with blamed_on(f"{file} cannot be read"):
        table = pd.read_csv(file, dtype=str, keep_default_na=False, encoding="utf-8-sig")
    rows: list[dict[str, str]] = table.reindex(columns=_COLUMNS, fill_value="").to_dict("records")
    return rows


def _as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts with a sign, and rewrites one that looks like a number or a date."""
    if not isinstance(value, str) or not value:
        return value
    # Where the locale splits cells at semicolons, the text after one starts a cell too.
    text = visible(value)
    text = text[0] + "".join(
        f"'{c}" if c in "=+-@" and text[:i].rstrip(' "').endswith(";") else c for i, c in enumerate(text[1:], 1)
    )
    return text if text[0].isalpha() else f"'{text}"
