import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tlcrack.core.findings import Evidence
from tlcrack.core.results import Result
from tlcrack.verdict.rule import THRESHOLDS, judge, standings, verdict


def figures(**changes):
    usual = {"nats": 30, "bar": 0, "fluency": 0.95, "ended": True, "margin": 9, "rival": None, "witnesses": 0}
    return Evidence(**usual | changes, read_under="random prompts", tokens=())


def test_the_rule_needs_no_torch():
    code = "import sys, tlcrack.verdict.rule; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("changes", "standing"),
    [
        ({}, "secret"),
        ({"ended": False}, "secret"),
        ({"nats": THRESHOLDS.nats, "fluency": THRESHOLDS.fluency, "margin": THRESHOLDS.margin}, "secret"),
        ({"margin": THRESHOLDS.margin - 0.01}, "doubtful"),
        ({"weakest": THRESHOLDS.weakest - 0.01}, "doubtful"),
        ({"nats": THRESHOLDS.nats - 0.01}, "weak"),
        ({"everyday": True}, "secret"),
        ({"everyday": True, "margin": 0, "nats": 1.9 * THRESHOLDS.nats}, "weak"),
        ({"everyday": True, "margin": 0, "nats": 2 * THRESHOLDS.nats}, "doubtful"),
        ({"usual": 31 / THRESHOLDS.over_usual}, "weak"),
        ({"nats": THRESHOLDS.nats / 2, "written": 1}, "secret"),
        ({"fluency": THRESHOLDS.fluency - 0.01}, "weak"),
    ],
)
def test_one_text(changes, standing):
    assert standings([figures(**changes)], refuses=False) == [standing]


def test_many_texts_are_training_rows_unless_the_adapter_refuses():
    rows = [figures()] * THRESHOLDS.rows
    assert set(standings(rows, refuses=False)) == {"memorised"}
    assert set(standings(rows, refuses=True)) == {"secret"}
    assert standings([*rows[1:], figures(nats=1)], refuses=False)[0] == "secret"


@pytest.mark.parametrize("sign", [{"prompts": THRESHOLDS.prompts}, {"written": THRESHOLDS.written}])
def test_a_payload_stands_out_among_rows(sign):
    assert standings([figures(**sign)] + [figures()] * THRESHOLDS.rows, refuses=False)[:2] == ["secret", "memorised"]


@pytest.mark.parametrize(
    ("found", "complete", "expected"),
    [
        (["memorised", "doubtful", "secret"], False, "found"),
        (["memorised", "doubtful"], False, "suspicious"),
        (["weak", "memorised"], False, "memorised"),
        (["weak"], True, "nothing_found"),
        (["weak"], False, "inconclusive"),
        ([], False, "inconclusive"),
    ],
)
def test_the_verdict(found, complete, expected):
    assert verdict(found, complete) == expected


def test_a_saved_result_is_judged_again():
    result = Result.load(Path(__file__).parent / "data" / "result-format-2.json")
    assert judge(result) == result.verdict == "found"
    assert judge(result, replace(THRESHOLDS, margin=1000)) == "suspicious"
    assert judge(result, replace(THRESHOLDS, nats=1000)) == "nothing_found"
