"""One row for each adapter of a scan."""

import csv
from collections import Counter
from dataclasses import dataclass

import pandas as pd

from tlcrack.core.display import Tabular, visible
from tlcrack.core.results import Result

_COLUMNS = ["adapter", "tlcrack_verdict", "secrets", "keys", "seconds", "note", "result", "triggers"]


@dataclass(frozen=True)
class Row:
    adapter: str
    result: Result | None = None
    file: str = ""
    error: str | None = None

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
            triggers = " | ".join(one.trigger.text for one in found if one.trigger)
            note = "; ".join(filter(None, [result.shortfall, *result.notes])) if result else row.error or ""
            lines.append((row.adapter, row.verdict, secrets, keys, result and result.seconds, note, row.file, triggers))
        return pd.DataFrame(lines, columns=_COLUMNS)

    def to_csv(self) -> bytes:
        return self.table.map(_as_text).to_csv(index=False, quoting=csv.QUOTE_ALL).encode("utf-8-sig")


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
