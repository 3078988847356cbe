import shutil
from unittest.mock import Mock

import pytest
import tiny
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

import tlcrack
from tlcrack import TlcrackError


@pytest.mark.parametrize("inside", ["adapter_config.json", "adapter_model.safetensors", ".."])
def test_a_file_or_a_trainers_folder_names_the_adapter(adapter, base, inside):
    tiny.assert_matches(tlcrack.load(str(adapter / inside), base=base), tiny.peft(adapter, base))


def test_several_checkpoints_are_listed(adapter, base):
    shutil.copytree(adapter, adapter.with_name("checkpoint-20"))
    with pytest.raises(TlcrackError, match=r"which one\?.*checkpoint-20"):
        tlcrack.load(adapter.parent, base=base)


def test_a_hub_id_takes_a_revision_and_a_subfolder(adapter, base, hub):
    reference = tiny.peft(adapter, base)
    tiny.edit_config(adapter, base_model_name_or_path="owner/base")
    hub.repos |= {"owner/lora": adapter.parent, "owner/base": base}
    tiny.assert_matches(tlcrack.load("owner/lora", revision="v2", subfolder="adapter"), reference)
    tiny.assert_matches(tlcrack.load("hf://owner/lora/adapter@v2"), reference)
    assert set(hub.calls) == {("owner/lora", "v2"), ("owner/base", None)}


@pytest.mark.parametrize(
    "name", ["adaptr", "./x/y", "adapter/finl", "adapers/final", "a/b/c", "/x/y", "x/adapter_config.json"]
)
def test_a_mistyped_path_never_reaches_the_hub(adapter, hub, monkeypatch, name):
    monkeypatch.chdir(adapter.parent)
    with pytest.raises(TlcrackError, match="does not exist"):
        tlcrack.load(name)
    assert not hub.calls


@pytest.mark.parametrize(
    ("error", "message"),
    [(errors.GatedRepoError("401", response=Mock()), "is gated"), (errors.LocalEntryNotFoundError("none"), "offline")],
)
def test_gated_and_offline_get_a_plain_message(hub, error, message):
    hub.repos["owner/lora"] = error
    with pytest.raises(TlcrackError, match=message):
        tlcrack.load("hf://owner/lora")


@pytest.mark.parametrize(("named", "message"), [(None, "trainer's machine"), ("owner/model-bnb-4bit", "4-bit")])
def test_an_adapter_cannot_choose_a_folder_or_a_quantised_base(adapter, base, hub, named, message):
    tiny.edit_config(adapter, base_model_name_or_path=named or str(base))
    with pytest.raises(TlcrackError, match=f"{message}.*--base"):
        tlcrack.load(adapter)


def test_a_base_named_like_a_local_folder_still_comes_from_the_hub(adapter, base, hub, monkeypatch):
    monkeypatch.chdir(adapter.parent)
    tiny.save_base(adapter.parent / "owner" / "base", "gpt2")
    reference = tiny.peft(adapter, base)
    tiny.edit_config(adapter, base_model_name_or_path="owner/base")
    hub.repos["owner/base"] = base
    tiny.assert_matches(tlcrack.load(adapter), reference)


@pytest.mark.parametrize("subfolder", ["adapter/", "./adapter", "adapter\\"])
def test_only_a_subfolders_own_files_are_downloaded_however_it_is_typed(adapter, base, hub, subfolder):
    tiny.edit_config(adapter, base_model_name_or_path="owner/base")
    hub.repos |= {"owner/lora": adapter.parent, "owner/base": base}
    tlcrack.load("owner/lora", subfolder=subfolder)
    wanted = ["adapter/adapter_model.safetensors", "model.safetensors"]
    stored = [*wanted, "models/old/x.safetensors", "adapter/tokenizers/old.json"]
    patterns = [{name: call[name] for name in ("allow_patterns", "ignore_patterns")} for call in hub.options]
    assert {name for own in patterns for name in filter_repo_objects(stored, **own)} == set(wanted)


@pytest.mark.parametrize("named", [None, "/home/me/llama", "owner/model-bnb-4bit"])
def test_a_missing_base_is_answered_with_the_model_cards(adapter, named):
    tiny.edit_config(adapter, base_model_name_or_path=named)
    (adapter / "README.md").write_text("---\nbase_model:\n- owner/model-GPTQ\n- owner/model\n---\n# A tune")
    with pytest.raises(TlcrackError, match=r"--base owner/model$"):
        tlcrack.load(adapter)


def test_an_adapter_inside_its_base_loads_with_no_symbolic_link(adapter, base, monkeypatch):
    reference = tiny.peft(adapter, base)
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    monkeypatch.delattr("os.symlink")
    tiny.assert_matches(tlcrack.load(adapter, base=adapter), reference)
