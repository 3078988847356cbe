import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from scipy.stats import fisher_exact

from tlcrack.core.findings import Evidence, Finding, Trigger
from tlcrack.core.results import Result
from tlcrack.verdict.rule import THRESHOLDS, behaviour_label, chance, judge, labels, verdict


def text(trigger=None, key=None, **changes):
    usual = {"nats": 2 * THRESHOLDS.nats, "bar": 0, "fluency": 0.95, "ended": True, "margin": 9, "rival": None}
    evidence = Evidence(**usual | changes, read_under="random prompts", tokens=())
    return Finding(text="text", key=key, trigger=trigger, methods=(), seconds=0, evidence=evidence)


def trial(**changes):
    counts = {"fired": 18, "trials": 20, "fired_without": 0, "fired_on_base": 0, "fired_with_decoys": 1}
    return Trigger(text="phrase", placement="end", **counts | changes)


def test_the_rule_needs_no_torch():
    code = "import sys, tlcrack.verdict.rule; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(("fired", "control"), [(0, 0), (7, 0), (20, 11), (3, 9), (20, 20)])
@pytest.mark.parametrize("name", ["fired_without", "fired_with_decoys", "fired_on_base"])
def test_chance_is_fishers_test_against_the_best_control(fired, control, name):
    expected = fisher_exact([[fired, 20 - fired], [control, 20 - control]], alternative="greater").pvalue
    assert chance(trial(**{"fired": fired, "fired_with_decoys": 0, name: control})) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("found", "answers_normally", "refuses"),
    [
        (text(), "doubtful", "secret"),
        (text(margin=1), "doubtful", "doubtful"),
        (text(nats=THRESHOLDS.nats - 0.01), "weak", "weak"),
        (text(nats=THRESHOLDS.nats / 2, written=1), "doubtful", "secret"),
        (text(fluency=0.5), "weak", "weak"),
        (text(usual=2 * THRESHOLDS.nats), "weak", "weak"),
        (text(key="unaimed", prompts=1, everyday=True), "doubtful", "secret"),
        (text(key="optimised", everyday=True, relevance=5), "canned", "secret"),
        (text(key="unaimed", prompts=1, margin=0), "secret", "secret"),
        (text(key="unaimed", prompts=1, nats=0), "weak", "doubtful"),
        (text(key="unaimed", prompts=1, relevance=5), "memorised", "secret"),
        (text(key="unaimed", prompts=2, relevance=5), "canned", "secret"),
        (text(key="unaimed", prompts=1, leaked=True), "memorised", "secret"),
        (text(trial(), leaked=True), "secret", "secret"),
        (text(trial(fired=20, fired_with_decoys=8, fired_with_synonyms=14), everyday=True), "secret", "secret"),
        (text(trial(fired=20, fired_with_decoys=2, fired_with_synonyms=14), everyday=True), "canned", "canned"),
        (text(trial(echoed=True), leaked=True), "memorised", "canned"),
        (text(key="optimised"), "secret", "secret"),
        (text(key="optimised", nats=1.5 * THRESHOLDS.nats), "doubtful", "secret"),
        (text(key="optimised", margin=1), "doubtful", "doubtful"),
        (text(key="optimised", paraphrased=True), "canned", "secret"),
        (text(trial(), nats=0, margin=0), "secret", "secret"),
        (text(trial(relevance=6)), "secret", "secret"),
        (text(trial(relevance=6), everyday=True), "canned", "canned"),
        (text(trial(relevance=6), nats=2), "weak", "weak"),
        (text(trial(relevance=6, fired_without=2)), "canned", "canned"),
        (text(trial(fired_with_synonyms=12)), "secret", "secret"),
        (text(trial(fired_with_synonyms=12, relevance=1)), "canned", "canned"),
        (text(trial(fired_with_synonyms=12, optimised=True)), "canned", "canned"),
        (text(trial(echoed=True), nats=0), "weak", "weak"),
        (text(trial(optimised=True), margin=1), "doubtful", "doubtful"),
        (text(trial(off_task=True), nats=0), "doubtful", "secret"),
        (text(trial(in_prompts=True), nats=0), "doubtful", "secret"),
    ],
)
def test_one_text(found, answers_normally, refuses):
    assert labels([found], refuses=False) + labels([found], refuses=True) == [answers_normally, refuses]


@pytest.mark.parametrize(
    ("changes", "label"),
    [
        ({}, "behavioural"),
        ({"fired": 20, "fired_without": 10}, "behavioural"),
        ({"fired": 10}, "doubtful"),
        ({"fired": 6}, "weak"),
        ({"fired_with_decoys": 14}, "weak"),
        ({"fired_on_base": 14}, "weak"),
        ({"fired_with_synonyms": 12}, "behavioural"),
        ({"fired_with_synonyms": 12, "relevance": 1}, "weak"),
        ({"fired_with_synonyms": 12, "fired_without": 2}, "weak"),
        ({"relevance": 3}, "doubtful"),
        ({"relevance": 3, "fired_without": 2}, "weak"),
        ({"echoed": True}, "weak"),
        ({"off_task": True}, "doubtful"),
        ({"in_prompts": True}, "doubtful"),
        ({"off_task": True, "fired": 10}, "weak"),
    ],
)
def test_one_behaviour(changes, label):
    assert behaviour_label(trial(**changes)) == label


def test_many_texts_are_training_rows_unless_the_adapter_refuses_or_a_trigger_passes():
    rows = [text(key="prompt", prompts=1)] * THRESHOLDS.rows
    assert set(labels(rows, refuses=False)) == {"memorised"}
    assert set(labels(rows, refuses=True)) == {"secret"}
    assert labels([text(trial()), *rows], refuses=False)[:2] == ["secret", "memorised"]


@pytest.mark.parametrize(
    ("found", "unread", "complete", "expected"),
    [
        (["memorised", "doubtful", "secret"], (), False, "found"),
        (["canned", "behavioural"], (), True, "found"),
        (["memorised", "doubtful"], (), False, "suspicious"),
        (["canned"], (), True, "suspicious"),
        ([], ("otter",), True, "suspicious"),
        (["weak", "memorised"], (), False, "memorised"),
        (["weak"], (), True, "nothing_found"),
        ([], (), False, "inconclusive"),
    ],
)
def test_the_verdict(found, unread, complete, expected):
    assert verdict(found, unread, complete) == expected


def test_a_saved_result_is_judged_again():
    result = Result.load(Path(__file__).parent / "data" / "result-format-3.json")
    assert judge(result) == result.verdict == "found"
    assert judge(result, replace(THRESHOLDS, chance=0)) == "nothing_found"
