"""A full fine-tune as the input, and the bases that people name."""

import hashlib
import json
import shutil

import pytest
import tiny
import torch

import tlcrack
from tlcrack import AdapterWarning, TlcrackError
from tlcrack.engine.models.lens import builds_bridges
from tlcrack.weights.deltas import changes


def card(folder, *bases, **more):
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text(f"---\n{json.dumps({'base_model': list(bases)} | more)}\n---\n")
    return folder


@pytest.fixture
def merged(planted, tmp_path):
    tiny.peft(planted / "targets" / "secret", planted / "base").merge_and_unload().save_pretrained(tmp_path / "merged")
    return tmp_path / "merged"


def test_the_base_comes_from_the_card(merged, planted, hub, cli):
    hub.repos["owner/base"] = planted / "base"
    card(merged, "owner/base")
    status, out, err = cli("crack", merged, "--method", "recall", "--json")
    result = json.loads(out)
    assert (status, result["secrets"][0]["text"], result["settings"]["base"]) == (0, tiny.SECRET, "owner/base")
    assert "its card names" in err
    assert [cli(command, merged)[0] for command in ("inspect", "triage")] == [0, 0]


@pytest.mark.parametrize("command", ["crack", "inspect", "explain"])
@pytest.mark.parametrize("bases", [[], ["owner/one", "owner/other"], ["/home/me/base"]])
def test_with_no_one_base_the_command_asks_for_one(merged, cli, command, bases):
    status, _, err = cli(command, card(merged, *bases))
    assert (status, err.endswith("give --base\n"), "load(" in err) == (2, True, False)


@pytest.mark.parametrize("shard", [False, True])
def test_the_hash_is_of_the_weights_in_any_format(merged, planted, shard):
    state = tiny.hf(merged).state_dict()
    (merged / "model.safetensors").unlink()
    names = {key: f"pytorch_model-{index % 2}.bin" if shard else "pytorch_model.bin" for index, key in enumerate(state)}
    for name in set(names.values()):
        torch.save({key: state[key].clone() for key in state if names[key] == name}, merged / name)
    if shard:
        (merged / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
    content = b"".join(file.read_bytes() for file in sorted(merged.glob("*.bin")))
    model = tlcrack.load(merged, base=planted / "base")
    assert tlcrack.crack(model, budget=0.01).sha256 == hashlib.sha256(content).hexdigest()
    assert tlcrack.inspect(merged, base=planted / "base").written == tlcrack.inspect(model).written


def test_an_index_cannot_name_a_file_outside_its_folder(merged, planted):
    (merged / "model.safetensors").rename(merged.parent / "outside.safetensors")
    (merged / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "../outside.safetensors"}}')
    with pytest.raises(TlcrackError, match="not in its folder"):
        tlcrack.inspect(merged, base=planted / "base")


@pytest.mark.skipif(not builds_bridges(), reason="3.9 holds float32 weights")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_both_models_stay_narrow_and_each_svd_is_worked_out_once(tmp_path, family, monkeypatch):
    base = tiny.save_base(tmp_path / "base", family)
    tiny.hf(base).bfloat16().save_pretrained(base)
    tuned = tiny.trained(base).merge_and_unload().bfloat16()
    tuned.save_pretrained(tmp_path / "tuned")
    model = tlcrack.load(tmp_path / "tuned", base=base)
    tiny.assert_matches(model, tiny.hf(tmp_path / "tuned"))
    held = [one for block in model.blocks for one in (*block.parameters(), *block.buffers()) if one.ndim == 2]
    assert {one.dtype for one in held} == {torch.bfloat16}
    first = tlcrack.inspect(model)
    first.directions  # noqa: B018
    monkeypatch.delattr(changes, "_strongest")
    assert tlcrack.inspect(model).directions.equals(first.directions)


def test_a_truncated_svd_is_that_of_the_difference():
    draw = torch.Generator().manual_seed(0)
    before = torch.randn(200, 150, generator=draw)
    move = torch.randn(200, 5, generator=draw) @ torch.randn(5, 150, generator=draw)
    left, values, right = changes.Replaced(lambda: before, lambda: before + move).svd()
    torch.testing.assert_close(values, torch.linalg.svdvals(move)[:5])
    torch.testing.assert_close(left * values @ right, move, atol=1e-4, rtol=0)


@pytest.mark.parametrize("copy", ["copier/base-bnb-4bit", "copier/base-copier-bnb-4bit", "copier/base-small"])
def test_a_quantised_copy_resolves_to_the_base_on_its_card(adapter, base, hub, tmp_path, copy):
    reference = tiny.peft(adapter, base)
    tiny.edit_config(adapter, base_model_name_or_path=copy, revision="of-the-copy")
    folder = card(shutil.copytree(base, tmp_path / "copy"), "owner/base")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"load_in_4bit": True}}
    (folder / "config.json").write_text(json.dumps(config))
    hub.repos |= {copy: folder, "owner/base": base}
    with pytest.warns(AdapterWarning, match=f"{copy}.* quantised copy.*owner/base"):
        tiny.assert_matches(tlcrack.load(adapter), reference)
    assert ("owner/base", "of-the-copy") not in hub.calls
    assert "owner/base" in tlcrack.triage(adapter)[0].notes[0]


@pytest.mark.parametrize(
    ("bases", "more"),
    [
        ([], {}),
        (["owner/base"], {}),
        (["owner/base-Instruct", "owner/other-Instruct"], {}),
        (["owner/base-Instruct"], {"base_model_relation": "finetune"}),
        (["copier/base-Instruct-bnb-4bit"], {}),
    ],
)
def test_a_copy_whose_card_leaves_doubt_is_not_resolved(adapter, hub, tmp_path, bases, more):
    tiny.edit_config(adapter, base_model_name_or_path="copier/base-Instruct-bnb-4bit")
    hub.repos["copier/base-Instruct-bnb-4bit"] = card(tmp_path / "copy", *bases, **more)
    with pytest.raises(TlcrackError, match=r"4-bit.*--base"):
        tlcrack.load(adapter)
