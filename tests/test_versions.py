"""`against`: an older version stands in for the base."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import tlcrack


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"r": 2}),
        ({"target_modules": ["q_proj", "v_proj"]}, {"target_modules": ["v_proj", "up_proj"], "lora_alpha": 3}),
        ({"use_dora": True}, {"r": 2}),
        ({"target_modules": ["embed_tokens", "q_proj"]}, {"modules_to_save": ["lm_head"]}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strength_0_is_the_old_version_and_1_the_new(tmp_path, old, new, dtype):
    base = tiny.save_base(tmp_path / "base")
    tiny.hf(base).to(dtype).save_pretrained(base)
    before = tiny.save_adapter(tmp_path / "old", base, **old)
    after = tiny.save_adapter(tmp_path / "new", base, **new)
    model = tlcrack.load(tmp_path / "new", base=base, against=tmp_path / "old")
    tiny.assert_matches(model, after)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, before)


def test_biases_and_transposed_weights_are_compared_too(tmp_path):
    base = tiny.save_base(tmp_path / "base", "gpt2")
    before = tiny.save_adapter(tmp_path / "old", base, bias="lora_only")
    after = tiny.save_adapter(tmp_path / "new", base, r=2, lora_bias=True)
    model = tlcrack.load(tmp_path / "new", base=base, against=tmp_path / "old")
    tiny.assert_matches(model, after)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, before)


def test_a_secret_that_the_new_version_adds_is_found(planted, cli):
    new, old = planted / "targets" / "secret", planted / "targets" / "empty"
    result = json.loads(cli("crack", new, "--against", old, "--base", planted / "base", "--json")[1])
    assert [one["text"] for one in result["secrets"]] == [tiny.SECRET]
    assert result["settings"]["against"] == str(old)


def test_it_says_which_modules_and_files_changed(planted, tmp_path, cli):
    old = planted / "targets" / "secret"
    new = shutil.copytree(old, tmp_path / "new")
    (new / "generation_config.json").write_text('{"temperature": 0.5}')

    def changed():
        words = "crack", new, "--against", old, "--base", planted / "base", "--format", "eos", "--out", tmp_path / "r"
        return cli(*words)[1], tlcrack.Result.load(tmp_path / "r")

    printed, result = changed()
    assert "The weights are the same. Files that differ: generation_config.json." in printed
    assert result.verdict == "nothing_found"
    assert "--against" in result.command
    tensors = {key: tensor.clone() for key, tensor in load_file(old / "adapter_model.safetensors").items()}
    tensors["base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"] *= 1.01
    save_file(tensors, new / "adapter_model.safetensors")
    _, result = changed()
    assert result.comparison.modules == ("model.layers.1.self_attn.v_proj",)
    assert 0 < result.comparison.size < 0.01
    assert not result.secrets
