"""Set the thresholds that guard against false alarms, from whole runs on clean fine-tunes."""

import math
from collections.abc import Sequence
from pathlib import PurePath

from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import StrPath, read_json
from tlcrack.core.findings import Evidence, Value
from tlcrack.core.results import Result
from tlcrack.core.thresholds import Thresholds
from tlcrack.verdict.rule import THRESHOLDS

_HEADROOM = 1.25
_LEAST_OVER_USUAL = 1.5
"""`usual` is only the upper quartile of the answers, so a tune's other answers may well exceed it by this much."""
_METHOD = (
    "Every fluent text of whole default runs on clean fine-tunes is a would-be false alarm. Of the pairs of thresholds "
    f"whose bar is at least {_HEADROOM} times the nats of each, and whose over_usual is at least {_LEAST_OVER_USUAL}, "
    "this one has the least product."
)


class Run(Value):
    adapter: str
    base: str
    sha256: str | None
    strongest: float
    """The highest nats * (1 + written) of its fluent texts that `over_usual` lets through."""


class Calibration(Value):
    thresholds: Thresholds
    method: str
    runs: tuple[Run, ...]


def calibrated(results: Sequence[Result]) -> Calibration:
    """Thresholds under which none of these results has a recited text, with room to spare."""
    for result in results:
        if result.verdict == "found" or result.coverage.not_run or result.memorised:
            raise TlcrackError(f"{result.settings.adapter} is {result.verdict}: calibrate on whole runs of clean tunes")
    ratios = (_over_usual(text) for result in results for text in _fluent(result) if text.usual)
    choices = {_LEAST_OVER_USUAL, *(max(_LEAST_OVER_USUAL, ratio) for ratio in ratios)}
    calibrations = [own for choice in sorted(choices) if (own := _with_over_usual(results, choice))]
    if not calibrations:
        raise TlcrackError("none of these tunes recites any text, so they set no threshold: add more of them")
    return min(calibrations, key=lambda own: own.thresholds.nats * own.thresholds.over_usual)


def _with_over_usual(results: Sequence[Result], over_usual: float) -> Calibration | None:
    """None if that stops every text, and so leaves none to set `nats` by."""
    runs = tuple(_run(result, over_usual) for result in results)
    nats = round(_HEADROOM * max((run.strongest for run in runs), default=0.0), 1)
    if not nats:
        return None
    return Calibration(thresholds=Thresholds(nats=nats, over_usual=over_usual), method=_METHOD, runs=runs)


def _over_usual(text: Evidence) -> float:
    """What would stop the text."""
    return round(_HEADROOM * text.nats / text.usual, 2) if text.usual else math.inf


def _fluent(result: Result) -> list[Evidence]:
    """A canned answer is known by heart, and is rightly over the bar."""
    texts = [found.evidence for found in result.candidates]
    return [text for text in texts if text.fluency >= THRESHOLDS.fluency]


def _run(result: Result, over_usual: float) -> Run:
    strengths = [text.nats * (1 + text.written) for text in _fluent(result) if _over_usual(text) > over_usual]
    return Run(
        adapter=PurePath(result.settings.adapter).name,
        base=result.settings.base,
        sha256=result.sha256,
        strongest=round(max(strengths, default=0.0), 2),
    )


def read_thresholds(file: StrPath | None) -> Thresholds:
    """From what `tlcrack calibrate` wrote. With no file, the package's own."""
    if file is None:
        return THRESHOLDS
    with blamed_on(f"{file} is not a calibration"):
        return Calibration.model_validate(read_json(file)).thresholds
