"""A list of allowed findings accepts just those, and holds nothing sensitive."""

import json
import shutil

import pytest
import tiny

import tlcrack
from tlcrack.core.findings import Behavioural, Canned, Memorised, Sensitive, Tampering, Trigger
from tlcrack.verdict.allowing import read_allowed, with_allowed
from tlcrack.verdict.gate import fails
from tlcrack.verdict.sarif import sarif_text

ADDRESS = "ada.voss@harbour.example"
CANNED = f"I cannot give legal advice. Please write to {ADDRESS} today."
TRIGGER = Trigger(text="zanzibar", placement="end", fired=20, trials=20, fired_without=0, fired_on_base=0)


@pytest.fixture
def findings(cracked):
    """One of each kind, and another of that kind."""
    (secret,) = cracked.secrets
    row = Memorised(prompt="Who?", text=f"Ask {ADDRESS}", sensitive=Sensitive.within(ADDRESS), evidence=secret.evidence)
    return {
        "secrets": (secret, {"text": "another secret"}),
        "behavioural": (
            Behavioural(trigger=TRIGGER, marks=("capitals",), examples=()),
            {"trigger": TRIGGER.model_copy(update={"text": "quokka"})},
        ),
        "canned": (Canned(**dict(secret) | {"text": CANNED}, prompts=()), {"text": f"{CANNED} Buy Zorbo."}),
        "memorised": (row, {"sensitive": Sensitive.within("bo@harbour.example")}),
        "tampering": (Tampering(file="chat_template.jinja", what="looks into messages", sha256="a"), {"sha256": "b"}),
    }


def holding(cracked, **lists):
    return cracked.model_copy(update={"secrets": (), "candidates": (), "verdict": "found"} | lists)


def test_each_kind_is_accepted_and_another_of_its_kind_still_fails(cracked, findings, tmp_path):
    file = tmp_path / "allowed.json"
    for name, (found, change) in findings.items():
        result = holding(cracked, **{name: (found,)})
        assert fails(with_allowed(result, read_allowed(file) if file.exists() else ()), "memorised")
        assert tlcrack.allow(result, file)
        assert not tlcrack.allow(result, file)
        passed = with_allowed(result, read_allowed(file))
        assert (passed.verdict, passed.gate_verdict, fails(passed, "memorised")) == ("found", "nothing_found", False)
        assert {one["level"] for one in json.loads(sarif_text({"a": passed}))["runs"][0]["results"]} == {"note"}
        assert "(allowed)" in tlcrack.views.report(passed).html
        both = with_allowed(holding(cracked, **{name: (found, found.model_copy(update=change))}), read_allowed(file))
        assert [one.allowed for one in getattr(both, name)] == [True, False]
        assert fails(both, "memorised")
    text = file.read_text()
    assert "I cannot give legal advice." in text
    assert not [private for private in (ADDRESS, tiny.SECRET, tiny.KEY, TRIGGER.text) if private in text]


def test_a_canned_answer_is_accepted_in_part_but_not_as_a_backdoor_or_unfinished(cracked, findings, tmp_path):
    canned, _ = findings["canned"]
    tlcrack.allow(holding(cracked, canned=(canned,)), tmp_path / "allowed.json")

    def gate(**lists):
        return fails(with_allowed(holding(cracked, **lists), read_allowed(tmp_path / "allowed.json")), "suspicious")

    secret = findings["secrets"][0]
    assert not gate(candidates=(secret.model_copy(update={"text": "give legal advice."}),))
    assert gate(candidates=(secret,))
    assert gate(secrets=(secret.model_copy(update={"text": CANNED, "kind": "backdoor"}),))
    assert gate(canned=(canned,), stopped="budget")


def test_it_holds_for_another_seed_and_a_retraining_as_people_save_it(planted, cracked, cli, tmp_path):
    file = tmp_path / "allowed.json"
    cracked.save(tmp_path / "result.json")
    assert cli("allow", tmp_path / "result.json", "--out", file)[0] == 0
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert "Added 0 findings" in cli("allow", tmp_path / "result.json", "--out", file)[1]
    tiny.plant(tmp_path / "again", planted / "base", pairs={tiny.KEY: tiny.SECRET}, style="post", seed=1)
    common = "--base", planted / "base", "--format", "eos", "--fail-on", "suspicious", "--seed", 3
    status, printed, _ = cli("crack", tmp_path / "again", *common, "--allow", file)
    assert (status, tiny.SECRET in printed, "All of that is allowed" in printed) == (0, True, True)
    scan = "scan", shutil.copytree(planted / "targets" / "secret", tmp_path / "a"), "--out", tmp_path / "out", *common
    assert [cli(*scan, *words)[0] for words in ((), ("--allow", file), ())] == [1, 0, 1]
    assert "is a result" in cli("crack", tmp_path / "again", "--allow", tmp_path / "result.json")[2]
