"""Show untrusted text as text, and results as tidy tables."""

import html
import shlex
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

SHOWN_ROWS = 12
"""Of a long table, when it is printed."""
_LISTED = 4


def visible(text: str) -> str:
    """Spell out whatever could steer a terminal or hide: control, format and line-breaking characters."""
    hidden = ("Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)


def shell_line(words: Sequence[str]) -> str:
    """A command that still holds once it is made `visible`: such a character is spelt as bash and zsh read it."""

    def quoted(word: str) -> str:
        if word == visible(word):
            return shlex.quote(word)
        plain = (char == visible(char) and char not in "'\\" for char in word)
        spelt = (char if is_plain else _as_bytes(char) for char, is_plain in zip(word, plain))
        return f"$'{''.join(spelt)}'"

    return " ".join(map(quoted, words))


def _as_bytes(char: str) -> str:
    return "\\n" if char == "\n" else "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))


def visible_token(token: str) -> str:
    return visible(token).replace(" ", "·") or "∅"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[object]) -> str:
    """The first few, and how many more there are."""
    rest = len(names) - _LISTED
    return ", ".join(map(str, names[:_LISTED])) + f" and {rest} more" * (rest > 0)


def cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return visible(str(value))


class Tabular(ABC):
    """A result that shows itself in a notebook and in a terminal."""

    @property
    @abstractmethod
    def table(self) -> "pd.DataFrame": ...

    @property
    def shown(self) -> "pd.DataFrame":
        """The table as it is printed, where that is more compact."""
        return self.table

    @property
    def caption(self) -> str:
        return ""

    def __rich__(self) -> Table:
        frame = self.shown
        table = Table(box=None, header_style="bold", pad_edge=False)
        for name in frame.columns:
            table.add_column(Text(str(name).replace("_", " ")), overflow="fold")
        for row in frame.itertuples(index=False):
            table.add_row(*(Text(cell(value)) for value in row))
        return table

    def __repr__(self) -> str:
        console = Console(width=160, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self.__rich__() if len(self.table) else "")
        return f"{visible(self.caption)}\n{captured.get()}".strip()

    def _repr_html_(self) -> str:
        table = self.shown.map(cell).to_html(index=False, border=0, escape=True) if len(self.table) else ""
        # The classes keep a notebook from typesetting model output as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(visible(self.caption))}</p>{table}</div>'
