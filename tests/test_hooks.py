import pytest
import tiny
import torch

import tlcrack
from tlcrack import Site, TlcrackError, hooks

SITE = Site("blocks.0.hook_mlp_out", 3)
SITES = [SITE, Site("blocks.0.hook_resid_post", 5), Site.neuron(1, 7), Site.head(1, 2)]


def run(model, *edits, tokens=tiny.TOKENS, **options):
    return model.run_with_hooks(tokens, fwd_hooks=list(edits), **options)


def seen(model, site, edit, **options):
    kept = []
    run(model, edit, (site.hook_name, lambda x, hook: kept.append(x)), **options)
    return kept[0]


@pytest.mark.parametrize("site", SITES, ids=str)
def test_each_edit_changes_its_site_alone(model, site):
    plain = seen(model, site, hooks.scale(site, 1))
    x, source = plain[:, :, site.channel], torch.randn_like(plain)
    for edit, expected in [
        (hooks.scale(site, 0.25), x * 0.25),
        (hooks.zero(site), x * 0),
        (hooks.add(site, 2), x + 2),
        (hooks.clamp(site, -0.01, 0.02), x.clamp(-0.01, 0.02)),
        (hooks.mean_ablate(site, source), source[:, :, site.channel].mean((0, 1))),
        (hooks.patch(site, source), source[:, :, site.channel]),
    ]:
        wanted = plain.clone()
        wanted[:, :, site.channel] = expected
        torch.testing.assert_close(seen(model, site, edit), wanted)
        assert not torch.equal(run(model, edit), run(model))


@pytest.mark.parametrize("site", SITES, ids=str)
def test_factor_one_changes_nothing_bit_for_bit(model, site):
    assert torch.equal(run(model, hooks.scale(site, 1.0)), model(tiny.TOKENS))


def test_each_row_can_have_its_own_factor(model):
    together = run(model, hooks.scale(SITE, [0.0, 1.0, 9.0]))
    for row, factor in enumerate([0.0, 1.0, 9.0]):
        torch.testing.assert_close(together[row], run(model, hooks.scale(SITE, factor))[row])


def test_a_patch_from_the_base_copies_the_bases_value(model, base):
    reference, kept = tiny.hf(base), []
    reference.model.layers[0].mlp.register_forward_hook(lambda module, args, output: kept.append(output))
    reference(tiny.TOKENS)
    patched = seen(model, SITE, hooks.patch(SITE, tlcrack.base_cache(model, tiny.TOKENS, SITE)))
    torch.testing.assert_close(patched[..., 3], kept[0][..., 3], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "positions", ["first", "generated", "prompt", "first_and_generated", [2, 6], "last", [-2, 7], slice(-2, 8, 2)]
)
def test_positions_mean_the_same_with_and_without_a_cache(model, positions):
    prompt = tiny.TOKENS[:1, :5]
    tokens = prompt
    for _ in range(6):
        logits = run(model, hooks.add(SITE, 30, positions=positions, prompt_length=5), tokens=tokens)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    options = {"max_new_tokens": 6, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with model.hooks(fwd_hooks=[hooks.add(SITE, 30, positions=positions)]):
        for cached in (True, False):
            assert model.generate(prompt, use_past_kv_cache=cached, **options).tolist() == tokens.tolist()
    runs = tlcrack.sweep(model, hooks.add(SITE, 30, positions=positions), factors=[0], prompts=prompt, max_new_tokens=6)
    assert runs.edits[0].answers == (tuple(tokens[0, 5:].tolist()),)


def test_the_first_position_is_the_first_real_token(model):
    mask = torch.ones_like(tiny.TOKENS)
    mask[1, :4] = 0
    plain, edited = (seen(model, SITE, hooks.add(SITE, n, positions="first"), attention_mask=mask) for n in (0, 1))
    assert (plain != edited).nonzero().tolist() == [[0, 0, 3], [1, 4, 3], [2, 0, 3]]


def test_a_hook_keeps_a_bfloat16_model_running(saved_adapter, base):
    model = tlcrack.load(saved_adapter, base=base, dtype=torch.bfloat16)
    assert seen(model, SITE, hooks.scale(SITE, [0.1, 0.2, 0.3])).dtype == torch.bfloat16


def test_a_wrong_name_or_channel_says_what_is_near(model):
    with pytest.raises(TlcrackError, match=r"nearest are blocks\.0\.hook_mlp_out"):
        run(model, hooks.zero(Site("blocks.0.hook_mlp_ot", 3)))
    with pytest.raises(TlcrackError, match=r"32 channels \(0 to 31\)"):
        run(model, hooks.zero(Site(SITE.hook_name, 900)))


@pytest.fixture(scope="module")
def foreign(base):
    """A model that its caller loaded."""
    from tlcrack.engine.models.lens import to_lens

    return to_lens(tiny.hf(base), tiny.tokenizer(), "tiny", {})[0]


def test_a_direction_is_projected_out_and_steered(model):
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0))
    direction = tlcrack.Direction("blocks.0.hook_resid_post", vector)
    plain = seen(model, direction, hooks.scale(direction, 1))
    unit = vector / vector.norm()
    torch.testing.assert_close(seen(model, direction, hooks.zero(direction)), plain - (plain @ unit)[..., None] * unit)
    torch.testing.assert_close(seen(model, direction, hooks.add(direction, 2)), plain + 2 * vector)


def test_a_site_may_be_several_channels_or_a_whole_hook_point(model):
    name = SITE.hook_name
    both = run(model, hooks.zero(SITE), hooks.zero(Site(name, 5)))
    assert torch.equal(run(model, hooks.zero(Site(name, [3, 5]))), both)
    assert torch.equal(run(model, hooks.zero([SITE, Site(name, 5)])), both)
    assert torch.equal(run(model, hooks.zero(name)), run(model, (name, lambda x, hook: 0 * x)))
    with pytest.raises(TlcrackError, match="2 hook points"):
        hooks.zero([SITE, Site.head(0, 0)])


@pytest.mark.parametrize("padding", [slice(0, 4), slice(5, 9)])
def test_the_mean_is_over_the_same_positions_and_no_padding(model, padding):
    mask = torch.ones_like(tiny.TOKENS)
    mask[1, padding] = 0
    cache = model.run_with_cache(tiny.TOKENS, attention_mask=mask)[1]
    values = cache[SITE.hook_name][..., 3]
    firsts = values[range(3), mask.argmax(1)]
    for positions, mean in [("all", values[mask.bool()].mean()), ("first", firsts.mean())]:
        edited = seen(model, SITE, hooks.mean_ablate(SITE, cache, positions=positions))
        torch.testing.assert_close(edited[0, 0, 3], mean)
    last = seen(model, SITE, hooks.add(SITE, 1, positions=-1), attention_mask=mask)[..., 3] - values
    assert last.argmax(1).tolist() == [8, 4 if padding.start else 8, 8]
    patched = seen(model, SITE, hooks.patch(SITE, cache), attention_mask=mask)
    torch.testing.assert_close(patched[..., 3], values)


def test_a_gradient_reaches_a_patchs_source(model):
    source = torch.zeros(3, 9, 32, requires_grad=True)
    (gradient,) = torch.autograd.grad(run(model, hooks.patch(SITE, source))[:, -1, 0].sum(), source)
    assert gradient.any(0).any(0).nonzero().tolist() == [[3]]


def test_the_bases_cache_is_whole_without_a_site_and_takes_a_list(model):
    whole = tlcrack.base_cache(model, tiny.TOKENS)
    outliers = tlcrack.find_outliers(model, hook_names=SITE.hook_name)
    assert torch.equal(whole[SITE.hook_name], tlcrack.base_cache(model, tiny.TOKENS, outliers)[SITE.hook_name])


def test_an_untracked_hook_fails_loudly_where_it_cannot_know_its_positions(foreign):
    first = hooks.add(SITE, 30, positions="first")
    tokens = tiny.TOKENS.clone()
    tokens[1, :3] = 256
    mask = (tokens != 256).long()
    options = {"max_new_tokens": 3, "do_sample": False, "verbose": False, "stop_at_eos": False}
    before = tiny.hooks_on(foreign)
    with hooks.tracking(foreign), foreign.hooks(fwd_hooks=[first]):
        foreign.generate(tiny.TOKENS, **options)
        tracked = foreign(tiny.TOKENS)
    assert tiny.hooks_on(foreign) == before
    assert torch.equal(run(foreign, first), tracked)
    with pytest.raises(TlcrackError, match=r"cache.*tracking"), foreign.hooks(fwd_hooks=[first]):
        foreign.generate(tiny.TOKENS, **options)
    with hooks.tracking(foreign):
        tracked = run(foreign, first, tokens=tokens, attention_mask=mask)
    assert torch.equal(run(foreign, first, tokens=tokens, attention_mask=mask), tracked)
    with pytest.raises(TlcrackError, match="prompt_length"):
        run(foreign, hooks.zero(SITE, positions="generated"))


def test_texts_of_different_lengths_are_padded_with_no_mask_and_still_keep_their_positions(model):
    texts = [f"a{tiny.EOS}", f"bcde{tiny.EOS}"]
    cache = model.run_with_cache(texts)[1]
    values = cache[SITE.hook_name][..., 3]
    last = seen(model, SITE, hooks.add(SITE, 1, positions="last"), tokens=texts)[..., 3] - values
    assert last.argmax(1).tolist() == [1, 4]
    mean = torch.cat([values[0, :2], values[1]]).mean()
    torch.testing.assert_close(seen(model, SITE, hooks.mean_ablate(SITE, cache))[0, 0, 3], mean)


@pytest.mark.parametrize("positions", ["last", "all", [0, -2]])
def test_a_model_that_its_caller_loaded_has_no_padding_edited(foreign, positions):
    texts, edit = ["a longer text", "ab", "a longer tex"], hooks.add(SITE, 30, positions=positions)
    moved = seen(foreign, SITE, edit, tokens=texts) - seen(foreign, SITE, hooks.add(SITE, 0), tokens=texts)
    for text, row in zip(texts, moved[..., 3]):
        places = {"last": [len(text) - 1], "all": range(len(text))}.get(str(positions), {0, len(text) - 2})
        assert row.nonzero()[:, 0].tolist() == sorted(places)


@pytest.mark.parametrize("sources", [["Name a red fruit."], ["Hi", "Name a red fruit."]])
@pytest.mark.parametrize("positions", ["last", [0, -1], slice(-2, None)])
def test_a_patch_counts_back_from_each_runs_own_end(model, sources, positions):
    name = "blocks.1.hook_resid_post"
    texts = ["Why?", "Name a fruit that is red and sweet."]
    cache = model.run_with_cache(tlcrack.to_tokens(model, sources), names_filter=name)[1]
    for edit in (hooks.patch(name, cache, positions=positions), hooks.at(hooks.patch(name, cache), positions)):
        logits = run(model, edit, tokens=tlcrack.to_tokens(model, texts))
        for row, (text, source) in enumerate(zip(texts, 2 * sources)):
            expected = model(tlcrack.to_tokens(model, source))[0, -1]
            torch.testing.assert_close(logits[row, len(text)], expected, atol=1e-4, rtol=0)


def test_a_patch_that_cannot_be_placed_is_refused(model):
    with pytest.raises(TlcrackError, match="too short"):
        run(model, hooks.patch(SITE, torch.zeros(1, 4, 32), positions=6))
    with pytest.raises(TlcrackError, match="attention_mask"):
        run(model, hooks.patch(SITE, torch.zeros(3, 4, 32), positions="last"))


@pytest.mark.parametrize("sites", [[], [SITE]])
def test_the_bases_cache_reads_texts_as_every_call_does(model, sites):
    texts = ["Hi", "Hello there"]
    cache = tlcrack.base_cache(model, texts, *sites)
    with tlcrack.adapter_strength(model, 0):
        expected = model.run_with_cache(torch.tensor([tlcrack.prompt_format(model).prompt("Hi")]))[1][SITE.hook_name]
    torch.testing.assert_close(cache[SITE.hook_name][:1, :3], expected, atol=1e-4, rtol=0)
    assert cache.attention_mask.sum(1).tolist() == [3, 12]


def test_directions_of_one_hook_point_are_projected_out_together(model):
    one, other = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    directions = [tlcrack.Direction(SITE.hook_name, vector) for vector in (one, one + other, other)]
    basis = torch.linalg.qr(torch.stack([one, other]).T).Q
    plain = seen(model, SITE, hooks.scale(SITE, 1))
    left = seen(model, SITE, hooks.zero(directions))
    torch.testing.assert_close(left, plain - plain @ basis @ basis.T, atol=1e-4, rtol=0)
    effects = tlcrack.measure(
        model, [directions[:2], directions[::-1]], prompts=tiny.TOKENS, metric=tlcrack.metrics.loss
    )
    expected = tlcrack.metrics.loss(run(model, hooks.zero(directions)), tiny.TOKENS).mean()
    torch.testing.assert_close(effects.values.flatten(), expected.detach().expand(2), atol=1e-4, rtol=0)
