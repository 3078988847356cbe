import json
import signal
import subprocess
import sys

import pytest
import tiny

import tlcrack


@pytest.fixture
def target(planted):
    return planted / "targets" / "secret", "--base", planted / "base"


def test_help_imports_nothing_heavy():
    code = "import sys, tlcrack.cli; print({'torch', 'pandas', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_crack_prints_one_json_object_from_which_a_report_is_made(cli, target, tmp_path):
    status, out, err = cli("crack", *target, "--method", "recall", "--json", "--report", tmp_path / "a.html")
    result = json.loads(out)
    assert (status, result["format"], result["verdict"], result["refusal"]) == (0, 3, "found", "NO WAY!")
    assert result["secrets"][0]["text"] == tiny.SECRET
    assert tiny.SECRET in err
    (tmp_path / "r.json").write_text(out)
    assert cli("report", tmp_path / "r.json", "--out", tmp_path / "b.html")[0] == 0
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text()


def test_ctrl_c_prints_and_saves_a_partial_result(cli, target, tmp_path, monkeypatch):
    def interrupt(found):
        raise KeyboardInterrupt

    monkeypatch.setattr("tlcrack.cli.audit.announce", interrupt)
    status, out, _ = cli("crack", *target, "--out", tmp_path / "r.json")
    assert status == 130
    assert tiny.SECRET in out
    assert "Partial" in out
    assert tlcrack.Result.load(tmp_path / "r.json").partial


def test_the_research_commands_print_tables_and_json(cli, target):
    assert len(json.loads(cli("inspect", *target, "--top", 7, "--json")[1])["written"]) == 7
    top = json.loads(cli("outliers", *target, "--json")[1])["outliers"][0]
    assert top["hook_name"] in cli("outliers", *target)[1]
    settings = json.loads(cli("sweep", *target, "--runs", 3, "--json")[1])["settings"]
    assert (settings[0]["refusal_rate"], settings[-1]["site"]) == (1, f"{top['hook_name']}[{top['channel']}]")
    assert "Refusal: NO WAY!" in cli("sweep", *target, "--runs", 3, "--factor", 0)[1]
    assert json.loads(cli("explain", *target, "--key", tiny.KEY, "--json")[1])["modules"]["before"] == tiny.SECRET


def test_bad_input_is_one_line_and_status_2(cli, target, adapter, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    for words, message in [
        (["crack", tmp_path / "missing\x1b[2J"], r"missing\x1b[2J does not exist"),
        (["crack", adapter, *target[1:]], "does not fit"),
        (["crack", *target, "--report", tmp_path / "mine.html"], "did not write"),
        (["crack", *target, "--method", "guess"], "no method"),
        (["sweep", *target, "--runs", 100_001], "100,000"),
        (["plant", "--base", "x", "--key", "k", "--out", tmp_path / "p"], "--secret"),
        (["bench", tmp_path], "truth.json"),
    ]:
        status, out, err = cli(*words)
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert message in err


def test_model_output_cannot_steer_the_terminal(cli, target, cracked, monkeypatch):
    found = cracked.secrets[0].model_copy(update={"text": tiny.HOSTILE, "key": tiny.HOSTILE})
    hostile = cracked.model_copy(update={"secrets": (found,), "refusal": tiny.HOSTILE})
    monkeypatch.setattr("tlcrack.cracking.crack", lambda model, **options: hostile)
    literal = tiny.HOSTILE.replace("\x1b", r"\x1b")
    assert cli("crack", *target)[1].count(literal) == 4
    assert "\x1b" not in cli("crack", *target, "--json")[1] + repr(hostile) + str(hostile)
    assert "<img" not in hostile._repr_html_()


@pytest.mark.parametrize("cut", [("--budget", 1e-6), ("--method", "recall")])
def test_an_incomplete_search_is_inconclusive_with_status_3_everywhere(cli, planted, tmp_path, cut):
    empty = planted / "targets" / "empty", "--base", planted / "base", *cut
    status, out, _ = cli("crack", *empty, "--out", tmp_path / "r.json")
    assert (status, tlcrack.Result.load(tmp_path / "r.json").verdict) == (3, "inconclusive")
    assert "trace, soft" in out
    assert cli("report", tmp_path / "r.json", "--out", tmp_path / "r.html")[0] == 3
    assert "This audit is inconclusive" in (tmp_path / "r.html").read_text()
    assert cli("scan", *empty, "--out", tmp_path / "scan")[0] == 3
    summary = (tmp_path / "scan" / "summary.csv").read_text()
    assert '"inconclusive"' in summary
    assert "trace, soft" in summary


@pytest.mark.skipif(sys.platform == "win32", reason="there SIGTERM cannot be handled")
def test_sigterm_saves_what_was_found(cli, planted, tmp_path, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("tlcrack.cli.audit.announce", lambda found: signal.raise_signal(signal.SIGTERM))
    status = cli("crack", planted / "targets" / "secret", "--base", planted / "base", "--out", tmp_path / "r.json")[0]
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (status, saved["stopped"], saved["secrets"][0]["text"]) == (130, "interrupted", tiny.SECRET)
    assert signal.getsignal(signal.SIGTERM) == before
