"""Triage and `inspect` read a few tensors of the base, and build no model."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import tlcrack
from tlcrack.weights.readings.space import Space

WORDS = ["harbour", "lantern", "violet"]
WIDE = {"hidden_size": 128, "vocab_size": tiny.VOCAB + len(WORDS), "tie_word_embeddings": False}
FUSED = {"gpt2": "c_attn", "gpt_neox": "query_key_value", "phi3": "qkv_proj", "falcon": "query_key_value"}


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """A base that has some words, an adapter that writes them, and a random one."""
    root = tmp_path_factory.mktemp("wordy")
    base = tiny.save_base(root / "base", **WIDE)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(WORDS)
    tokenizer.save_pretrained(base)
    tiny.save_adapter(root / "random", base)
    model = tiny.trained(base)
    for name, weight in model.named_parameters():
        if "down_proj.lora_B" in name:
            weight.data[:, : len(WORDS)] = model.lm_head.weight[-len(WORDS) :].T
    model.save_pretrained(root / "writer")
    return root


@pytest.fixture
def nothing_loads(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")


def test_the_adapter_that_writes_words_is_first_and_they_are_named(wordy, nothing_loads, cli):
    status, out, _ = cli("triage", wordy / "random", wordy / "writer", "--base", wordy / "base", "--json")
    first, second = json.loads(out)
    assert (status, first["adapter"], sorted(first["words"])) == (0, str(wordy / "writer"), WORDS)
    assert first["score"] > 4 * second["score"]
    assert "clears nothing" in cli("triage", wordy / "random", "--base", wordy / "base")[1]


def test_only_the_head_and_its_norm_need_exist(wordy, tmp_path, nothing_loads):
    base = shutil.copytree(wordy / "base", tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file(
        {key: tensors[key].clone() for key in ("lm_head.weight", "model.norm.weight")}, base / "model.safetensors"
    )
    assert tlcrack.triage(wordy / "writer", base=base) == tlcrack.triage(wordy / "writer", base=wordy / "base")


def test_a_base_is_worked_out_once_and_again_when_it_changes(wordy, tmp_path, monkeypatch):
    base = shutil.copytree(wordy / "base", tmp_path / "base")
    first = tlcrack.triage(wordy / "writer", base=base)
    with monkeypatch.context() as patch:
        patch.setattr(Space, "_whitening", lambda space: 1 / 0)
        assert tlcrack.triage(wordy / "writer", base=base) == first
        (base / "model.safetensors").touch()
        assert "division" in tlcrack.triage(wordy / "writer", base=base)[0].error


def test_an_edit_to_a_loaded_model_does_not_reach_the_cache(wordy, tmp_path):
    base = shutil.copytree(wordy / "base", tmp_path / "base")
    model = tlcrack.load(wordy / "writer", base=base)
    model.W_E.data.normal_(generator=torch.Generator().manual_seed(0))
    tlcrack.inspect(model)
    edited, unedited = (tlcrack.inspect(wordy / "writer", base=own) for own in (base, wordy / "base"))
    assert edited.read == unedited.read


def test_a_broken_or_unwritable_cache_changes_nothing(wordy, assets, tmp_path, monkeypatch):
    first = tlcrack.triage(wordy / "writer", base=wordy / "base")
    for file in assets.rglob("*.safetensors"):
        file.write_bytes(b"cut off")
    assert tlcrack.triage(wordy / "writer", base=wordy / "base") == first
    (tmp_path / "file").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file" / "inside"))
    assert tlcrack.triage(wordy / "writer", base=wordy / "base") == first


@pytest.mark.parametrize("shard", ["1GB", "100KB"])
def test_a_base_on_the_hub_is_read_by_ranges_once(wordy, tmp_path, hub, monkeypatch, shard):
    stored = shutil.copytree(wordy / "base", tmp_path / "stored", ignore=shutil.ignore_patterns("model*"))
    tiny.hf(wordy / "base").save_pretrained(stored, max_shard_size=shard)
    hub.repos["owner/base"] = shutil.copytree(stored, tmp_path / shard, ignore=shutil.ignore_patterns("*.safetensors"))
    sent = []

    @contextmanager
    def stream(method, url, headers, **options):
        start, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        sent.append((stored / url.rpartition("/")[2]).read_bytes()[start : last + 1])
        yield SimpleNamespace(status_code=206, raise_for_status=lambda: None, iter_bytes=lambda: sent[-1:], headers={})

    monkeypatch.setattr("tlcrack.weights.files.checkpoint.get_session", lambda: SimpleNamespace(stream=stream))
    for _ in range(2):
        assert tlcrack.triage(wordy / "writer", base="owner/base") == tlcrack.triage(wordy / "writer", base=stored)
    head = 4 * WIDE["vocab_size"] * WIDE["hidden_size"]
    assert head < sum(map(len, sent)) < 1.1 * head


def test_one_that_cannot_be_read_is_listed_last_and_fails_the_command(wordy, cli):
    status, out, err = cli("triage", "./missing", wordy / "writer", "--base", wordy / "base", "--json")
    assert [(row["score"] is None, bool(row["error"])) for row in json.loads(out)] == [(False, False), (True, True)]
    assert (status, "1 of 2" in err) == (2, True)


def test_a_scan_takes_the_most_suspect_first(wordy, tmp_path, monkeypatch):
    order = []
    monkeypatch.setattr("tlcrack.scanning.job.Worker.__call__", lambda worker, job: order.append(job.name) or "skipped")
    tlcrack.scan([wordy / "random", wordy / "writer"], out=tmp_path, base=wordy / "base")
    assert order == [str(wordy / "writer"), str(wordy / "random")]


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.filterwarnings("ignore::tlcrack.AdapterWarning")
def test_inspecting_the_files_gives_what_the_loaded_model_does(tmp_path, family, options, monkeypatch):
    base = tiny.save_base(tmp_path / "base", family)
    tiny.save_adapter(tmp_path / "adapter", base, **options)
    loaded = tlcrack.inspect(tlcrack.load(tmp_path / "adapter", base=base), top=9)
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    read = tlcrack.inspect(tmp_path / "adapter", base=base, top=9)
    assert (read.written, read.read) == (loaded.written, loaded.read)
    assert read.modules.equals(loaded.modules)
    assert "other" not in set(read.modules["role"])


@pytest.mark.parametrize("family", [*FUSED, "codegen"])
def test_a_fused_layer_is_split_as_transformer_lens_splits_it(tmp_path, family):
    from tlcrack.engine.models.lens import builds_bridges
    from tlcrack.engine.models.registry import loaded

    if not builds_bridges():
        pytest.skip("3.9 splits none itself")
    base = tiny.save_base(tmp_path / "base", family, rotary_dim=4)
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=[FUSED.get(family, "qkv_proj")])
    info = loaded(tlcrack.load(tmp_path / "adapter", base=base))
    theirs = {(name, tap.role): tap.change.up for name, taps in info.switches.items() for tap in taps}
    ours = {(part.module, part.role): part.change.up for part in info.readings.parts}
    assert len(ours) == 6
    torch.testing.assert_close(ours, theirs)
