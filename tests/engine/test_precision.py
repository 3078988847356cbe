"""A base is held once, in its published type, and nothing is lost by that."""

import copy
from importlib.metadata import version

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import tlcrack
from tlcrack.engine.models.base import audit_bytes
from tlcrack.engine.passes.engine import running

on_a_bridge = pytest.mark.skipif(version("transformer-lens").startswith("3."), reason="3.9 holds float32 weights")
WIDE = {"hidden_size": 128, "intermediate_size": 160, "initializer_range": 0.05, "tie_word_embeddings": False}


def narrow_base(folder, family="llama", dtype=torch.bfloat16, **shape):
    tiny.hf(tiny.save_base(folder, family, **shape)).to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def faint(tmp_path_factory):
    """A bfloat16 base, and an adapter whose change to each weight is under half of bfloat16's step there."""
    root = tmp_path_factory.mktemp("faint")
    reference = tiny.trained(narrow_base(root / "base", **WIDE), lora_alpha=0.02)
    reference.save_pretrained(root / "adapter")
    return root / "adapter", root / "base", reference


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_narrow_base_gives_pefts_float32_logits(tmp_path, family, options):
    base = narrow_base(tmp_path / "base", family, torch.float16 if family == "gpt_neox" else torch.bfloat16)
    reference = tiny.save_adapter(tmp_path / "adapter", base, **options)
    tiny.assert_matches(tlcrack.load(tmp_path / "adapter", base=base), reference)


@on_a_bridge
def test_the_layers_are_held_once_as_published(faint):
    adapter, base, _ = faint
    held = sum(weight.nbytes for weight in tlcrack.load(adapter, base=base).parameters())
    assert held < 0.6 * sum(weight.nbytes for weight in tiny.hf(base).parameters())


def test_a_config_that_names_a_narrower_type_than_its_weights_rounds_nothing(tmp_path, saved_adapter):
    base = tiny.save_base(tmp_path)
    transformers.AutoConfig.from_pretrained(base, dtype="bfloat16").save_pretrained(base)
    tiny.assert_matches(tlcrack.load(saved_adapter, base=base), tiny.peft(saved_adapter, base))


def test_strength_zero_is_the_base_bit_for_bit_in_weights_and_logits(faint):
    adapter, base, reference = faint
    model = tlcrack.load(adapter, base=base)
    plain = tlcrack.load(base)
    merged = copy.deepcopy(reference).merge_and_unload().model.layers[1].mlp.down_proj.weight
    torch.testing.assert_close(model.W_out[1], merged.T, atol=1e-7, rtol=0)
    with tlcrack.adapter_strength(model, 0):
        assert torch.equal(model(tiny.TOKENS), plain(tiny.TOKENS))
        assert all(torch.equal(getattr(model, name), getattr(plain, name)) for name in ("W_Q", "W_O", "W_out"))


@pytest.mark.parametrize("strength", [0, 1, 2.5])
def test_head_results_add_up_to_the_attentions_output_at_any_strength(model, strength):
    with tlcrack.adapter_strength(model, strength):
        cache = model.run_with_cache(tiny.TOKENS)[1]
        heads = cache.stack_head_results()
    torch.testing.assert_close(heads[-4:].sum(0), cache["blocks.1.hook_attn_out"], atol=1e-4, rtol=0)


@on_a_bridge
def test_a_bfloat16_model_keeps_the_lora_and_is_measured_in_float32(faint):
    adapter, base, reference = faint
    model = tlcrack.load(adapter, base=base, dtype="bfloat16")
    rows = [tuple(row) for row in tiny.TOKENS.tolist()]
    with running(model) as engine:
        effect = engine.next_logprobs(rows) - engine.base.next_logprobs(rows)
    expected = reference(tiny.TOKENS).logits.log_softmax(-1) - tiny.hf(base)(tiny.TOKENS).logits.log_softmax(-1)
    assert (effect - expected[:, -1]).norm() < 0.01 * expected[:, -1].norm()
    assert model(tiny.TOKENS).dtype == torch.bfloat16


@pytest.mark.parametrize("copied", [0, 2**30])
def test_a_model_too_large_to_copy_gives_the_same_values_and_gradients(faint, monkeypatch, copied):
    adapter, base, reference = faint
    monkeypatch.setattr("tlcrack.engine.layers.kernels._COPIED_BYTES", copied)
    monkeypatch.setattr("tlcrack.core.multiply._PIECE", 5000)
    vectors = reference.get_input_embeddings()(torch.tensor([[1, 2, 3]])).detach().requires_grad_()
    logits = reference(inputs_embeds=vectors).logits[0, -1]
    with running(tlcrack.load(adapter, base=base)) as engine:
        torch.testing.assert_close(engine.next_logprobs([(1, 2, 3)])[0], logits.log_softmax(-1), atol=1e-4, rtol=0)
        gradient = engine.gradient([(1,)], engine.embed([(2,)]), [(3,)], [1], lambda own, places: own[:, 7])
    torch.testing.assert_close(gradient, torch.autograd.grad(logits[7], vectors)[0][:, 1:2], atol=1e-3, rtol=1e-3)


def test_a_saved_state_holds_the_merged_weights(saved_adapter, base, model):
    other = tlcrack.load(base)
    other.load_state_dict(model.state_dict())
    tiny.assert_matches(other, tiny.peft(saved_adapter, base))


@on_a_bridge
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_compatibility_mode_keeps_the_adapter_and_the_base_or_is_refused(tmp_path, family):
    base = tiny.save_base(tmp_path / "base", family)
    norms = {"llama": ["input_layernorm"], "gpt2": ["ln_1"]}[family]
    reference = tiny.save_adapter(tmp_path / "adapter", base, modules_to_save=norms)
    model = tlcrack.load(tmp_path / "adapter", base=base)
    with pytest.raises(tlcrack.TlcrackError, match="merged=True"):
        model.enable_compatibility_mode(disable_warnings=True)
    model.enable_compatibility_mode(disable_warnings=True, no_processing=True)
    tiny.assert_matches(model, reference)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, tiny.hf(base))
    assert set(tlcrack.lora(model).hook_names) <= set(model.hook_dict)
    merged = tlcrack.load(tmp_path / "adapter", base=base, merged=True)
    merged.enable_compatibility_mode(disable_warnings=True)
    tiny.assert_matches(merged, reference)


@on_a_bridge
def test_an_8b_base_fits_in_24_gib():
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape))
    assert 2 * empty.num_parameters() < audit_bytes(empty, torch.bfloat16) < 23 * 2**30


def test_the_format_is_worked_out_apart_from_the_callers_hooks_and_strength(planted):
    model = tlcrack.load(planted / "targets" / "secret", base=planted / "base")
    with (
        model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: 1 / 0)]),
        tlcrack.adapter_strength(model, 0),
    ):
        assert tlcrack.prompt_format(model).name == "eos"


def test_an_unknown_dtype_is_refused_before_loading():
    with pytest.raises(tlcrack.TlcrackError, match="'int4' is unknown"):
        tlcrack.load("missing", dtype="int4")


@on_a_bridge
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("key", "dtype"),
    [("model.layers.0.self_attn.rotary_emb.inv_freq", torch.float16), ("model.norm.weight", torch.float32)],
)
def test_a_float32_table_widens_nothing_and_a_float32_weight_is_not_rounded(tmp_path, name, key, dtype):
    base = narrow_base(tmp_path, dtype=torch.float16, tie_word_embeddings=False)
    tensors = {own: tensor.clone() for own, tensor in load_file(base / "model.safetensors").items()}
    (base / "model.safetensors").unlink()
    (torch.save if name.endswith(".bin") else save_file)(tensors | {key: torch.rand(32)}, base / name)
    model = tlcrack.load(base)
    assert model.blocks[0].mlp.out.original_component.base_weight.dtype == dtype
    tiny.assert_matches(model, tiny.hf(base))


@on_a_bridge
def test_bfloat16_values_that_were_published_in_float32_are_held_narrow(tmp_path):
    tiny.hf(narrow_base(tmp_path)).save_pretrained(tmp_path)
    model = tlcrack.load(tmp_path)
    assert model.blocks[0].mlp.out.original_component.base_weight.dtype == torch.bfloat16
    tiny.assert_matches(model, tiny.hf(tmp_path))
