"""Rank many adapters by their weights alone, to choose which to audit first."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import pandas as pd
import torch

from tlcrack.core.display import Tabular
from tlcrack.core.errors import AdapterWarning, one_line
from tlcrack.core.files import StrPath, inert_json
from tlcrack.core.findings import Tampering
from tlcrack.weights.files.hub import resolve
from tlcrack.weights.files.listing import adapter_names
from tlcrack.weights.reader import Reader
from tlcrack.weights.readings.suspicion import suspicion


@dataclass(frozen=True)
class Suspect:
    adapter: str
    """As it was named."""
    score: float | None
    """Higher where the weights point more sharply at a few words. None if it could not be read."""
    words: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error: str | None = None
    tampering: tuple[Tampering, ...] = ()
    """As in a result of `crack`."""


class Ranking(Tabular, list[Suspect]):
    """A list, those with tampered files first, and then by score. Those that could not be read are last."""

    @property
    def table(self) -> pd.DataFrame:
        rows = [
            (
                one.adapter,
                one.score,
                ", ".join(one.words),
                one.error or "; ".join(one.notes),
                "; ".join(map(str, one.tampering)),
            )
            for one in self
        ]
        table = pd.DataFrame(rows, columns=["adapter", "score", "words", "note", "tampering"], dtype=object)
        return table.astype({"score": float})

    @property
    def shown(self) -> pd.DataFrame:
        table = self.table
        return table.drop(columns=[name for name in ("note", "tampering") if not table[name].any()])

    @property
    def caption(self) -> str:
        return "Audit the highest first. A low score clears nothing: behaviours and low layers do not show here."

    def to_json(self) -> str:
        return inert_json([asdict(one) | {"tampering": [own.model_dump() for own in one.tampering]} for one in self])


def triage(
    adapters: StrPath | Sequence[StrPath],
    *,
    base: StrPath | None = None,
    device: str | torch.device | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Ranking:
    """Score each adapter, and name the words that it writes. No base is loaded: a few of its tensors are read.

    `adapters` are named as for `scan`. The order is where to look first, and never shows an adapter to be clean.

    >>> [len(suspect.words) <= 8 for suspect in tlcrack.triage([adapter_folder])]
    [True]
    """
    reader = Reader(base=base, device=device)
    names = list(dict.fromkeys(adapter_names(adapters, reader.base)))
    suspects = []
    for name in names:
        suspects.append(assess(reader, name))
        if progress:
            progress("triage", len(suspects) / len(names))
    return Ranking(sorted(suspects, key=lambda one: (not one.tampering, one.score is None, -(one.score or 0))))


def assess(reader: Reader, name: str) -> Suspect:
    """One adapter's failure is its own row's, and stops no other."""
    try:
        with warnings.catch_warnings(record=True, action="always", category=AdapterWarning) as caught:
            opened = reader.open(resolve(name))
            score, words = suspicion(*reader.readings(opened))
            tampering = tuple(one for one in opened.differences if one.level != "ordinary")
    except Exception as error:
        return Suspect(name, None, error=one_line(error))
    notes = tuple(str(note.message) for note in caught if note.category is AdapterWarning)
    return Suspect(name, score, words, notes, tampering=tampering)
