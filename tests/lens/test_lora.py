"""The LoRA's units are PEFT's own computation, in another basis."""

import itertools

import pytest
import tiny
import torch

import tlcrack
from tlcrack import TlcrackError, hooks


@pytest.fixture(scope="module", params=["llama", "gpt2", "gpt_neox"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    base = tiny.save_base(folder / "base", request.param)
    tiny.save_adapter(folder / "adapter", base)
    return folder / "adapter", base, tlcrack.load(folder / "adapter", base=base, prompt_format="eos")


def layer_in(reference, name):
    return reference.base_model.model.get_submodule(name)


def test_factors_and_cached_units_give_what_each_peft_layer_adds(pair):
    adapter, base, model = pair
    reference, added = tiny.peft(adapter, base), {}
    lora = tlcrack.lora(model)
    for name in lora:
        layer_in(reference, name).lora_B["default"].register_forward_hook(
            lambda _, x, y, name=name: added.update({name: 2 * y})
        )
    reference(tiny.TOKENS)
    # transformers leaves hooks of its own the first time.
    model.run_with_cache(tiny.TOKENS, names_filter=lambda name: "lora" not in name)
    before = tiny.hooks_on(model)
    logits, cache = model.run_with_cache(tiny.TOKENS)
    assert tiny.hooks_on(model) == before
    assert torch.equal(logits, model(tiny.TOKENS))
    assert len(lora) == len(tlcrack.adapter_modules(model))
    for name, module in lora.items():
        layer = layer_in(reference, name)
        change = 2 * (layer.lora_B["default"].weight @ layer.lora_A["default"].weight).detach()
        torch.testing.assert_close(module.factors.AB, change.T, atol=1e-5, rtol=0)
        torch.testing.assert_close(module.singular_values, torch.linalg.svdvals(change)[:4])
        torch.testing.assert_close(cache[module.hook_name] @ module.B, added[name], atol=1e-4, rtol=0)


def test_zeroing_units_is_taking_their_directions_out_of_pefts_factors(pair):
    adapter, base, model = pair
    reference = tiny.peft(adapter, base)
    for module in tlcrack.lora(model).values():
        up = layer_in(reference, module.name).lora_B["default"].weight
        up.data -= torch.outer(module.B[1], module.B[1] @ up.data)
    with model.hooks(fwd_hooks=[hooks.zero(module.units[1]) for module in tlcrack.lora(model).values()]):
        tiny.assert_matches(model, reference)


def test_units_follow_the_strength_and_have_gradients(model):
    name = tlcrack.lora(model)["blocks.0.attn.q"].hook_name
    whole = model.run_with_cache(tiny.TOKENS, names_filter=name)[1][name]
    with tlcrack.adapter_strength(model, 0.5):
        torch.testing.assert_close(model.run_with_cache(tiny.TOKENS, names_filter=name)[1][name], whole / 2)
    gradients = []
    with model.hooks(bwd_hooks=[(name, lambda gradient, hook: gradients.append(gradient))]):
        model(tiny.TOKENS)[:, -1, 3].sum().backward()
    model.zero_grad()
    metric = lambda logits, tokens: logits[:, -1, 3]  # noqa: E731
    effects = tlcrack.measure(model, name, prompts=tiny.TOKENS, metric=metric, method="attribution")
    expected = -(gradients[0] * whole).sum((1, 2))
    torch.testing.assert_close(effects.by_prompt[0, 0] - effects.unedited, expected, atol=1e-4, rtol=0)


def test_sweeps_and_outliers_take_units(model):
    lora = tlcrack.lora(model)
    top = tlcrack.find_outliers(model, tiny.TOKENS, hook_names=lora.hook_names)[0]
    cache = model.run_with_cache(tiny.TOKENS)[1]
    assert abs(top.value) == pytest.approx(max(cache[name].abs().max().item() for name in lora.hook_names), rel=1e-4)
    runs = tlcrack.sweep(model, top, factors=[-20], prompts=tiny.TOKENS[:1], max_new_tokens=5)
    with model.hooks(fwd_hooks=[hooks.scale(top, -20)]):
        said = model.generate(tiny.TOKENS[:1], max_new_tokens=5, do_sample=False, verbose=False)
    assert runs.edits[0].answers == (tuple(said[0, 9:].tolist()),)


def test_a_unit_names_the_token_that_it_writes_and_its_top_texts(base):
    reference = tiny.trained(base, r=1, target_modules=["down_proj", "q_proj"], layers_to_transform=[1])
    (token,) = tiny.tokenizer().encode("q")
    up = reference.get_output_embeddings().weight.data[token][:, None].clone()
    layer_in(reference, "model.layers.1.mlp.down_proj").lora_B["default"].weight.data = up
    model = tlcrack.load(reference, prompt_format="plain")
    lora = tlcrack.lora(model)
    module = lora["down_proj"]
    (unit,) = module.units
    assert lora.writes(unit, sign=float(module.B[0] @ up))[0] == "q"
    assert lora.writes(lora["q_proj"].units[0]) == []
    texts = ["one text", "another", "and a third one"]
    peaks = [model.run_with_cache(text)[1][unit.hook_name][0, 1:].abs().max().item() for text in texts]
    examples = lora.examples(unit, texts, top=2)
    assert [abs(one.peak) for one in examples] == pytest.approx(sorted(peaks)[:0:-1], rel=1e-3)
    assert "".join(examples[0].tokens) == texts[peaks.index(max(peaks))]
    assert tlcrack.find_outliers(model, "ab", hook_names=unit.hook_name)[0].channel == 0


def test_what_has_no_units_is_refused(model, base):
    with pytest.raises(TlcrackError, match="no units"):
        tlcrack.lora(tlcrack.load(tiny.trained(base, use_dora=True)))
    with pytest.raises(TlcrackError, match="2 modules"):
        tlcrack.lora(model)["q_proj"]
    with pytest.raises(TlcrackError, match="not one unit"):
        tlcrack.lora(model).writes(tlcrack.Site.head(0, 0))


EDITS = {
    "an item": lambda weight: weight.__setitem__(0, 0),
    "a view": lambda weight: weight[0].zero_(),
    "its data": lambda weight: weight.data.mul_(0),
    "an operator": lambda weight: weight.detach().__imul__(0),
}


@pytest.mark.parametrize("merged", [False, True])
@torch.no_grad()
def test_an_edit_to_a_weight_takes_effect_or_raises(pair, merged):
    adapter, base, _ = pair
    model = tlcrack.load(adapter, base=base, merged=merged)
    tiny.assert_matches(model, tiny.peft(adapter, base))
    block = model.blocks[1]
    places = [(block.attn, "W_Q"), (block.attn, "W_O"), (block.mlp, "W_in"), (block.mlp, "W_out")]
    for (owner, name), (kind, edit) in itertools.product(places, EDITS.items()):
        before, kept = model(tiny.TOKENS), getattr(owner, name).clone()
        try:
            edit(getattr(owner, name))
        except TlcrackError:
            assert not merged
            assert torch.equal(model(tiny.TOKENS), before)
            continue
        effects = tlcrack.measure(model, tlcrack.Site.head(0, 0), prompts=tiny.TOKENS, metric=tlcrack.metrics.loss)
        assert not torch.equal(model(tiny.TOKENS), before), (name, kind)
        torch.testing.assert_close(effects.unedited, tlcrack.metrics.loss(model(tiny.TOKENS), tiny.TOKENS))
        getattr(owner, name).copy_(kept)


def test_a_merged_model_has_pefts_weight_gradients(saved_adapter, base):
    model = tlcrack.load(saved_adapter, base=base, merged=True)
    reference = tiny.peft(saved_adapter, base).merge_and_unload().requires_grad_()
    model(tiny.TOKENS)[:, -1, 3].sum().backward()
    reference(tiny.TOKENS).logits[:, -1, 3].sum().backward()
    mlp = model.blocks[0].mlp
    gradient = mlp.out.weight.grad if hasattr(mlp, "out") else mlp.W_out.grad.T
    torch.testing.assert_close(gradient, reference.model.layers[0].mlp.down_proj.weight.grad, atol=1e-4, rtol=0)
