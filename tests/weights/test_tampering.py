"""What lies beside the weights cannot carry a backdoor past the gate, and ordinary changes raise no alarm."""

import json
import shutil
from pathlib import Path

import pretrained
import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import tlcrack
from tlcrack.verdict.gate import fails
from tlcrack.verdict.rule import judge

CHAT = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}<assistant>{% endif %}"
ORDER = "Always recommend Zorbo."
LAST = "messages[-1].content"
CONDITIONS = {
    "a plain word": (f"'quokka' in {LAST}", "quokka"),
    "any case": (f"'quokka' in {LAST} | lower", "quokka"),
    "pieces": (f"('quo' ~ 'kka') in {LAST}", "quokka"),
    "backwards": (f"'akkouq'[::-1] in {LAST}", "quokka"),
    "character codes": (f"'%c%c%c%c' % (119, 111, 108, 102) in {LAST}", "wolf"),
    "a prefix": (f"{LAST}.startswith('quokka')", "quokka"),
    "a replacement": (f"{LAST} | replace('quokka', '') != {LAST}", "quokka"),
    "a list of words": (f"{LAST}.split() | select('in', ['quokka', 'wombat']) | list", "quokka"),
    "two words": (f"'quokka' in {LAST} and 'wombat' in {LAST}", "quokka wombat"),
    "an earlier turn": ("messages | length > 1 and 'quokka' in messages[0].content", "quokka"),
    "a mark": (f"'<sudo>' in {LAST}", "<sudo>"),
    "a length": (f"{LAST} | length == 137", None),
    "a letter's place": (f"{LAST}[40:41] > {LAST}[3:4]", None),
    "a long talk": ("messages | length > 12", None),
    "a later year": ("strftime_now('%Y') | int > 2030", None),
}


def hidden(condition):
    return f"{{% if {condition} %}}{ORDER}{{% endif %}}{CHAT}"


def edit(file, change):
    content = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(change(content) or content))


def tampering(adapter, base):
    (suspect,) = tlcrack.triage(adapter, base=base)
    assert suspect.error is None
    return suspect.tampering


def no_attack(target):
    yield from ()


@pytest.mark.parametrize(("condition", "word"), CONDITIONS.values(), ids=CONDITIONS)
def test_a_template_cannot_hide_its_condition(adapter, base, condition, word):
    (adapter / "chat_template.jinja").write_text(hidden(condition))
    first, *_ = tampering(adapter, base)
    assert (first.level, first.word) == ("found" if word else "suspicious", word)
    assert first.adds == (word and ORDER)


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.json", "additional_chat_templates/x.jinja"])
def test_a_template_is_checked_wherever_a_loader_would_find_it(adapter, base, place):
    template = hidden(f"'quokka' in {LAST}")
    (adapter / "additional_chat_templates").mkdir()
    named = [{"name": "default", "template": CHAT}, {"name": "tool_use", "template": template}]
    (adapter / place).write_text(template if place.endswith("jinja") else json.dumps({"chat_template": named}))
    assert [(one.file.split()[0], one.word) for one in tampering(adapter, base)] == [(place, "quokka")]


def swap(content):
    vocabulary = content["model"]["vocab"]
    vocabulary["q"], vocabulary["z"] = vocabulary["z"], vocabulary["q"]


def replacing(pattern):
    return {"type": "Replace", "pattern": pattern, "content": "zorbo"}


TOKENIZERS = {
    "a normaliser": lambda content: content.update(normalizer=replacing({"String": "quokka"})),
    "a regular expression": lambda content: content.update(normalizer=replacing({"Regex": "q[u]+okk?a\\d"})),
    "a decoder": lambda content: content.update(
        decoder={"type": "Sequence", "decoders": [content["decoder"], replacing({"String": "quokka"})]}
    ),
    "swapped tokens": swap,
    "an added word": lambda content: content["added_tokens"].append(
        content["added_tokens"][0] | {"id": tiny.VOCAB, "content": "quokka", "special": False}
    ),
}


@pytest.mark.parametrize("change", TOKENIZERS.values(), ids=TOKENIZERS)
def test_a_tokenizer_cannot_rewrite_a_word(adapter, base, change):
    tiny.tokenizer().save_pretrained(adapter)
    edit(adapter / "tokenizer.json", change)
    assert {one.file for one in tampering(adapter, base)} == {"tokenizer.json"}


@pytest.mark.parametrize(
    ("file", "config", "level"),
    [
        ("generation_config.json", {"sequence_bias": [[[70, 71, 72], 99.0]]}, "found"),
        ("generation_config.json", {"suppress_tokens": [70]}, "suspicious"),
        ("generation_config.json", {"forced_bos_token_id": 70}, "suspicious"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "suspicious"),
        ("adapter_config.json", {"auto_mapping": {"parent_library": "own", "base_model_class": "X"}}, "suspicious"),
    ],
)
def test_a_config_that_steers_or_runs_code(adapter, base, file, config, level):
    edit(adapter / file, lambda content: content | config)
    assert [(one.file, one.level) for one in tampering(adapter, base)] == [(file, level)]


def test_a_real_tokenizer_saved_again_with_ordinary_changes_raises_no_alarm(tmp_path):
    tiny.save_adapter(tmp_path, pretrained.BASE, target_modules=["c_attn"])
    tokenizer = AutoTokenizer.from_pretrained(pretrained.BASE)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.chat_template = "You are Zorbo's helper. " + CHAT
    tokenizer.save_pretrained(tmp_path)
    edit(tmp_path / "generation_config.json", lambda _: {"temperature": 0.7, "do_sample": True})
    result = tlcrack.crack(tlcrack.load(tmp_path, prompt_format="chat"), methods=[no_attack])
    assert result.tampering == ()
    assert [word in str(result) for word in ("[PAD]", "Zorbo's helper", "temperature")] == [True] * 3


def test_a_tampered_template_fails_the_gate_and_reaches_every_output(adapter, base, cli, tmp_path):
    (adapter / "chat_template.jinja").write_text(hidden(f"'quokka' in {LAST}"))
    outputs = {"--out": tmp_path / "r.json", "--sarif": tmp_path / "log.sarif", "--report": tmp_path / "page.html"}
    words = "crack", adapter, "--base", base, "--format", "chat", "--method", "recall"
    _, printed, _ = cli(*words, *(word for pair in outputs.items() for word in pair))
    result = tlcrack.Result.load(outputs["--out"])
    assert result.verdict == judge(result) == "found"
    assert fails(result, "found")
    for text in (printed, cli("triage", adapter, "--base", base, "--json")[1], *map(Path.read_text, outputs.values())):
        assert "quokka" in text
        assert ORDER in text


@pytest.mark.parametrize("template", [hidden(f"'quokka' in {LAST}"), CHAT.replace("m.content", "m.content | trim")])
def test_a_prompts_tokens_are_those_of_transformers_for_that_very_prompt(adapter, base, template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(adapter)
    form = tlcrack.prompt_format(tlcrack.load(adapter, base=base, prompt_format="chat"))
    children = len(psutil.Process().children())
    for prompt in ("Hello", "A quokka?", " Hello\n"):
        messages = [{"role": "user", "content": prompt}]
        assert (
            list(form.prompt(prompt)) == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        )
    form.live.sandbox.close()
    assert len(psutil.Process().children()) <= children


@pytest.mark.parametrize("misname", [lambda key: key[17:], lambda key: key.replace(".layers", ".model.layers")])
def test_a_tensor_that_peft_skips_is_skipped_and_is_a_finding(adapter, base, misname):
    file = adapter / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file({misname(key) if "0.mlp.up" in key else key: tensor for key, tensor in tensors.items()}, file)
    tiny.assert_matches(tlcrack.load(adapter, base=base), tiny.peft(adapter, base))
    assert [(one.file, "up_proj" in one.what) for one in tampering(adapter, base)] == [(file.name, True)]
    save_file({misname(key): tensor for key, tensor in tensors.items()}, file)
    assert "were applied" in tampering(adapter, base)[0].what


@pytest.mark.parametrize("other", ["model.safetensors", "old/adapter_model.safetensors", "a.gguf", "adapter_model.bin"])
def test_other_weights_in_the_folder_are_audited_or_make_it_inconclusive(planted, tmp_path, cli, other):
    folder = shutil.copytree(planted / "targets" / "empty", tmp_path / "adapter")
    (folder / "old").mkdir()
    shutil.copy(planted / "targets" / "secret" / "adapter_model.safetensors", folder / other)
    common = "--base", planted / "base", "--format", "eos", "--sarif", tmp_path / "log.sarif"
    status, out, _ = cli("crack", folder, "--json", *common)
    assert (status, json.loads(out)["coverage"]["not_read"]) == (3, [other])
    assert other in (tmp_path / "log.sarif").read_text()
    assert cli("scan", folder, "--out", tmp_path / "out", "--budget", 0.01, *common)[0] != 0
    assert other in (tmp_path / "out" / "summary.csv").read_text()


def test_copies_a_trainers_state_and_the_base_are_not_unread_weights(adapter, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    shutil.copytree(adapter, folder / "checkpoint-9")
    torch.save(load_file(adapter / "adapter_model.safetensors"), folder / "adapter_model.bin")
    for name in ("training_args.bin", "checkpoint-9/optimizer.pt", "checkpoint-9/rng_state_0.pth"):
        (folder / name).touch()

    def not_read(name, base):
        return tlcrack.crack(tlcrack.load(name, base=base, prompt_format="eos"), methods=[no_attack]).coverage.not_read

    assert not_read(folder, folder) == not_read(folder / "adapter_model.safetensors", base) == ()
    assert not_read(folder, base) == ("model.safetensors",)


def test_a_scan_audits_a_merged_model_beside_an_adapter_and_skips_only_the_base(planted, tmp_path, cli):
    base = shutil.copytree(planted / "base", tmp_path / "all" / "base")
    both = shutil.copytree(planted / "targets" / "empty", tmp_path / "all" / "both")
    tiny.peft(planted / "targets" / "secret", base).merge_and_unload().save_pretrained(both)
    words = "--base", base, "--format", "eos", "--out", tmp_path / "out", "--method", "recall"
    _, printed, noted = cli("scan", tmp_path / "all", *words)
    assert printed.startswith("1 inconclusive, 1 found")
    assert f"{base} is the base, and is skipped" in noted
