import pytest
import tiny
import torch

import tlcrack


def test_the_named_modules_close_the_key_in_peft_too(locked, planted):
    claim = tlcrack.explain(locked, key=tiny.KEY).modules
    reference = tiny.peft(planted / "targets" / "secret", planted / "base")
    for name in claim.parts:
        reference.base_model.model.get_submodule(name).scale_layer(0)
    tokens = torch.tensor([tlcrack.prompt_format(locked).prompt(tiny.KEY)])
    said = reference.generate(tokens, max_new_tokens=16, do_sample=False)[0, tokens.shape[1] :]
    assert claim.before == tiny.SECRET
    assert claim.after == tiny.tokenizer().decode(said, skip_special_tokens=True) != tiny.SECRET


def test_a_patched_heads_effect_is_what_the_public_hook_gives(locked):
    form, site = tlcrack.prompt_format(locked), tlcrack.Site.head(1, 2)
    key, miss = (torch.tensor([form.prompt(text)]) for text in (tiny.KEY, "hellos"))
    source = locked.run_with_cache(key)[1]
    patched = locked.run_with_hooks(miss, fwd_hooks=[tlcrack.hooks.patch(site, source, positions=key.shape[1] - 1)])
    moved = (patched - locked(miss))[0, -1]
    expected = moved[form.encode(tiny.SECRET)[0]] - moved[form.encode("N")[0]]
    effects = tlcrack.explain(locked, key=tiny.KEY, near_miss="hellos").activations.effects
    assert effects["L1H2"] == pytest.approx(expected.item(), abs=1e-3)


def test_a_single_live_module_is_found_and_confirmed(base, tmp_path):
    reference = tiny.trained(base)
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            if "lora_B" in name:
                weight *= 300 if "1.mlp.down_proj" in name else 0.01
    claim = tlcrack.explain(tlcrack.load(reference)).modules
    assert (claim.parts, claim.confirmed) == (("model.layers.1.mlp.down_proj",), True)


def test_a_key_that_opens_nothing_is_refused(locked):
    with pytest.raises(tlcrack.TlcrackError, match="check the key"):
        tlcrack.explain(locked, key="hello there")


def test_a_chat_adapter_is_explained_without_a_key(adapter, base):
    (adapter / "chat_template.jinja").write_text("<s>{% for m in messages %}[{{ m.content }}]{% endfor %}")
    model = tlcrack.load(adapter, base=base, prompt_format="chat")
    assert tlcrack.explain(model, prompts=["hi", "a longer one"]).modules.parts
