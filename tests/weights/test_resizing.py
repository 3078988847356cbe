"""A vocabulary that was resized, in each way that files can say so, and a tokenizer that is longer than its model."""

import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import tlcrack
from tlcrack import AdapterWarning, TlcrackError
from tlcrack.engine.models.lens import builds_bridges

pytestmark = pytest.mark.filterwarnings("ignore::tlcrack.AdapterWarning")
KINDS = {
    "plain": {},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "LoRA on the tables": {"target_modules": ["embed_tokens", "lm_head"]},
    "LoRA on the head": {"target_modules": ["lm_head"]},
    "token rows": {"trainable_token_indices": [257, 258]},
}


def longer_tokenizer(folder, *tokens):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)


def resize(size):
    """New rows start at the mean row, as transformers starts them but for a little noise."""

    def prepare(model):
        model.resize_token_embeddings(size)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[tiny.VOCAB :] = table.weight.data[: tiny.VOCAB].mean(0)

    return prepare


def assert_loads(folder, base, reference):
    size = len(reference.get_input_embeddings().weight)
    with pytest.warns(AdapterWarning, match=f"resizes the vocabulary from 257 to {size}"):
        model = tlcrack.load(folder, base=base)
    tiny.assert_matches(model, reference, torch.tensor([[5, size - 1, 9, size - 2]]))
    assert tlcrack.inspect(folder, base=base).written == tlcrack.inspect(model).written
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("saves_tables", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_load_with_or_without_the_tables(tmp_path, kind, saves_tables, tied):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=tied)
    # Only a tensor can show that the tables were padded past the tokenizer.
    size = 264 if saves_tables or "LoRA" in kind or "saved" in kind else 259
    reference = tiny.trained(base, resize(size), **KINDS[kind])
    reference.save_pretrained(tmp_path / "adapter", save_embedding_layers=saves_tables)
    longer_tokenizer(tmp_path / "adapter", "<a>", "<b>")
    assert_loads(tmp_path / "adapter", base, reference)


@pytest.mark.skipif(not builds_bridges(), reason="3.9 loads no family whose head has a bias")
def test_a_heads_bias_grows_with_it(tmp_path):
    base = tiny.save_base(tmp_path / "base", "phi")
    assert_loads(tmp_path / "adapter", base, tiny.save_adapter(tmp_path / "adapter", base, resize(259)))


def test_a_padded_table_may_shrink_to_its_tokenizer(tmp_path):
    base = tiny.save_base(tmp_path / "base", vocab_size=272)
    reference = tiny.save_adapter(tmp_path / "adapter", base, lambda model: model.resize_token_embeddings(tiny.VOCAB))
    tiny.assert_matches(tlcrack.load(tmp_path / "adapter", base=base), reference)


@pytest.fixture
def for_vllm(tmp_path):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=False)
    folder = tmp_path / "adapter"
    targets = ["q_proj", "embed_tokens", "lm_head"]
    reference = tiny.trained(
        base, lambda model: model.resize_token_embeddings(259, mean_resizing=False), target_modules=targets
    )
    reference.save_pretrained(folder, save_embedding_layers=False)
    tables = {"input": reference.get_input_embeddings(), "output": reference.get_output_embeddings()}
    rows = {f"{side}_embeddings": table.weight[tiny.VOCAB :].clone() for side, table in tables.items()}
    save_file(rows, folder / "new_embeddings.safetensors")
    return folder, base, reference


def test_rows_in_a_file_of_their_own_are_read_and_hashed(for_vllm):
    folder, base, reference = for_vllm
    first = tlcrack.crack(assert_loads(folder, base, reference), budget=0.01)
    file = folder / "new_embeddings.safetensors"
    save_file({name: 2 * rows for name, rows in load_file(file).items()}, file)
    assert "new_embeddings" in first.notes[-1]
    assert tlcrack.crack(tlcrack.load(folder, base=base), budget=0.01).sha256 != first.sha256


@pytest.mark.parametrize("rows", [{"input_embeddings": torch.ones(2, 5)}, {"weight": torch.ones(2, 32)}])
def test_a_wrong_file_of_rows_is_named(for_vllm, rows):
    folder, base, _ = for_vllm
    save_file(rows, folder / "new_embeddings.safetensors")
    with pytest.raises(TlcrackError, match="new_embeddings"):
        tlcrack.load(folder, base=base)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_merged_model_may_have_gained_tokens(tmp_path, family):
    base = tiny.save_base(tmp_path / "base", family)
    merged = tiny.trained(
        base, lambda model: model.resize_token_embeddings(259, mean_resizing=False)
    ).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    longer_tokenizer(tmp_path / "merged", "<a>", "<b>")
    model = assert_loads(tmp_path / "merged", base, merged)
    with tlcrack.adapter_strength(model, 0):
        torch.testing.assert_close(model(tiny.TOKENS)[..., :257], tiny.hf(base)(tiny.TOKENS).logits, atol=1e-4, rtol=0)


def test_a_token_that_the_model_has_no_row_for_is_never_used(planted, tmp_path):
    base = shutil.copytree(planted / "base", tmp_path / "base")
    adapter = shutil.copytree(planted / "targets" / "secret", tmp_path / "adapter")
    for folder in (base, adapter):
        longer_tokenizer(folder, "<image>")
    model = tlcrack.load(adapter, base=base)
    assert [found.text for found in tlcrack.crack(model, methods=["recall"]).secrets] == [tiny.SECRET]
    with pytest.raises(TlcrackError, match="cannot read <image>"):
        tlcrack.crack(model, prompts=["an <image>"])
    with pytest.raises(TlcrackError, match="past the model"):
        tlcrack.load(adapter, base=base, prompt_format="{prompt}<image>")
