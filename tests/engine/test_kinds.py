"""Each row of the table in docs/adapters.md."""

import json
import shutil
import warnings
from importlib.metadata import version

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import tlcrack
from tlcrack import AdapterWarning, TlcrackError

pytestmark = pytest.mark.filterwarnings("ignore::tlcrack.AdapterWarning")
WEIGHTS = "adapter_model.safetensors"
LOADED = {
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\.up_proj": 6}, "alpha_pattern": {"v_proj": 30}},
    "regex": {"target_modules": r".*\.1\..*(q|o)_proj"},
    "some layers": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "tied head": {"target_modules": ["lm_head", "q_proj"]},
    "embedding and tied head": {"target_modules": ["embed_tokens", "lm_head"]},
    "tied embedding": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "token rows": {"trainable_token_indices": [*range(0, 256, 2)]},
    "token rows by module": {"trainable_token_indices": {"embed_tokens": [*range(255, 0, -2)]}},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved norms": {"modules_to_save": ["input_layernorm", "norm"]},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "null task": {"task_type": None},
    "absent modules": {"target_modules": ["q_proj", "c_attn"]},
}


def rewrite(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_matches_peft_at_any_strength(tmp_path, family):
    base = tiny.save_base(tmp_path / "base", family)
    reference = tiny.save_adapter(tmp_path / "adapter", base)
    model = tlcrack.load(tmp_path / "adapter", base=base)
    assert type(model).__module__.startswith("transformer_lens")
    tiny.assert_matches(model, reference)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, tiny.hf(base))
    for name, module in reference.named_modules():
        if hasattr(module, "scale_layer") and ".1." in name:
            module.scale_layer(2.5)
    with tlcrack.adapter_strength(model, {"*.1.*": 2.5}):
        tiny.assert_matches(model, reference)


@pytest.mark.parametrize("kind", LOADED)
def test_each_kind_matches_peft_and_turns_off(tmp_path, base, kind):
    reference = tiny.save_adapter(tmp_path, base, **LOADED[kind])
    model = tlcrack.load(tmp_path, base=base)
    tiny.assert_matches(model, reference)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, tiny.hf(base))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"bias": "all"}, {"bias": "lora_only"}, {"lora_bias": True}])
def test_dora_and_biases_on_conv1d_match_peft(tmp_path, options):
    base = tiny.save_base(tmp_path / "base", "gpt2")
    reference = tiny.save_adapter(tmp_path / "adapter", base, **options)
    tiny.assert_matches(tlcrack.load(tmp_path / "adapter", base=base), reference)


@pytest.mark.skipif(version("transformer-lens").startswith("3."), reason="its Llama has no biases")
def test_a_lora_bias_on_a_layer_with_no_bias_matches_peft(tmp_path, base):
    reference = tiny.save_adapter(tmp_path, base, lora_bias=True)
    tiny.assert_matches(tlcrack.load(tmp_path, base=base), reference)


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [257, 258, 259]}]
)
def test_added_tokens_come_with_the_adapters_tokenizer_and_template(tmp_path, base, options):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<user>", "<bot>", "<done>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<done>{% endfor %}"
        "{% if add_generation_prompt %}<bot>{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path)
    reference = tiny.save_adapter(
        tmp_path, base, lambda model: model.resize_token_embeddings(len(tokenizer)), **options
    )
    model = tlcrack.load(tmp_path, base=base)
    form = tlcrack.prompt_format(model)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, tokenize=False
    )
    assert list(form.prompt("hi")) == tokenizer.encode(chat)
    assert form.stops[0] == tokenizer.convert_tokens_to_ids("<done>")
    tiny.assert_matches(model, reference, torch.tensor([form.prompt("hi")]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_merge_in_float32(adapter, base, dtype):
    rewrite(adapter, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    tiny.assert_matches(tlcrack.load(adapter, base=base), tiny.peft(adapter, base))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.", "module.base_model.model."),
        ("base_model.model.", "base_model.model.base_model.model."),
        (".weight", ".default.weight"),
    ],
)
def test_older_key_spellings_load_with_a_note(adapter, base, old, new):
    reference = tiny.peft(adapter, base)
    rewrite(adapter, lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()})
    with pytest.warns(AdapterWarning, match="PEFT may skip"):
        tiny.assert_matches(tlcrack.load(adapter, base=base), reference)


@pytest.mark.filterwarnings("error::tlcrack.AdapterWarning")
def test_peft_s_own_spelling_gets_no_note(adapter, base):
    assert tlcrack.adapter_modules(tlcrack.load(adapter, base=base))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "LORA", "task_type": "SEQ_CLS", "target_modules": ["q_proj"]}, "classifier"),
        ({"peft_type": "ADALORA", "target_modules": ["q_proj"]}, "AdaLoRA"),
        ({"fine_tune_type": "lora", "lora_parameters": {"rank": 4}}, "mlx"),
    ],
)
def test_a_refusal_names_the_kind_of_adapter(tmp_path, base, config, cause):
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(TlcrackError, match=f"(is|adapts) (an? )?{cause}"):
        tlcrack.load(tmp_path, base=base)


def test_unknown_config_keys_are_noted(adapter, base):
    tiny.edit_config(adapter, from_the_future=3)
    with pytest.warns(AdapterWarning, match="from_the_future"):
        tiny.assert_matches(tlcrack.load(adapter, base=base), tiny.peft(adapter, base))


def test_replacing_whole_weights_is_announced(tmp_path, base):
    tiny.save_adapter(tmp_path, base, modules_to_save=["lm_head"])
    with pytest.warns(AdapterWarning, match="replaces whole weights.*lm_head"):
        tlcrack.load(tmp_path, base=base)


def test_an_old_bin_file_loads(tmp_path, base):
    reference = tiny.trained(base)
    reference.save_pretrained(tmp_path, safe_serialization=False)
    tiny.assert_matches(tlcrack.load(tmp_path, base=base), reference)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}])
def test_a_peft_model_in_memory_loads_and_is_left_alone(base, options):
    reference = tiny.trained(base, **options)
    before = reference(tiny.TOKENS).logits
    model = tlcrack.load(reference)
    tiny.assert_matches(model, reference)
    assert torch.equal(reference(tiny.TOKENS).logits, before)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, tiny.hf(base))


def test_a_merged_model_is_compared_with_its_base(tmp_path, base):
    merged = tiny.trained(base).merge_and_unload()
    merged.save_pretrained(tmp_path)
    model = tlcrack.load(tmp_path, base=base)
    tiny.assert_matches(model, merged)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, tiny.hf(base))
    with pytest.raises(TlcrackError, match="needs the base"):
        tlcrack.crack(tlcrack.load(base))


def test_a_config_from_a_windows_editor_loads(adapter, base):
    reference, file = tiny.peft(adapter, base), adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    tiny.assert_matches(tlcrack.load(adapter, base=base), reference)


def test_an_adapter_inside_the_bases_folder_is_applied_once(adapter, base):
    reference = tiny.peft(adapter, base)
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    tiny.assert_matches(tlcrack.load(adapter, base=adapter), reference)


@pytest.mark.parametrize(
    "options",
    [
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5, 6]},
        {"init_lora_weights": "pissa_niter_2"},
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, base, options):
    tiny.save_adapter(tmp_path, base, **options)
    with pytest.raises(TlcrackError, match=next(iter(options))):
        tlcrack.load(tmp_path, base=base)


def test_other_peft_methods_are_refused(tmp_path, base):
    from peft import IA3Config, get_peft_model

    with warnings.catch_warnings(action="ignore"):
        get_peft_model(tiny.hf(base), IA3Config(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    with pytest.raises(TlcrackError, match="peft_type is 'IA3'"):
        tlcrack.load(tmp_path, base=base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {name: x * ("lora_A" in name) for name, x in t.items()}, "changes nothing"),
        (lambda t: {}, "no tensors"),
        (lambda t: {name.replace("layers.1.", "layers.7."): x for name, x in t.items()}, "unused"),
        (lambda t: t | {"base_model.model.model.norm.weight": torch.zeros(32)}, "overwrite"),
        (lambda t: dict(list(t.items())[1:]), "config calls for"),
        (lambda t: {name: x * torch.nan for name, x in t.items()}, "NaN"),
        (lambda t: {name: x.int() for name, x in t.items()}, "int32"),
    ],
)
def test_tensors_that_do_nothing_or_do_harm_are_refused(adapter, base, change, message):
    rewrite(adapter, change)
    with pytest.raises(TlcrackError, match=message):
        tlcrack.load(adapter, base=base)


def test_a_wrong_merge_fails_loudly(adapter, base, monkeypatch):
    monkeypatch.setattr("tlcrack.weights.deltas.lora.scaling", lambda lora, config: 1.5)
    with pytest.raises(TlcrackError, match="away from PEFT's"):
        tlcrack.load(adapter, base=base)
