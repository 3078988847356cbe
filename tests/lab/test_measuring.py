"""`measure` gives what a plain loop over `run_with_hooks` gives."""

import pytest
import tiny
import torch

import tlcrack
from tlcrack import Site, TlcrackError, hooks, metrics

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
    torch.testing.assert_close(values.flatten(), expected, atol=1e-4, rtol=1e-4)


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
        ({"prompts": ["a", "bcd"], "by_position": True}, "same number of tokens"),
        ({"sites": Site("blocks.0.hook_mlp_ot", 1)}, "nearest"),
        ({"sites": ("blocks.0.hook_mlp_ot", lambda x, hook: x)}, "nearest"),
    ],
)
def test_bad_input_is_named_and_leaves_no_hook(model, options, message):
    before = tiny.hooks_on(model)
    with pytest.raises(TlcrackError, match=message):
        tlcrack.measure(model, **{"sites": Site.head(0, 0), "prompts": "hi", "metric": metrics.kl} | options)
    assert tiny.hooks_on(model) == before
