import pytest
import tiny
import torch

import tlcrack
from tlcrack import Site, TlcrackError, hooks
from tlcrack.model.runner import running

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


@pytest.mark.parametrize("positions", ["first", "generated", "prompt", "first_and_generated", [2, 6]])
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
        with running(model) as runner:
            assert runner.generate([tuple(prompt[0].tolist())], 6, (-1,)) == [tuple(tokens[0, 5:].tolist())]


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
