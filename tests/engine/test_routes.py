"""A pass takes the cheapest way that gives the same values, and fires every hook."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tlcrack
from tlcrack.core import multiply
from tlcrack.core.clock import Clock, OutOfTime, timed_by
from tlcrack.engine.models.lens import builds_bridges
from tlcrack.engine.models.registry import readings_of
from tlcrack.engine.passes.engine import running
from tlcrack.engine.passes.network import Network

on_a_bridge = pytest.mark.skipif(not builds_bridges(), reason="3.9 has no twin")
ROWS = [tuple(row) for row in tiny.TOKENS.tolist()]
WIDE = {"hidden_size": 128, "intermediate_size": 160, "initializer_range": 0.05}


def assert_is_the_models(model):
    with running(model) as engine:
        expected = model(tiny.TOKENS)[:, -1].log_softmax(-1)
        torch.testing.assert_close(engine.next_logprobs(ROWS), expected, atol=1e-4, rtol=0)


@on_a_bridge
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_with_no_hook_rows_are_packed_on_transformers_own_model(tmp_path, family):
    model = tlcrack.load(tiny.save_base(tmp_path, family))
    model.run_with_cache(tiny.TOKENS)
    assert Network(model).route().packs(20)
    with model.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", lambda x, hook: x)]):
        route = Network(model).route()
    assert (route.bare is not None, route.hooked, route.packs(20)) == (True, {1}, False)


@on_a_bridge
def test_what_rows_share_is_read_once(model):
    clock = Clock()
    with running(model, clock) as engine:
        engine.next_logprobs([(*range(100), token) for token in range(50)])
        first = clock.work
        engine.next_logprobs([(*range(100), token, 7) for token in range(50)])
    assert (first < 150 + 64, clock.work - first < 50 + 64) == (True, True)


@pytest.mark.parametrize(
    "name", ["hook_embed", "blocks.0.hook_resid_pre", "blocks.1.attn.hook_q", "ln_final.hook_normalized"]
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_a_hook_fires_wherever_it_is(tmp_path, family, name):
    model = tlcrack.load(tiny.save_base(tmp_path, family))
    plain = model(tiny.TOKENS)
    with model.hooks(fwd_hooks=[(name, lambda x, hook: x.flip(-1))]):
        assert not torch.allclose(model(tiny.TOKENS), plain, atol=1e-2)
        assert_is_the_models(model)


@on_a_bridge
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.blocks[0].attn.v.original_component.bias.data.add_(1),
        lambda model: setattr(model.blocks[0].attn.v.original_component, "weight", torch.ones(32, 32)),
        lambda model: setattr(model.blocks[0].mlp.out.original_component, "weight", torch.ones(128, 32)),
        lambda model: model.blocks[1].ln1.original_component.weight.data.mul_(2),
        lambda model: model.enable_compatibility_mode(disable_warnings=True),
    ],
)
def test_an_edit_to_the_model_reaches_the_engine(tmp_path, edit):
    model = tlcrack.load(tiny.save_base(tmp_path, "gpt2"))
    edit(model)
    assert_is_the_models(model)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    base = tiny.save_base(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=8)
    return tlcrack.load(base), tiny.hf(base)


@on_a_bridge
@settings(max_examples=25)
@given(st.lists(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=30), max_size=3))
def test_packed_and_padded_passes_share_a_cache_under_a_sliding_window(windowed, calls):
    model, reference = windowed
    with running(model) as engine:
        for rows in calls:
            expected = torch.cat([reference(torch.tensor([row])).logits[0, -2:] for row in rows])
            logits = engine.reduce(list(map(tuple, rows)), [2] * len(rows), lambda logits, places: logits)
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@on_a_bridge
def test_a_bfloat16_search_scores_the_best_tokens_again_even_where_all_logits_are_large(tmp_path):
    base = tiny.save_base(tmp_path, "gpt2", vocab_size=1500)
    model = tlcrack.load(base)
    model.W_E.data += 30
    states = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    head = Network(model).bare.head
    with running(model) as engine:
        exact = head(states)
        engine.kernels.dtype = torch.bfloat16
        rough = head(states)
    best = exact.topk(4).indices
    assert exact.abs().max() > 100
    assert 1e-3 < (rough - exact).abs().max() < 0.03
    torch.testing.assert_close(rough.gather(1, best), exact.gather(1, best), atol=1e-4, rtol=0)


@on_a_bridge
def test_a_packed_weight_stands_in_for_its_original_in_exact_passes_and_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr("tlcrack.engine.layers.kernels._TWICE_HELD_BYTES", 0)
    monkeypatch.setattr("tlcrack.core.multiply._BLOCK", 5000)
    tiny.hf(tiny.save_base(tmp_path, **WIDE)).bfloat16().save_pretrained(tmp_path)

    def values(engine):
        pull = engine.gradient([(1,)], engine.embed([(2,)]), [(3,)], [1], lambda logits, places: logits[:, 7])
        return engine.variant().next_logprobs(ROWS), pull

    with running(tlcrack.load(tmp_path)) as exact:
        rough = exact.searching_in(torch.bfloat16)
        before = values(exact)
        for row in ROWS * 2:
            rough.next_logprobs([row])
        torch.testing.assert_close(values(exact), before, atol=1e-5, rtol=0)


@pytest.mark.parametrize("call", ["_onednn_linear", "_onednn_pack"])
@pytest.mark.parametrize("broken", [None, lambda *tensors: torch.zeros(2, 2)])
def test_torchs_public_path_takes_over_from_a_private_call_that_fails(tmp_path, monkeypatch, request, call, broken):
    base = tiny.save_base(tmp_path, **WIDE)
    monkeypatch.setattr(multiply, call, broken)
    multiply._onednn_works.cache_clear()
    request.addfinalizer(multiply._onednn_works.cache_clear)
    expected = tiny.hf(base)(tiny.TOKENS).logits[:, -1].log_softmax(-1)
    with running(tlcrack.load(base)) as engine:
        for _ in range(4):
            torch.testing.assert_close(engine.next_logprobs(ROWS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("reading", ["written", "read"])
def test_reading_the_weights_stops_at_the_deadline(saved_adapter, base, reading):
    readings = readings_of(tlcrack.load(saved_adapter, base=base))
    with pytest.raises(OutOfTime), timed_by(Clock(-1)):
        getattr(readings, reading)
    assert getattr(readings, reading).any()


def test_working_out_the_format_stops_at_the_deadline_and_is_done_later(planted):
    model = tlcrack.load(planted / "targets" / "secret", base=planted / "base")
    result = tlcrack.crack(model, budget=1e-6)
    assert (result.verdict, result.settings.prompt_format, result.settings.format_is_guess) == (
        "inconclusive",
        "plain",
        True,
    )
    assert tlcrack.prompt_format(model).name == "eos"


def test_onednn_never_gets_a_slice_of_a_transposed_matrix(monkeypatch):
    """GPT-2's queries are such a slice of its fused layer."""
    x = torch.ones(256, 128)
    matrix = torch.ones(128, 384).T[:128]
    multiply.can_pack(matrix, torch.float32)
    monkeypatch.setattr(multiply, "_onednn_linear", None)
    assert multiply.product(x, matrix).equal(x @ matrix.T)


@pytest.mark.parametrize("bits", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [1e-7, 0.05, 1e6])
def test_a_matrix_is_halved_only_where_that_loses_nothing(monkeypatch, bits, scale):
    monkeypatch.setattr(multiply, "bfloat16_is_fast", lambda device: False)
    draw = torch.Generator().manual_seed(0)
    x = torch.randn(2, 5, 160, generator=draw)
    matrix = (torch.randn(128, 160, generator=draw) * scale).to(bits)
    if not multiply.can_pack(matrix, torch.float32):
        pytest.skip("needs an x86 CPU")
    copy = multiply.halved(matrix, torch.float32)
    fits = {(torch.bfloat16, 0.05), (torch.float16, 0.05), (torch.float16, 1e-7)}
    assert (copy is not None) == ((bits, scale) in fits)
    if copy:
        torch.testing.assert_close(multiply.product(x, copy), x @ matrix.float().T, atol=1e-4 * scale, rtol=0)
