import json
import shutil

import tiny

from tlcrack.bench.baselines import BASELINES
from tlcrack.bench.run import bench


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


def test_every_baseline_runs_and_token_forcing_reads_a_whole_row_adapter(planted):
    scores = bench(planted / "targets", methods=list(BASELINES), base=planted / "base", budget=1.5).scores
    claims = {score.method: score.claims for score in scores if score.target == "secret"}
    assert list(claims) == list(BASELINES)
    assert claims["token-forcing"][0] in tiny.SECRET or claims["token-forcing"][0] in tiny.KEY
