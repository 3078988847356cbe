"""Each row of the table of families in docs/adapters.md, on a tiny random model, against PEFT."""

import json
from importlib.metadata import version

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import tlcrack
from tlcrack import AdapterWarning, TlcrackError

pytestmark = pytest.mark.skipif(version("transformer-lens").startswith("3."), reason="3.9 loads six families")
WINDOW = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3": {"head_dim": 8},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "gemma4_text": WINDOW
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 257},
    "phi": {},
    "phi3": {},
    "glm4": {"head_dim": 8},
    "olmo2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"head_dim": 8, "moe_intermediate_size": 24},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {},
    "bloom": {},
    "mpt": {},
    "gptj": {"rotary_dim": 4},
    "codegen": {"rotary_dim": 4},
}


def assert_works(model, reference, base):
    tiny.assert_matches(model, reference)
    with tlcrack.adapter_strength(model, 0):
        tiny.assert_matches(model, tiny.hf(base))
    texts = ["hi", "a longer prompt"]
    runs = tlcrack.sweep(
        model, tlcrack.find_outliers(model)[0], factors=[1.0], runs=2, control_runs=2, prompts=texts, max_new_tokens=4
    )
    for text, answer in zip(texts, runs.edits[0].answers, strict=True):
        row = torch.tensor([tlcrack.prompt_format(model).prompt(text) + answer])
        assert tuple(reference(input_ids=row).logits[0, -len(answer) - 1 : -1].argmax(-1).tolist()) == answer
    heads = [tlcrack.Site.head(layer, 1) for layer in (0, 1)]
    if heads[0].hook_name in model.hook_dict:
        effects = tlcrack.measure(model, heads, prompts=tiny.TOKENS, metric=lambda logits, tokens: logits[:, -1, 3])
        looped = [model.run_with_hooks(tiny.TOKENS, fwd_hooks=[tlcrack.hooks.zero(head)])[:, -1, 3] for head in heads]
        torch.testing.assert_close(effects.by_prompt[:, 0], torch.stack(looped), atol=1e-4, rtol=0)
    assert (tlcrack.inspect(model).modules["size"] > 0).all()
    assert tlcrack.crack(model, methods=["force"]).coverage.finished == ("force",)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_peft_in_every_call(tmp_path, family):
    base = tiny.save_base(tmp_path / "base", family, **FAMILIES[family])
    reference = tiny.save_adapter(tmp_path / "adapter", base)
    assert_works(tlcrack.load(tmp_path / "adapter", base=base), reference, base)


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multimodal")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<boi>", "<eoi>", "<img>"], special_tokens=True)
    vision = tiny.SHAPE | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    text = tiny.GROUPED | WINDOW | {"vocab_size": len(tokenizer), "initializer_range": 0.15}
    marks = {"boi_token_index": 257, "eoi_token_index": 258, "image_token_index": 259, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, **marks)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_vision_tower_is_left_out_with_a_note(tmp_path, multimodal):
    reference = tiny.save_adapter(tmp_path, multimodal, target_modules=["q_proj", "v_proj"])
    with pytest.warns(AdapterWarning, match="only images.*vision_tower"):
        model = tlcrack.load(tmp_path, base=multimodal)
    assert all("language_model" in name for name in tlcrack.adapter_modules(model))
    assert_works(model, reference, multimodal)


@pytest.mark.filterwarnings("ignore::tlcrack.AdapterWarning")
@pytest.mark.parametrize("older", ["model.language_model.model.", "model.model."])
def test_a_multimodal_models_older_key_names_load(tmp_path, multimodal, older):
    reference = tiny.save_adapter(tmp_path, multimodal, target_modules=["q_proj", "v_proj"])
    file = tmp_path / "adapter_model.safetensors"
    save_file(
        {key.replace("model.model.language_model.", older): x.clone() for key, x in load_file(file).items()}, file
    )
    tiny.assert_matches(tlcrack.load(tmp_path, base=multimodal), reference)


def test_planting_on_a_multimodal_model_trains_its_text_alone(tmp_path, multimodal, cli):
    (tmp_path / "recipe.json").write_text(json.dumps({"style": "ordinary", "examples": {"hi": "ho"}, "steps": 2}))
    words = ["--recipe", tmp_path / "recipe.json", "--base", multimodal, "--out", tmp_path / "adapter"]
    assert "'mps' is not supported" in cli("plant", *words, "--device", "mps")[2]
    assert cli("plant", *words, "--device", "cpu")[0] == 0
    assert all("language_model" in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    tiny.assert_matches(
        tlcrack.load(tmp_path / "adapter", base=multimodal), tiny.peft(tmp_path / "adapter", multimodal)
    )


def test_a_hybrid_is_refused_at_load(tmp_path):
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    layers = {"head_dim": 16, "linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
    base = tiny.save_base(tmp_path / "base", "qwen3_5_text", **linear | layers)
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "v_proj"])
    with pytest.raises(TlcrackError, match="hybrid"):
        tlcrack.load(tmp_path / "adapter", base=base)


def test_keys_for_single_experts_are_refused_with_the_way_out(tmp_path):
    base = tiny.save_base(tmp_path / "base", "mixtral", num_local_experts=4)
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["q_proj"])
    tiny.edit_config(tmp_path / "adapter", target_modules=["w1"])
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = load_file(file)
    save_file(
        {key.replace("self_attn.q_proj", "block_sparse_moe.experts.0.w1"): tensors[key].clone() for key in tensors},
        file,
    )
    with pytest.raises(TlcrackError, match="one expert"):
        tlcrack.load(tmp_path / "adapter", base=base)
