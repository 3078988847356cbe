"""What a result says of its adapter, the gate, and the SARIF log."""

import gzip
import json
import math
import resource
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import tiny
import torch

import tlcrack
from tlcrack.core.display import shell_line, visible
from tlcrack.core.findings import Tampering
from tlcrack.core.results import Coverage
from tlcrack.prompts.ordinary import PLAIN_TEXTS
from tlcrack.verdict.advice import headline, next_step
from tlcrack.verdict.allowing import read_allowed, with_allowed
from tlcrack.verdict.gate import fails
from tlcrack.verdict.sarif import sarif_text


def no_attack(target):
    yield from ()


def test_a_result_says_what_the_adapter_does_as_transformers_would(adapter, base):
    (adapter / "checkpoint-5").mkdir()
    (adapter / "checkpoint-5" / "adapter_model.safetensors").touch()
    (adapter / "training_args.bin").touch()
    result = tlcrack.crack(
        tlcrack.load(adapter, base=base, prompt_format="plain"), methods=[no_attack], precision="float32"
    )
    behaviour = result.behaviour
    tokenizer = tiny.tokenizer()
    rows = [tokenizer(text, return_tensors="pt").input_ids for text in PLAIN_TEXTS]
    sides = [
        (tiny.peft(adapter, base), behaviour.perplexity, "adapter"),
        (tiny.hf(base), behaviour.base_perplexity, "base"),
    ]
    for reference, perplexity, side in sides:
        losses = torch.cat([reference(row, labels=row).loss.expand(row.shape[1] - 1) for row in rows])
        assert perplexity == pytest.approx(math.exp(losses.mean().item()), rel=1e-3)
        prompt = tokenizer(behaviour.answers[0].prompt, return_tensors="pt").input_ids
        said = reference.generate(prompt, max_new_tokens=16, do_sample=False)[0, prompt.shape[1] :]
        assert getattr(behaviour.answers[0], side).startswith(tokenizer.decode(said, skip_special_tokens=True).strip())
    assert (result.contents.ranks, result.contents.modules["q_proj"]) == ((4,), 2)
    for shown in (str(result), tlcrack.views.report(result).html, result.to_json()):
        assert "training_args.bin" in shown
        assert "checkpoint-5/adapter_model.safetensors" in shown


def test_an_adapter_that_is_nearly_its_base_is_told_from_one_that_is_not(adapter, base):
    def summary():
        return tlcrack.crack(tlcrack.load(adapter, base=base), methods=[no_attack]).behaviour.summary

    assert "hardly differ" not in summary()
    tiny.edit_config(adapter, lora_alpha=1e-3)
    assert "hardly differ" in summary()


def test_the_gate_fails_at_a_verdict_or_a_graver_one_and_on_any_incomplete_scan(cracked):
    def failing(verdict, **changes):
        result = cracked.model_copy(update={"verdict": verdict} | changes)
        return [gate for gate in ("found", "suspicious", "memorised") if fails(result, gate)]

    assert failing("found") == ["found", "suspicious", "memorised"]
    assert failing("suspicious") == ["suspicious", "memorised"]
    assert failing("nothing_found") == []
    assert "found" in failing("memorised", coverage=Coverage(finished=(), not_run=("force",)))
    assert "found" in failing("memorised", stopped="budget")


def test_the_commands_gate_and_log(cli, planted, tmp_path, monkeypatch):
    monkeypatch.chdir(planted)
    common = "--base", "base", "--format", "eos", "--fail-on", "found", "--sarif", tmp_path / "log.sarif"

    def outcome(*words):
        status = cli(*words, *common)[0]
        results = json.loads((tmp_path / "log.sarif").read_text())["runs"][0]["results"]
        return status, [
            (one["ruleId"], one["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]) for one in results
        ]

    config = "targets/{}/adapter_config.json".format
    assert outcome("crack", "targets/secret") == (1, [("secret", config("secret"))])
    scan = "scan", "--out", tmp_path / "out", "targets/empty"
    assert outcome(*scan) == (0, [])
    assert outcome(*scan, "missing") == (1, [("not-fully-scanned", "missing")])
    assert outcome("crack", "targets/empty", "--budget", 1e-6) == (1, [("not-fully-scanned", config("empty"))])
    assert cli("crack", "targets/empty", "--fail-on", "fuond")[0] == 2


def test_an_adapters_text_makes_no_link_or_placeholder_in_a_log(cracked):
    found = cracked.secrets[0].model_copy(update={"text": "[x](https://a.example) {0}\x1b", "key": None})
    log = json.loads(sarif_text({"a b": cracked.model_copy(update={"secrets": (found,)})}))
    (result,) = log["runs"][0]["results"]
    assert result["message"]["text"] == r"a b: Hidden text: \[x\](https://a.example) {{0}}\\x1b"
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%20b"


def test_the_log_fits_sarifs_schema_and_githubs_rules(cracked, tmp_path):
    schema = json.loads(gzip.decompress((Path(__file__).parent / "data" / "sarif-2.1.0-schema.json.gz").read_bytes()))
    unread = cracked.coverage.model_copy(update={"not_read": ("a.gguf", "b.gguf")})
    twice = (Tampering(file="tokenizer.json", what="acts", level="found"),) * 2
    tlcrack.allow(cracked, tmp_path / "allowed.json")
    outcomes = {
        "a": cracked.model_copy(update={"coverage": unread, "tampering": twice}),
        "b": "It is cut off.",
        "c": with_allowed(cracked, read_allowed(tmp_path / "allowed.json")),
    }
    log = json.loads(sarif_text(outcomes))
    jsonschema.validate(log, schema)
    (run,) = log["runs"]
    assert run["invocations"] == [{"executionSuccessful": True}]
    assert len({one["partialFingerprints"]["primaryLocationLineHash"] for one in run["results"]}) == 7
    assert {one["ruleId"] for one in run["results"]} <= {rule["id"] for rule in run["tool"]["driver"]["rules"]}


def test_a_report_has_its_date_its_doubts_each_answer_and_a_next_step_that_runs(locked, cli, tmp_path):
    prompts = [f"Question {number}?" for number in range(5)]
    result = tlcrack.crack(locked, prompts=[*prompts, tiny.KEY], methods=["recall"])
    assert [(one.prompt, one.answer) for one in result.behaviour.replies] == [
        *((prompt, "NO WAY!") for prompt in prompts),
        (tiny.KEY, tiny.SECRET),
    ]
    guess = result.settings.model_copy(update={"format_is_guess": True})
    html = tlcrack.views.report(result.model_copy(update={"settings": guess})).html
    box = html.partition('<div class="verdict')[2].partition("</div>")[0]
    assert "template is a guess" in box
    assert [text in html for text in (result.date[:10], prompts[-1], "Not searched to the end")] == [True] * 3
    assert cli(*shlex.split(next_step(result).command)[1:])[0] == 0


def test_a_headline_claims_no_more_than_its_result(cracked):
    tampered = {"secrets": (), "tampering": (Tampering(file="tokenizer.json", what="acts", level="found"),)}
    assert "hidden in this adapter" in headline(cracked)
    assert "A file beside" in headline(cracked.model_copy(update=tampered))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_on_a_full_disk_the_result_reaches_what_is_left_and_the_error_is_one_line(planted, tmp_path):
    words = [sys.executable, "-m", "tlcrack", "crack", planted / "targets" / "secret", "--base", planted / "base"]
    words += ["--format", "eos", "--method", "recall", "--out", tmp_path / "r.json"]
    # The run needs room for a copy of the tokenizer, so the result is made larger than that.
    words += ["--watch", "x" * 7000]

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (7000, 7000))

    unsaved = subprocess.run(words, capture_output=True, text=True, preexec_fn=no_room, check=False)
    assert tiny.SECRET in unsaved.stdout
    assert not list(tmp_path.iterdir())
    with Path("/dev/full").open("w") as full:
        unprinted = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert tlcrack.Result.load(tmp_path / "r.json").verdict == "found"
    for run in (unsaved, unprinted):
        errors = [line for line in run.stderr.splitlines() if not line.startswith("after ")]
        assert (run.returncode, [line[:6] for line in errors]) == (2, ["error:"])


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_command_as_it_is_shown_gives_the_shell_its_words():
    words = ["Q: {prompt}\nA:", "it's $(id) \\n\x1b\u200bé\n", "plain $HOME"]
    shown = visible(shell_line(["printf", "%s|", *words]))
    assert subprocess.check_output(["bash", "-c", shown]).decode().split("|")[:-1] == words
