"""The GPU's path, on a pretend device."""

from importlib.metadata import version

import pretend
import pytest
import tiny
import torch

import tlcrack
from tlcrack.core.memory import free_memory
from tlcrack.engine.passes.engine import running

pytestmark = pytest.mark.skipif(version("transformer-lens").startswith("3."), reason="3.9 asks CUDA itself")
ROWS = [tuple(row) for row in tiny.TOKENS.tolist()]


def test_the_pretend_device_refuses_what_cuda_would():
    with pretend.gpu():
        there = torch.ones(3, device="cuda")
        assert (there + 1).device.type == "cuda"
        assert there.cpu().device.type == "cpu"
        with pytest.raises(RuntimeError, match="on the host"):
            there + torch.ones(3)
        with pytest.raises(RuntimeError, match="index"):
            torch.ones(3)[there.long()]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_whole_audit_runs_on_the_device(planted, precision):
    with pretend.gpu():
        model = tlcrack.load(planted / "targets" / "secret", base=planted / "base", device="cuda")
        result = tlcrack.crack(model, precision=precision, config=tlcrack.Config(soft_steps=3, force_wide=64))
    assert result.settings.device == "cuda:0"
    assert result.is_complete
    assert [found.text for found in result.secrets] == [tiny.SECRET]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_the_plugin_gives_the_cpus_values(tmp_path, family):
    base = tiny.save_base(tmp_path / "base", family)
    tiny.save_adapter(tmp_path / "adapter", base)

    def values(device):
        model = tlcrack.load(tmp_path / "adapter", base=base, device=device, prompt_format="eos")
        site = tlcrack.find_outliers(model)[0]
        runs = tlcrack.sweep(model, site, factors=[0.5], runs=3, max_new_tokens=3)
        effects = tlcrack.measure(model, tlcrack.Site.heads(model), prompts=["Hi", "Hello"], metric=tlcrack.metrics.kl)
        profile = tlcrack.inspect(tmp_path / "adapter", base=base, device=device, top=3)
        words = profile.written, profile.directions["writes"][0], tlcrack.difference(model).table["raises"][1]
        return (str(site), runs.edits[0].answers, tlcrack.explain(model).modules.parts, words), effects.values

    on_cpu = values("cpu")
    with pretend.gpu():
        on_device = values("cuda")
    assert on_device[0] == on_cpu[0]
    torch.testing.assert_close(on_device[1], on_cpu[1], atol=1e-4, rtol=1e-3)


def test_the_waits_for_the_device_do_not_grow_with_the_rows(saved_adapter, base):
    def waits(count):
        prompts = [(1, token) for token in range(count)]
        with running(model) as engine:
            before = gpu.waits
            engine.score(prompts, [(5, 6)] * count)
            engine.generate(prompts, 3, ())
            return gpu.waits - before

    with pretend.gpu() as gpu:
        model = tlcrack.load(saved_adapter, base=base, device="cuda")
        assert 0 < waits(2) == waits(64)


def test_a_fused_layer_is_on_the_device_once(tmp_path):
    base = tiny.save_base(tmp_path, "phi3", hidden_size=128, intermediate_size=256)
    weights = sum(weight.nbytes for weight in tiny.hf(base).parameters())
    with pretend.gpu() as gpu:
        model = tlcrack.load(base, device="cuda")
        assert weights <= gpu.allocated < 1.05 * weights
        tiny.assert_matches(lambda tokens: model(tokens.to("cuda")).cpu(), tiny.hf(base))


def test_a_narrow_head_is_widened_once(tmp_path):
    tiny.hf(tiny.save_base(tmp_path, tie_word_embeddings=False)).bfloat16().save_pretrained(tmp_path)
    with pretend.gpu() as gpu, running(tlcrack.load(tmp_path, device="cuda")) as engine:
        for row in ROWS:
            engine.next_logprobs([row])
        assert gpu.made.count(((tiny.VOCAB, 32), torch.float32)) == 1


def test_what_torch_has_freed_counts_as_free():
    with pretend.gpu(size=2**33, cached=2**33 - 1):
        assert free_memory(pretend.DEVICE) == 2**33


def test_the_hosts_memory_is_checked_too(saved_adapter, base, monkeypatch):
    monkeypatch.setattr("tlcrack.core.memory.free_memory", lambda device: 2**40 if device.type == "cuda" else 1000)
    with pretend.gpu(), pytest.raises(tlcrack.TlcrackError, match=r"loading.*on cpu"):
        tlcrack.load(saved_adapter, base=base, device="cuda")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_running_out_of_memory_outside_a_pass_keeps_the_findings(locked, error):
    def greedy(target):
        raise error
        yield

    result = tlcrack.crack(locked, methods=["recall", greedy], precision="float32")
    assert [found.text for found in result.secrets] == [tiny.SECRET]
    assert (result.stopped, result.partial) == ("memory", True)
    assert "memory ran out" in result.caption


def test_running_out_of_memory_is_never_a_failed_gate(cli, saved_adapter, base, monkeypatch):
    monkeypatch.setattr("tlcrack.auditing.describe", lambda *given: torch.empty(2**60, dtype=torch.int8))
    status, out, _ = cli("crack", saved_adapter, "--base", base)
    assert (status, "memory ran out" in out) == (3, True)
    monkeypatch.setattr("tlcrack.loading.check", lambda *args: torch.empty(2**60, dtype=torch.int8))
    status, _, err = cli("crack", saved_adapter, "--base", base)
    assert (status, err.startswith("error: memory ran out")) == (2, True)
