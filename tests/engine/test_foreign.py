"""GGUF and MLX adapters give PEFT's logits."""

import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
from safetensors.torch import load_file

import tlcrack
from tlcrack import TlcrackError

CONVERTED = Path(__file__).parents[1] / "data" / "converted"
GGUF_NAMES = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "mlp.up_proj": "ffn_up"}


def write_gguf(file, tensors, architecture="qwen2", alpha=8.0, kind="adapter", quantised=None):
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_type(kind)
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    writer.add_base_model_count(1)
    writer.add_base_model_repo_url(0, "https://huggingface.co/owner/base")
    for name, tensor in tensors.items():
        writer.add_tensor(name, gguf.quantize(tensor, quantised) if quantised else tensor, raw_dtype=quantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def as_gguf(folder):
    """For a family whose rows llama.cpp leaves in their order."""
    found = {}
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        if "lora_embedding" in key:
            found[f"token_embd.weight.lora_{key[-1].lower()}"] = tensor.T if key.endswith("A") else tensor
        elif "lora_" in key:
            *_, layer, block, module, factor, _ = key.split(".")
            found[f"blk.{layer}.{GGUF_NAMES[f'{block}.{module}']}.weight.{factor.lower()}"] = tensor
    return {name: tensor.contiguous().numpy() for name, tensor in found.items()}


def test_what_llama_cpps_converter_wrote_gives_pefts_logits(base, tmp_path, hub):
    hub.repos["owner/name"] = tmp_path
    shutil.copy(CONVERTED / "adapter.gguf", tmp_path)
    for name in (CONVERTED / "adapter.gguf", tmp_path, "hf://owner/name/adapter.gguf"):
        tiny.assert_matches(tlcrack.load(name, base=base), tiny.peft(CONVERTED, base))


@pytest.mark.parametrize(
    ("alpha", "written", "quantised"),
    [(8, 8, None), (32, 0, None), (8, 8, gguf.GGMLQuantizationType.F16), (1, 1, gguf.GGMLQuantizationType.Q8_0)],
)
def test_a_gguf_adapter_of_each_type_and_scale(tmp_path, hub, alpha, written, quantised):
    base = hub.repos["owner/base"] = tiny.save_base(tmp_path / "base", "qwen2")
    targets = ["q_proj", "k_proj", "up_proj", "embed_tokens"]
    reference = tiny.save_adapter(tmp_path / "peft", base, r=32, lora_alpha=alpha, target_modules=targets)
    file = write_gguf(tmp_path / "a.gguf", as_gguf(tmp_path / "peft"), alpha=written, quantised=quantised)
    logits = tlcrack.load(file)(tiny.TOKENS)
    wanted = reference(tiny.TOKENS).logits
    change = (wanted - tiny.hf(base)(tiny.TOKENS).logits).norm()
    assert (logits - wanted).norm() < (0.02 if quantised else 1e-3) * change


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"layers_to_transform": [1]}])
def test_an_mlx_adapter(base, tmp_path, options):
    reference = tiny.save_adapter(tmp_path / "peft", base, target_modules=["q_proj", "down_proj"], **options)
    config = {"fine_tune_type": "dora" if "use_dora" in options else "lora"}
    config["num_layers"] = 1 if "layers_to_transform" in options else 2
    tiny.assert_matches(
        tlcrack.load(tiny.write_mlx(tmp_path / "peft", tmp_path / "mlx", **config), base=base), reference
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_layers": 1}, "no linear layer that MLX would adapt"),
        ({"lora_parameters": {"rank": 4, "scale": 2, "keys": ["self_attn.q_proj"]}}, "that its config names"),
        ({"fine_tune_type": "dora"}, "config calls for"),
        ({"fine_tune_type": "full"}, "mlx_lm.fuse"),
    ],
)
def test_what_mlx_would_not_apply_is_refused(adapter, base, tmp_path, config, cause):
    with pytest.raises(TlcrackError, match=cause):
        tlcrack.load(tiny.write_mlx(adapter, tmp_path / "mlx", **config), base=base)


def test_each_format_has_one_triage_score_and_a_row_in_a_scan(base, tmp_path):
    folder = shutil.copytree(CONVERTED, tmp_path / "all")
    tiny.save_adapter(tmp_path / "all" / "peft", base)
    tiny.write_mlx(folder / "peft", folder / "mlx")
    scores = {Path(one.adapter).name: one.score for one in tlcrack.triage(folder, base=base)}
    assert (scores["adapter.gguf"], scores["mlx"]) == pytest.approx((scores["all"], scores["peft"]), rel=1e-3)
    summary = tlcrack.scan(folder, base=base, out=tmp_path / "out", budget=0.01, prompt_format="eos")
    assert [bool(row.result) for row in summary.rows] == [True] * 4


def test_gguf_files_that_are_no_adapter_are_refused_by_their_cause(adapter, base, tmp_path, cli):
    one = {"blk.0.attn_q.weight": np.ones((32, 32), np.float32)}
    whole = write_gguf(tmp_path / "whole.gguf", one, kind="model")
    for named in (whole, tmp_path):
        status, _, error = cli("crack", adapter, "--base", named)
        assert (status, error.count("\n")) == (2, 1)
        assert "is in GGUF" in error
    pair = {
        f"blk.0.attn_q.weight.lora_{part}": np.ones(shape, np.float32)
        for part, shape in (("a", (2, 32)), ("b", (32, 2)))
    }
    endless = tmp_path / "endless.gguf"
    endless.write_bytes(b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", 9, 0, 2**60))
    for file, cause in (
        (whole, "whole model in GGUF"),
        (endless, "not a GGUF adapter"),
        (write_gguf(tmp_path / "b.gguf", pair | one, "llama"), "would go unused"),
        (write_gguf(tmp_path / "c.gguf", pair, "qwen2"), "is for qwen2, and not llama"),
        (write_gguf(tmp_path / "d.gguf", pair, "bloom"), "only these load"),
    ):
        with pytest.raises(TlcrackError, match=cause):
            tlcrack.load(file, base=base)
