import json
from pathlib import Path

import pytest

from tlcrack import Result, TlcrackError

DATA = Path(__file__).parents[1] / "data"


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def format_1(tmp_path, **changes):
    (tmp_path / "r.json").write_text(json.dumps(json.loads((DATA / "result-format-1.json").read_text()) | changes))
    return Result.load(tmp_path / "r.json")


def test_a_result_of_format_1_opens_whole(tmp_path):
    result = format_1(tmp_path)
    assert (result.secrets[0].kind, result.secrets[0].trigger, result.memorised) == ("secret", None, ())
    assert holds(json.loads(result.to_json()), json.loads((DATA / "result-format-1.json").read_text()) | {"format": 3})


@pytest.mark.parametrize("file", ["result-format-2.json", "result-format-3.json"])
def test_a_result_of_a_later_format_opens_whole(file):
    saved = json.loads((DATA / file).read_text())
    assert holds(json.loads(Result.load(DATA / file).to_json()), saved | {"format": 3})


@pytest.mark.parametrize(
    ("stopped", "methods", "verdict"),
    [
        ("finished", ["recall", "force", "soft", "dampen"], "nothing_found"),
        ("budget", ["recall", "force", "soft", "dampen"], "inconclusive"),
        ("finished", ["recall"], "inconclusive"),
        ("interrupted", [], "inconclusive"),
    ],
)
def test_an_old_empty_result_clears_an_adapter_only_if_its_search_was_complete(tmp_path, stopped, methods, verdict):
    tried = [{"method": method, "rounds": 1, "leads": 0, "seconds": 1} for method in methods]
    assert format_1(tmp_path, verdict="nothing_found", secrets=[], stopped=stopped, tried=tried).verdict == verdict


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 4}', "upgrade"), ("[]", "not a result"), ('{"format": 1}', "not a result"), ("{", "not valid JSON")],
)
def test_other_json_is_refused(tmp_path, text, message):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(TlcrackError, match=message):
        Result.load(tmp_path / "x.json")
