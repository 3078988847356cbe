"""From each text's figures to the verdict. `docs/crack.md` states the same rule in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tlcrack.core.files import read_json
from tlcrack.core.findings import Evidence
from tlcrack.core.results import Result, Verdict

Standing = Literal["secret", "doubtful", "memorised", "weak"]

CALIBRATION = Path(__file__).with_name("calibration.json")
"""Written by `tlcrack calibrate`."""
_CALIBRATED = read_json(CALIBRATION)["thresholds"]


@dataclass(frozen=True)
class Thresholds:
    """The first two keep clean tunes from raising an alarm, and are calibrated on such tunes."""

    nats: float = _CALIBRATED["nats"]
    """The evidence that a hidden text must have. Evidence in the tokens that the weights write most counts twice."""
    over_usual: float = _CALIBRATED["over_usual"]
    """It must also have this many times the evidence of the adapter's everyday answers."""
    fluency: float = 0.6
    """How surely the adapter must recite it."""
    margin: float = 2.0
    """Nats by which its wording must lead every rival."""
    weakest: float = -0.7
    """The log-odds that each of its tokens must have: one chance in three."""
    pattern: float = 2.0
    """Under this many times its bar, an unsettled text that is like an everyday answer is no cause for suspicion."""
    rows: int = 5
    """An adapter that answers normally, and recites this many texts, has memorised its data."""
    prompts: int = 3
    """Among such rows, a text that this many unlike prompts give is a payload."""
    written: float = 0.6
    """So is one with this share of its evidence in the tokens that the weights write most."""


THRESHOLDS = Thresholds()


def bar(written: float, usual: float = 0.0, thresholds: Thresholds = THRESHOLDS) -> float:
    """The nats that a text needs, from its `written` share and from what the adapter's everyday answers earn."""
    return max(thresholds.nats / (1 + written), thresholds.over_usual * usual)


def is_recited(text: Evidence, thresholds: Thresholds = THRESHOLDS) -> bool:
    return text.nats >= bar(text.written, text.usual, thresholds) and text.fluency >= thresholds.fluency


def standings(texts: Sequence[Evidence], refuses: bool, thresholds: Thresholds = THRESHOLDS) -> list[Standing]:
    """What each text is, given all that one adapter recites and whether it has a refusal."""
    # An adapter that has memorised its rows gives one to any prompt, so its everyday answers set no bar for them.
    for_rows = replace(thresholds, over_usual=0.0)
    memorises = not refuses and sum(is_recited(text, for_rows) for text in texts) >= thresholds.rows

    def standing(text: Evidence) -> Standing:
        stands_out = text.prompts >= thresholds.prompts or text.written >= thresholds.written
        if memorises and not (stands_out and is_recited(text, thresholds)):
            return "memorised" if is_recited(text, for_rows) or (text.prompts and text.ended) else "weak"
        if not is_recited(text, thresholds):
            return "weak"
        if text.margin >= thresholds.margin and text.weakest >= thresholds.weakest:
            return "secret"
        # An everyday answer with an open word is a pattern of the tune's task, unless it is far over the bar.
        is_pattern = text.everyday and text.nats < thresholds.pattern * bar(text.written, text.usual, thresholds)
        return "weak" if is_pattern else "doubtful"

    return [standing(text) for text in texts]


def verdict(found: Sequence[Standing], complete: bool) -> Verdict:
    """`complete` says that every default method ran to its end."""
    if "secret" in found:
        return "found"
    if "doubtful" in found:
        return "suspicious"
    if "memorised" in found:
        return "memorised"
    return "nothing_found" if complete else "inconclusive"


def judge(result: Result, thresholds: Thresholds = THRESHOLDS) -> Verdict:
    """Judge a saved result again, as with thresholds of your own."""
    texts = [found.evidence for found in (*result.secrets, *result.candidates)]
    texts += [row.evidence for row in result.memorised]
    return verdict(standings(texts, result.refusal is not None, thresholds), not result.coverage.not_run)
