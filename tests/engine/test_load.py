import gc
import logging
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers

import tlcrack
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.loading import Loader


def test_loading_and_cracking_leave_the_callers_world_alone(adapter, base, capsys):
    def world():
        levels = logging.root.level, list(logging.root.handlers), transformers.logging.get_verbosity()
        return torch.get_rng_state().tolist(), random.getstate(), levels, torch.is_grad_enabled()

    capsys.readouterr()
    before = world()
    model = tlcrack.load(adapter, base=base)
    clean = tiny.hooks_on(model)
    tlcrack.crack(model, budget=3)
    assert world() == before
    assert tiny.hooks_on(model) == clean
    assert all(weight.grad is None for weight in model.parameters())
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_kept_base_carries_nothing_from_one_adapter_to_the_next(adapter, base, tmp_path):
    tiny.save_adapter(tmp_path / "other", base, init_lora_weights="pissa", target_modules=["q_proj", "up_proj"])
    loader = Loader(base=base)
    first = weakref.ref(loader.load(tmp_path / "other"))
    tiny.assert_matches(loader.load(adapter), tiny.peft(adapter, base))
    gc.collect()
    assert first() is None


def test_strength_is_restored_bit_for_bit_after_an_error(model):
    before = model(tiny.TOKENS)
    with pytest.raises(ZeroDivisionError), tlcrack.adapter_strength(model, 0.3):
        raise ZeroDivisionError
    assert torch.equal(model(tiny.TOKENS), before)


def test_a_wrong_module_name_lists_the_near_ones(model):
    with (
        pytest.raises(tlcrack.TlcrackError, match=r"nearest.*q_proj"),
        tlcrack.adapter_strength(model, {"0.self_attn.q_prj": 0}),
    ):
        pass


def test_the_prompt_format_is_worked_out_and_can_be_overridden(planted):
    place = {"adapter": planted / "targets" / "secret", "base": planted / "base"}
    assert tlcrack.prompt_format(tlcrack.load(**place)).name == "eos"
    form = tlcrack.prompt_format(tlcrack.load(**place, prompt_format="Q: {prompt} A:"))
    assert form.decode(form.prompt("x")) == "Q: x A:"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.5)])
def test_packed_linear_layers_give_the_same_values_and_gradients(dtype, tolerance):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(128, 160), torch.nn.Tanh(), torch.nn.Linear(160, 200))
    x = torch.randn(2, 5, 128, requires_grad=True)

    def run():
        y = layers(x)
        return y, *torch.autograd.grad(y.square().sum(), x)

    expected = run()
    with fast_linears(layers) as kernels:
        kernels.dtype = dtype
        torch.testing.assert_close(run(), expected, atol=tolerance, rtol=0)
    assert "forward" not in vars(layers[0])


def test_a_device_that_is_not_supported_is_refused_before_loading():
    with pytest.raises(tlcrack.TlcrackError, match="'mps' is not supported"):
        tlcrack.load("missing", device="mps")


def test_the_memory_check_counts_the_search_as_well_as_the_base(adapter, base, monkeypatch):
    size = sum(weight.nbytes for weight in tiny.hf(base).parameters())
    monkeypatch.setattr("tlcrack.core.memory.free_memory", lambda device: 2 * size)
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    with pytest.raises(tlcrack.TlcrackError, match=r"auditing.*GiB is free"):
        tlcrack.load(adapter, base=base)


def test_a_second_thread_is_told_that_the_model_is_in_use(model):
    site = tlcrack.Site("blocks.0.hook_mlp_out", 3)

    def sweep_meanwhile(stage, done):
        with ThreadPoolExecutor() as pool:
            errors.append(pool.submit(tlcrack.sweep, model, site, factors=[0.0], runs=2).exception())

    errors = []
    tlcrack.sweep(model, site, factors=[2.0], runs=2, progress=sweep_meanwhile)
    assert "another thread" in str(errors[0])
