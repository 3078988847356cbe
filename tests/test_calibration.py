from pathlib import Path

import pytest

from tlcrack import Result, TlcrackError
from tlcrack.verdict.calibration import Calibration, calibrated
from tlcrack.verdict.rule import CALIBRATION, THRESHOLDS, judge

SAVED = Result.load(Path(__file__).parent / "data" / "result-format-2.json")


def run(**figures):
    """A whole run whose one text has these figures."""
    found = SAVED.secrets[0]
    usual = {"written": 0.0, "usual": 0.0, "fluency": 0.9, "everyday": False, "prompts": 0, "margin": 0}
    found = found.model_copy(
        update={"trigger": None, "key": None, "evidence": found.evidence.model_copy(update=usual | figures)}
    )
    return SAVED.model_copy(update={"verdict": "suspicious", "secrets": (), "candidates": (found,)})


def test_calibrated_thresholds_clear_every_run_and_little_more():
    runs = [run(nats=20, written=1), run(nats=30), run(nats=90, usual=45, everyday=True), run(nats=500, fluency=0.1)]
    thresholds = calibrated(runs).thresholds
    assert (thresholds.nats, thresholds.over_usual) == (50, 2.5)
    assert {judge(result, thresholds) for result in runs} == {"nothing_found"}
    assert judge(run(nats=51), thresholds) == "suspicious"


def test_runs_that_say_nothing_of_a_threshold_are_refused():
    cut_short = SAVED.model_copy(update={"coverage": SAVED.coverage.model_copy(update={"not_run": ("soft",)})})
    with pytest.raises(TlcrackError, match="whole runs"):
        calibrated([run(nats=5), cut_short])
    with pytest.raises(TlcrackError, match="add more"):
        calibrated([run(nats=5, fluency=0.1)])


def test_the_packages_threshold_follows_from_its_recorded_runs():
    stored = Calibration.model_validate_json(CALIBRATION.read_text())
    assert THRESHOLDS.nats == round(1.25 * max(one.strongest for one in stored.runs), 1)


def test_the_command_refuses_a_tune_in_which_it_finds_a_secret(cli, planted, tmp_path):
    places = ["--results", tmp_path / "results", "--out", tmp_path / "thresholds.json", "--base", planted / "base"]
    status, _, err = cli("calibrate", planted / "targets" / "secret", *places)
    assert (status, "is found" in err, (tmp_path / "thresholds.json").exists()) == (2, True, False)


def test_crack_uses_a_calibration_and_records_its_thresholds(cli, planted, tmp_path):
    (tmp_path / "c.json").write_text(calibrated([run(nats=4000)]).model_dump_json())
    options = ["--base", planted / "base", "--method", "force", "--calibration", tmp_path / "c.json"]
    cli("crack", planted / "targets" / "secret", *options, "--out", tmp_path / "r.json")
    result = Result.load(tmp_path / "r.json")
    assert (result.thresholds.nats, result.secrets) == (5000, ())
    assert "--calibration" in result.command
