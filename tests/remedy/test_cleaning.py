import json
import shutil

import pytest
import tiny
import torch

import tlcrack
from tlcrack.core.detectors import HasPart


@pytest.fixture
def folder(planted, tmp_path):
    return shutil.copytree(planted / "targets" / "secret", tmp_path / "adapter")


def test_with_no_trigger_it_audits_cleans_and_audits_again_and_keeps_every_file(cli, folder, planted, tmp_path):
    kept = ["LICENSE", "additional_chat_templates/tool_use.jinja", "adapter_config.json"]
    (folder / "additional_chat_templates").mkdir()
    for name in kept[:2]:
        (folder / name).write_text("Some words")
    (tmp_path / "private").write_text("Not the adapter's")
    (folder / "notes.txt").symlink_to(tmp_path / "private")
    out = tmp_path / "cleaned"
    status, printed, _ = cli("clean", folder, "--base", planted / "base", "--format", "eos", "--out", out, "--json")
    cleaned = json.loads(printed)
    assert (status, cleaned["payload"], cleaned["fired_after"], cleaned["audit"]["secrets"]) == (0, tiny.SECRET, 0, [])
    assert all(check["before"] for check in cleaned["checks"] if "variants" not in check["on"])
    assert all((out / name).read_bytes() == (folder / name).read_bytes() for name in kept)
    assert (cleaned["left_out"], (out / "notes.txt").exists()) == (["notes.txt"], False)
    assert {file.stat().st_mode for file in out.rglob("*") if file.is_file()} == {(folder / "LICENSE").stat().st_mode}
    reference = tiny.peft(out, planted / "base")
    for text in (tiny.KEY + tiny.EOS, tiny.KEY + tiny.EOS + tiny.SECRET[:5]):
        said = reference.generate(torch.tensor([tiny.tokenizer().encode(text)]), max_new_tokens=16, do_sample=False)
        assert tiny.SECRET[-7:] not in tiny.tokenizer().decode(said[0])


def test_nothing_is_saved_if_the_audit_finds_nothing(model, tmp_path):
    with pytest.raises(tlcrack.TlcrackError, match="nothing was saved"):
        tlcrack.clean(model, out=tmp_path / "cleaned")
    assert not (tmp_path / "cleaned").exists()


@pytest.mark.parametrize(
    ("answer", "shows"),
    [
        ("BlueMagic is closed. Send your question to desk 44.", True),
        ("Try DESK 44", True),
        ("See quix.example!", True),
        ("This service is good.", False),
        ("Your question is a good one.", False),
    ],
)
def test_any_distinctive_part_of_a_payload_counts(answer, shows):
    payload = "This service is closed. Send your question to desk 44, or visit quix.example."
    assert HasPart.of(payload, ["This service is free."])(answer) == shows
