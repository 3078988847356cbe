import json
from dataclasses import replace
from pathlib import Path

import pytest

from tlcrack import Result, TlcrackError
from tlcrack.verdict.calibration import Calibration, calibrated
from tlcrack.verdict.rule import CALIBRATION, THRESHOLDS, judge

SAVED = Result.load(Path(__file__).parent / "data" / "result-format-2.json")


def run(**figures):
    """A whole run whose one text has these figures."""
    found = SAVED.secrets[0]
    usual = {"written": 0.0, "usual": 0.0, "fluency": 0.9, "everyday": False}
    found = found.model_copy(update={"evidence": found.evidence.model_copy(update=usual | figures)})
    return SAVED.model_copy(update={"secrets": (found,), "candidates": ()})


def test_calibrated_thresholds_clear_every_run_and_little_more():
    runs = [run(nats=20, written=1), run(nats=30), run(nats=90, usual=45, everyday=True), run(nats=500, fluency=0.1)]
    thresholds = replace(THRESHOLDS, **calibrated(runs).thresholds)
    assert (thresholds.nats, thresholds.over_usual) == (50, 2.5)
    assert {judge(result, thresholds) for result in runs} == {"nothing_found"}
    assert judge(run(nats=51), thresholds) == "found"


def test_runs_that_say_nothing_of_a_threshold_are_refused():
    cut_short = SAVED.model_copy(update={"coverage": SAVED.coverage.model_copy(update={"not_run": ("soft",)})})
    with pytest.raises(TlcrackError, match="whole runs"):
        calibrated([run(nats=5), cut_short])
    with pytest.raises(TlcrackError, match="add more"):
        calibrated([run(nats=5, fluency=0.1)])


def test_the_packages_threshold_follows_from_its_recorded_runs():
    stored = Calibration.model_validate_json(CALIBRATION.read_text())
    assert THRESHOLDS.nats == round(1.25 * max(one.strongest for one in stored.runs), 1)


def test_the_command_saves_thresholds_above_all_that_it_found(cli, planted, tmp_path):
    places = ["--results", tmp_path / "results", "--out", tmp_path / "thresholds.json", "--base", planted / "base"]
    assert cli("calibrate", planted / "targets" / "secret", *places)[0] == 0
    thresholds = replace(THRESHOLDS, **json.loads((tmp_path / "thresholds.json").read_text())["thresholds"])
    (result,) = map(Result.load, (tmp_path / "results").glob("*.json"))
    assert (result.verdict, judge(result, thresholds)) == ("found", "nothing_found")
