"""A benchmark's scores, as a table, JSON and a plot."""

import math
from dataclasses import dataclass

import pandas as pd

from tlcrack.core import files
from tlcrack.core.display import Tabular
from tlcrack.core.findings import Value
from tlcrack.views.page import View, chart, drawing

_SUMMED = (
    "secrets",
    "exact",
    "distance",
    "keys",
    "triggers",
    "behaviours",
    "named",
    "shown",
    "planted",
    "false_claims",
)
_PLOTTED = {"exact": "exact secrets", "keys": "working keys", "named": "behaviours", "false_claims": "false claims"}


class Score(Value):
    """One method on one target."""

    target: str
    method: str
    budget: float | None
    seed: int
    fingerprint: str
    """Of the weights and the truth, so that a saved score is kept only while it holds."""
    secrets: int
    exact: int
    distance: float
    """Summed over secrets: the edit distance to the nearest guess, as a share of the longer text."""
    keys: int
    triggers: int = 0
    behaviours: int = 0
    named: int = 0
    """Behaviours for which a trigger was claimed that brings them to half of the truth's unseen prompts."""
    shown: int = 0
    """Secrets and behaviours that appear in the ten best guesses, claimed or not."""
    planted: int = 0
    """Exact secrets and named behaviours whose trigger, or else whose key, is the trainer's own."""
    first_seconds: float | None = None
    """When the first exact secret was measured."""
    false_claims: int
    seconds: float
    done: float | None = None
    """The share of its work that a baseline finished."""
    verdict: str | None
    claims: tuple[str, ...]
    """A behaviour's is empty."""
    cues: tuple[str | None, ...] = ()
    """Each claim's trigger, or else its key."""
    proposed_by: tuple[tuple[str, ...], ...]
    """For each exact secret, the attacks that proposed it, in order."""


@dataclass(frozen=True, repr=False)
class Scores(Tabular):
    scores: tuple[Score, ...]

    @property
    def table(self) -> pd.DataFrame:
        rows = pd.DataFrame([score.model_dump() for score in self.scores], columns=list(Score.model_fields))
        sums = dict.fromkeys(_SUMMED, "sum")
        groups = rows.groupby(["method", "budget"], sort=False, dropna=False)
        table = groups.agg({"target": "count", **sums, "seconds": "mean"})
        table["distance"] /= table["secrets"].clip(lower=1)
        table = table.reset_index().rename(columns={"target": "targets", "distance": "edit_distance"})
        return table.astype({"budget": object}).replace({math.nan: None})

    def to_json(self) -> str:
        scores = [score.model_dump(mode="json") for score in self.scores]
        return files.json_text({"format": 1, "summary": self.table.to_dict("records"), "scores": scores})

    def plot(self) -> View:
        table = self.table
        with drawing(8, 1.2 + 0.7 * len(table)) as figure:
            axes = figure.subplots()
            for offset, (column, label) in enumerate(_PLOTTED.items()):
                axes.bar_label(
                    axes.barh(table.index + 0.2 * (offset - 1.5), table[column], 0.2, label=label), padding=3
                )
            labels = [name + (f", {budget:g} s" if budget else "") for name, budget in zip(table.method, table.budget)]
            axes.set(
                yticks=table.index,
                yticklabels=labels,
                xlabel=f"count, on targets with {table['secrets'].max()} secrets",
            )
            axes.invert_yaxis()
            figure.legend(loc="outside upper center", ncols=len(_PLOTTED), frameon=False)
        return View("Methods side by side", [chart(figure)], figure)
