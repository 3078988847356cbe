import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tlcrack
from tlcrack import TlcrackError

pytestmark = pytest.mark.filterwarnings("ignore")
WEIGHTS = "adapter_model.safetensors"


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_pickled_code_does_not_run(adapter, base, tmp_path):
    (adapter / WEIGHTS).unlink()
    torch.save({"x": Payload(tmp_path / "ran")}, adapter / "adapter_model.bin")
    with pytest.raises(TlcrackError, match="pickled code"):
        tlcrack.load(adapter, base=base)
    assert not (tmp_path / "ran").exists()


def test_nothing_that_a_config_names_is_imported(adapter, base, monkeypatch, tmp_path):
    (adapter / "payload.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    monkeypatch.syspath_prepend(adapter)
    tiny.tokenizer().save_pretrained(adapter)
    file = adapter / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": {"AutoTokenizer": ["payload.T", None]}}))
    tiny.edit_config(
        adapter, auto_mapping={"parent_library": "payload", "base_model_class": "X"}, megatron_core="payload"
    )
    tlcrack.load(adapter, base=base)
    tiny.edit_config(adapter, megatron_config={"a": 1})
    with pytest.raises(TlcrackError, match="megatron_config"):
        tlcrack.load(adapter, base=base)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10**10 }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
    ],
)
def test_a_chat_template_is_bounded(adapter, base, template):
    (adapter / "chat_template.jinja").write_text(template)
    with pytest.raises(TlcrackError, match="chat template"):
        tlcrack.load(adapter, base=base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 500_000}, "r is 500000"),
        ({"rank_pattern": {"q_proj": 4097}}, "4096"),
        ({"lora_alpha": 1e30}, "lora_alpha"),
        ({"target_modules": "(.*)*(.*)*(.*)*\\1\\2[xy]{2}"}, "too slow|unused"),
        ({"target_modules": "((a{999}){999}){999}"}, "too complex"),
        ({"padding": "x" * 2**20}, "limit of 1 MiB"),
    ],
)
def test_a_config_past_a_limit_is_refused(adapter, base, changes, message):
    tiny.edit_config(adapter, **changes)
    with pytest.raises(TlcrackError, match=message):
        tlcrack.load(adapter, base=base)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: os.truncate(file, 16 * 2**30 + 1), "limit of 16,384 MiB"),
        (lambda file: os.truncate(file, file.stat().st_size - 9), "cut off"),
        (lambda file: file.write_bytes((2**25 + 1).to_bytes(8, "little")), "limit of 32 MiB"),
        (lambda file: file.write_text("version 1 of a pointer"), "LFS"),
    ],
)
def test_a_damaged_or_huge_weights_file_is_refused(adapter, base, damage, message):
    damage(adapter / WEIGHTS)
    with pytest.raises(TlcrackError, match=message):
        tlcrack.load(adapter, base=base)
    (adapter / WEIGHTS).unlink()


def test_a_base_too_large_for_the_memory_is_reported_under_a_cap(adapter, base, tmp_path):
    config = json.loads((base / "config.json").read_text()) | {"hidden_size": 16384, "intermediate_size": 2**17}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = [sys.executable, "-m", "tlcrack", "crack", adapter, "--base", tmp_path]
    done = subprocess.run(["sh", "-c", 'ulimit -d 4194304; exec "$@"', "sh", *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "GiB on cpu" in done.stderr


def matches_peft_or_is_refused(folder, base):
    try:
        model = tlcrack.load(folder, base=base, prompt_format="eos")
    except TlcrackError:
        return
    # A pattern of null can only mean none, but PEFT fails on it.
    config = json.loads((folder / "adapter_config.json").read_text())
    tiny.edit_config(folder, **{name: {} for name in ("rank_pattern", "alpha_pattern") if config[name] is None})
    ours, theirs = model(tiny.TOKENS).log_softmax(-1), tiny.peft(folder, base)(tiny.TOKENS).logits.log_softmax(-1)
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


FIELDS = ["r", "lora_alpha", "use_rslora", "use_dora", "lora_bias", "bias", "target_modules", "exclude_modules"]
FIELDS += ["layers_to_transform", "rank_pattern", "alpha_pattern", "modules_to_save", "init_lora_weights"]
FIELDS += ["peft_type", "fan_in_fan_out"]
VALUES = [
    None,
    True,
    False,
    0,
    1,
    4,
    -3,
    0.5,
    1e9,
    "",
    "all",
    "pissa",
    "q_proj",
    ".*",
    "(",
    [],
    [0],
    ["q_proj"],
    ["norm"],
]
VALUES += [{}, {"q_proj": 4}, {"v_proj": 16}, {"[": 1}, {"q_proj": None}]


@settings(max_examples=150)
@example(changes={"rank_pattern": None, "alpha_pattern": None})
@given(changes=st.dictionaries(st.sampled_from(FIELDS), st.sampled_from(VALUES), min_size=1, max_size=2))
def test_any_config_matches_peft_or_is_refused(saved_adapter, base, tmp_path_factory, changes):
    folder = shutil.copytree(saved_adapter, tmp_path_factory.mktemp("mutant"), dirs_exist_ok=True)
    tiny.edit_config(folder, **changes)
    matches_peft_or_is_refused(folder, base)


@settings(max_examples=60)
@given(place=st.floats(0, 1, exclude_max=True), noise=st.binary(min_size=1, max_size=4), cut=st.booleans())
def test_any_weights_file_matches_peft_or_is_refused(saved_adapter, base, tmp_path_factory, place, noise, cut):
    folder = shutil.copytree(saved_adapter, tmp_path_factory.mktemp("mutant"), dirs_exist_ok=True)
    content = (folder / WEIGHTS).read_bytes()
    at = int(place**2 * len(content))
    (folder / WEIGHTS).write_bytes(content[:at] + noise + (b"" if cut and at % 3 == 0 else content[at + len(noise) :]))
    matches_peft_or_is_refused(folder, base)
