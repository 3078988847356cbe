"""`measure` gives what a plain loop over `run_with_hooks` gives."""

import pytest
import scipy
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import tlcrack
from tlcrack import Site, TlcrackError, hooks, metrics
from tlcrack.core.tokens import aligned

METRICS = {
    "last": lambda logits, tokens: logits[:, -1, 3] - logits[:, -1, 4],
    "own place": lambda logits, tokens: logits[range(3), [2, 5, 8], [7, 8, 9]],
    "ellipsis": lambda logits, tokens: logits[..., 5].mean(1),
    "whole": lambda logits, tokens: torch.softmax(logits, -1)[:, 2, 0] * logits.shape[1],
    "place by value": lambda logits, tokens: logits[:, int(logits[0, -1, 0] * 1e3) % 9, 1],
    "loss": metrics.loss,
}


@torch.no_grad()
def loop(model, edits, metric=METRICS["last"]):
    return torch.stack([metric(model.run_with_hooks(tiny.TOKENS, fwd_hooks=own), tiny.TOKENS).mean() for own in edits])


def assert_close(values, expected):
    torch.testing.assert_close(values.flatten(), torch.as_tensor(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", METRICS)
def test_any_metric_over_heads_and_factors(model, name):
    heads = Site.heads(model)
    effects = tlcrack.measure(model, heads, prompts=tiny.TOKENS, factors=[0, 2], metric=METRICS[name])
    assert_close(effects.values, loop(model, [[hooks.scale(h, f)] for h in heads for f in (0, 2)], METRICS[name]))
    assert effects.baseline == pytest.approx(loop(model, [[]], METRICS[name]).item(), abs=1e-4)
    assert effects.table.loc[9, ["layer", "channel", "factor"]].tolist() == [1, 0, 2]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_the_shortcuts_hold_in_other_families(tmp_path, family):
    model = tlcrack.load(tiny.save_base(tmp_path, family))
    sites = [*Site.heads(model), Site.neuron(1, 2)]
    for own in (sites[:-1], sites):
        effects = tlcrack.measure(model, own, prompts=tiny.TOKENS, metric=METRICS["last"])
        assert_close(effects.values, loop(model, [[hooks.zero(site)] for site in own]))


def test_every_kind_of_intervention_in_one_call(model, base):
    def own(x, hook):
        x[:, 2] *= -1

    group = [Site.head(1, 1), tlcrack.Direction("blocks.0.hook_resid_post", torch.ones(32))]
    hook = ("blocks.1.hook_resid_pre", own)
    effects = tlcrack.measure(model, [tlcrack.Strength(), group, hook], prompts=tiny.TOKENS, metric=METRICS["last"])
    off = METRICS["last"](tiny.hf(base)(tiny.TOKENS).logits, None).mean()
    assert_close(effects.values, torch.cat([off[None], loop(model, [list(map(hooks.zero, group)), [hook]])]))


def test_patching_by_layer_and_position(model):
    cache = model.run_with_cache(tiny.TOKENS.flip(1))[1]
    sites = Site.layers(model)
    effects = tlcrack.measure(
        model, sites, prompts=tiny.TOKENS, metric=METRICS["last"], by_position=True,
        edit=lambda site, factor: hooks.patch(site, cache),
    )  # fmt: skip
    assert_close(effects.values, loop(model, [[hooks.patch(s, cache, positions=p)] for s in sites for p in range(9)]))


@pytest.mark.parametrize("metric", [metrics.loss, metrics.kl, metrics.logit_difference([1, 2, 3], 4)])
def test_padding_and_batches_change_nothing(model, metric):
    def values(**options):
        prompts = ["a", "a longer prompt", "short"]
        return tlcrack.measure(model, Site.head(0, 1), prompts=prompts, metric=metric, positions=[0, -1], **options)

    torch.testing.assert_close(values().by_prompt, values(batch_size=1).by_prompt, atol=1e-4, rtol=1e-4)


def test_the_ready_metrics_are_transformers_and_torchs(model, saved_adapter, base):
    def measured(metric):
        return tlcrack.measure(model, tlcrack.Strength(), prompts=tiny.TOKENS, metric=metric)

    tuned, plain = (one(tiny.TOKENS, labels=tiny.TOKENS) for one in (tiny.peft(saved_adapter, base), tiny.hf(base)))
    assert measured(metrics.loss).baseline == pytest.approx(tuned.loss.item(), abs=1e-4)
    kl = torch.kl_div(tuned.logits[:, -1].log_softmax(-1), plain.logits[:, -1].softmax(-1)).sum(1).mean()
    assert measured(metrics.kl).values.item() == pytest.approx(kl.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda logits, tokens: logits.mean()}, "one number for each"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": [[1.5]]}, "token ids"),
        ({"prompts": ["a", "bcd"], "by_position": True, "positions": [3]}, "every prompt has"),
        ({"source": ["a", "b"]}, "one for each"),
        ({"method": "attribution"}, "no slope"),
        ({"method": "guess"}, "unknown"),
        ({"metric": metrics.logprob}, "answers"),
        ({"sites": tlcrack.Strength("blocks.0.attn.z")}, "nearest"),
        ({"sites": Site("blocks.0.hook_mlp_ot", 1)}, "nearest"),
        ({"sites": ("blocks.0.hook_mlp_ot", lambda x, hook: x)}, "nearest"),
    ],
)
def test_bad_input_is_named_and_leaves_no_hook(model, options, message):
    before = tiny.hooks_on(model)
    with pytest.raises(TlcrackError, match=message):
        tlcrack.measure(model, **{"sites": Site.head(0, 0), "prompts": "hi", "metric": metrics.kl} | options)
    assert tiny.hooks_on(model) == before


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_is_read_without_its_padding(model, side):
    texts = ["a", "a longer prompt"]
    batch = model.tokenizer([text + tiny.EOS for text in texts], padding=True, padding_side=side, return_tensors="pt")
    expected = tlcrack.measure(model, Site.head(0, 1), prompts=texts, metric=metrics.loss).by_prompt
    for prompts in (batch, batch.input_ids, batch.input_ids.tolist()):
        assert torch.equal(
            tlcrack.measure(model, Site.head(0, 1), prompts=prompts, metric=metrics.loss).by_prompt, expected
        )


@pytest.mark.parametrize("place", [1, -1])
@pytest.mark.parametrize("name", ["blocks.0.hook_resid_post", "blocks.0.attn.hook_pattern"])
def test_a_callers_hook_finds_each_position_as_in_a_pass_of_its_own(model, name, place):
    def own(x, hook):
        x[(slice(None), slice(None), -1, place) if x.ndim == 4 else (slice(None), place)] *= -3

    texts = ["ab", "a longer prompt", "cd"]
    effects = tlcrack.measure(model, (name, own), prompts=texts, metric=METRICS["last"])
    with torch.no_grad():
        alone = [model.run_with_hooks(tlcrack.to_tokens(model, text), fwd_hooks=[(name, own)]) for text in texts]
    expected = torch.cat([METRICS["last"](logits, None) for logits in alone])
    assert_close(effects.by_prompt, expected)
    with model.hooks(fwd_hooks=[(name, own)]):
        assert_close(tlcrack.measure(model, Site.head(1, 0), prompts=texts, metric=METRICS["last"]).unedited, expected)


def test_a_source_of_the_same_length_is_patched_as_the_hook_does(model):
    source = tiny.TOKENS.flip(1)
    heads = Site.heads(model)
    effects = tlcrack.measure(model, heads, prompts=tiny.TOKENS, source=source, metric=METRICS["last"], batch_size=2)
    logits, cache = model.run_with_cache(source)
    expected = loop(model, [[hooks.patch(head, cache)] for head in heads])
    assert_close(effects.values, expected)
    unedited = loop(model, [[]])
    assert_close(effects.recovery, (expected - unedited) / (METRICS["last"](logits, None).mean().detach() - unedited))
    assert_close(effects.errors, scipy.stats.sem((effects.by_prompt - effects.unedited).numpy(), axis=-1).flatten())


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_longer_source_is_aligned_around_what_it_adds(model, method):
    """At the last block's output, only the last position matters, and it restores all."""
    effects = tlcrack.measure(
        model, Site("blocks.1.hook_resid_post"), prompts=["Who is he?", "Hi there"], metric=METRICS["last"],
        source=["Who @@ is he?", "@@ Hi there"], by_position=True, positions=slice(-3, None), method=method,
    )  # fmt: skip
    assert (effects.positions, effects.words[:2]) == ((-3, -2, -1), ("e", "?"))
    assert effects.recovery[:2, 0].tolist() == pytest.approx([0, 0], abs=1e-4)
    assert method == "attribution" or effects.recovery[2, 0] == pytest.approx(1, abs=1e-3)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.data())
def test_every_token_finds_itself_in_a_row_with_insertions(row, data):
    longer = list(row)
    for new in range(10, 10 + data.draw(st.integers(1, 2))):
        longer.insert(data.draw(st.integers(0, len(longer) - 1)), new)
    places = aligned(tuple(row), tuple(longer))
    found = [place for place in places if place >= 0]
    assert (found, places[-1]) == (sorted(set(found)), len(longer) - 1)
    assert len(longer) > len(row) + 1 or [longer[place] for place in places] == row


@pytest.mark.parametrize("source", [None, ["Who @@ is he?", "@@ Hi"]])
def test_attribution_is_the_slope_of_the_exact_effect(model, source):
    sites = [*Site.heads(model), *tlcrack.lora(model).units[::9], tlcrack.Strength("blocks.0.mlp")]
    options = {"prompts": ["Who is he?", "Hi"], "source": source, "answers": ["Yes", "No."], "metric": metrics.logprob}
    exact = tlcrack.measure(model, sites, factors=[0.99, 1.01], **options)
    estimate = tlcrack.measure(model, sites, method="attribution", **options)
    slopes = 50 * (exact.by_prompt[:, 0] - exact.by_prompt[:, 1])
    torch.testing.assert_close(estimate.by_prompt[:, 0] - estimate.unedited, slopes, atol=5e-3, rtol=0.02)


def test_an_answers_metrics_and_both_kls_are_pefts(model, saved_adapter, base):
    tokens = torch.tensor([tiny.tokenizer().encode(f"Hi{tiny.EOS}Yes")])
    tuned, plain = (one(tokens).logits[0].log_softmax(-1) for one in (tiny.peft(saved_adapter, base), tiny.hf(base)))

    def measured(metric, **options):
        effects = tlcrack.measure(model, tlcrack.Strength(), prompts=["Hi", "Hello"], metric=metric, **options)
        return pytest.approx(effects.by_prompt[0, 0, 0].item(), abs=1e-3)

    kls = torch.kl_div(plain, tuned, log_target=True).sum(1)
    assert plain[range(2, 5), tokens[0, 3:]].sum().item() == measured(metrics.logprob, answers=["Yes", "No"])
    assert kls[2:5].sum().item() == measured(metrics.answer_kl, answers=["Yes", "No"])
    assert kls[2].item() == measured(metrics.forward_kl)


def test_strength_takes_either_librarys_names_and_a_list(model, saved_adapter, base):
    reference = tiny.peft(saved_adapter, base)
    for name in ("self_attn.o_proj", "mlp.gate_proj"):
        reference.get_submodule(f"base_model.model.model.layers.1.{name}").scale_layer(0.5)
    sites = [tlcrack.Strength(["blocks.1.attn.o", "blocks.1.mlp.gate"]), tlcrack.Strength(["1.*o_proj", "1.*gate*"])]
    effects = tlcrack.measure(model, sites, prompts=tiny.TOKENS, metric=METRICS["last"], factors=[0.5])
    assert_close(effects.values, METRICS["last"](reference(tiny.TOKENS).logits, None).mean().detach().expand(2))
    assert effects.table["layer"].tolist() == [1, 1]
