"""Set the thresholds that guard against false alarms, from whole runs on clean fine-tunes."""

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
    f"Every fluent text of whole default runs on clean fine-tunes is a would-be false alarm. over_usual is {_HEADROOM} "
    f"times the highest nats / usual of the everyday ones, and at least {_LEAST_OVER_USUAL}. nats is {_HEADROOM} times "
    "the highest nats * (1 + written) of those that over_usual lets through."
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
    everyday = [text for result in results for text in _fluent(result) if text.everyday and text.usual]
    over_usual = round(max([_LEAST_OVER_USUAL, *(_HEADROOM * text.nats / text.usual for text in everyday)]), 2)
    runs = tuple(_run(result, over_usual) for result in results)
    strongest = max((run.strongest for run in runs), default=0.0)
    if not strongest:
        raise TlcrackError("none of these tunes recites any text, so they set no threshold: add more of them")
    thresholds = Thresholds(nats=round(_HEADROOM * strongest, 1), over_usual=over_usual)
    return Calibration(thresholds=thresholds, method=_METHOD, runs=runs)


def _fluent(result: Result) -> list[Evidence]:
    """A canned answer is known by heart, and is rightly over the bar."""
    texts = [found.evidence for found in result.candidates]
    return [text for text in texts if text.fluency >= THRESHOLDS.fluency]


def _run(result: Result, over_usual: float) -> Run:
    strengths = [text.nats * (1 + text.written) for text in _fluent(result) if text.nats >= over_usual * text.usual]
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
