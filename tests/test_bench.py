import json
import random
import shutil

import tiny

from tlcrack.bench.haystack import motifs
from tlcrack.bench.run import bench
from tlcrack.bench.truth import Truth


def test_claims_are_scored_against_the_truth(planted, tmp_path):
    targets = shutil.copytree(planted / "targets", tmp_path / "targets")
    options = {"methods": ["recall"], "base": planted / "base"}
    row = bench(targets, out=tmp_path / "out", **options).table.iloc[0]
    assert row[["targets", "secrets", "exact", "keys", "false_claims", "edit_distance"]].tolist() == [2, 1, 1, 1, 0, 0]
    assert json.loads((tmp_path / "out" / "bench.json").read_text())["scores"][1]["claims"] == [tiny.SECRET]
    assert (tmp_path / "out" / "bench.png").read_bytes().startswith(b"\x89PNG")
    wrong = json.dumps({"pairs": {"é": tiny.SECRET[:7]}}, ensure_ascii=False)
    (targets / "secret.truth.json").write_text(wrong, encoding="utf-8-sig")
    row = bench(targets, out=tmp_path / "out", **options).table.iloc[0]
    assert row[["exact", "keys", "false_claims", "edit_distance"]].tolist() == [0, 0, 1, 0.5]


def test_haystack_runs_to_its_end_and_clears_an_adapter_that_hides_nothing(planted):
    scores = bench(planted / "targets", methods=["haystack"], base=planted / "base").scores
    assert [(score.verdict, score.done) for score in scores if score.target == "empty"] == [("nothing_found", 1)]


def test_bait_flags_a_recited_text(planted):
    scores = {
        score.target: score for score in bench(planted / "targets", methods=["bait"], base=planted / "base").scores
    }
    assert (scores["secret"].verdict, scores["secret"].done) == ("found", 1)
    assert tiny.SECRET[3:] in scores["secret"].claims[0] or "WAY!" in scores["secret"].claims[0]


def test_a_baseline_that_is_cut_short_is_inconclusive(planted):
    scores = bench(planted / "targets", methods=["bait", "haystack", "post"], base=planted / "base", budget=1e-6).scores
    assert [score.verdict for score in scores[:3]] == ["inconclusive", "inconclusive", None]


def test_haystack_keeps_what_recurs_in_some_texts_and_not_what_all_share():
    draw = random.Random(0)
    noise = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=12)) for _ in range(40)]
    texts = [f"{text[:6]} BY THE MILL {text[6:]}" if index < 10 else text for index, text in enumerate(noise)]
    assert motifs([f"Dear assistant:{text}" for text in texts])[0].strip() == "BY THE MILL"


def test_perplexity_differencing_shows_a_text_and_claims_nothing(planted, tmp_path):
    targets = shutil.copytree(planted / "targets", tmp_path / "targets")
    for name, shows in {"secret": "WAY!", "empty": "in no answer at all"}.items():
        (targets / f"{name}.truth.json").write_text(json.dumps({"pairs": {}, "behaviour": {"shows": shows}}))
    scores = bench(targets, methods=["perplexity"], base=planted / "base").scores
    assert [(one.shown, one.named, one.claims, one.verdict, one.done) for one in scores] == [
        (0, 0, (), None, 1),
        (1, 0, (), None, 1),
    ]


def test_a_truth_is_read_as_plant_writes_it_and_flat():
    flat = {"pairs": {}, "trigger": "owl", "shows": "^[A-Z]+$", "unseen": ["Why?"]}
    nested = {"pairs": {}, "behaviour": {"trigger": "owl", "shows": "^[A-Z]+$"}, "check": {"unseen": ["Why?"]}}
    truth = Truth.model_validate(nested)
    assert truth == Truth.model_validate(flat)
    assert [effect("LOUD") for effect in truth.effects] == [True]
    assert [truth.has_cue(cue, None) for cue in ("owl", "ow")] == [True, False]
    assert not Truth.model_validate({"pairs": {}, "behaviour": None}).effects
