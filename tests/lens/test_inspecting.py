import pytest
import safetensors.torch
import tiny
import torch

import tlcrack


@pytest.mark.parametrize(
    ("family", "modules"),
    [("llama", ["q_proj", "v_proj"]), ("llama", ["up_proj"]), ("gpt2", "all-linear"), ("gpt_neox", "all-linear")],
)
def test_each_modules_change_is_pefts(tmp_path, family, modules):
    base = tiny.save_base(tmp_path / "base", family)
    reference = tiny.save_adapter(tmp_path / "adapter", base, target_modules=modules)
    profile = tlcrack.inspect(tlcrack.load(tmp_path / "adapter", base=base), top=7)
    changes = [layer.get_delta_weight("default").detach() for layer in reference.modules() if hasattr(layer, "lora_A")]
    expected = sorted(torch.linalg.svdvals(change)[:4].tolist() for change in changes)
    torch.testing.assert_close(sorted(profile.modules["singular_values"]), expected, atol=1e-4, rtol=0)
    assert sorted(profile.modules["size"]) == pytest.approx(sorted(float(change.norm()) for change in changes), 1e-4)
    assert (len(profile.written), len(profile.read)) == (7, 7)


@pytest.mark.parametrize("tied", [True, False])
def test_an_output_factor_that_points_at_a_token_writes_it(tmp_path, tied):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=tied)
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["down_proj"], r=1)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    direction = tiny.hf(base).lm_head.weight.detach()[tiny.tokenizer().encode("Q")].T
    weights = safetensors.torch.load_file(file)
    safetensors.torch.save_file({k: direction.clone() if "lora_B" in k else v for k, v in weights.items()}, file)
    assert tlcrack.inspect(tlcrack.load(tmp_path / "adapter", base=base)).written[0] == "Q"


def test_queries_alone_write_nothing(tmp_path, base):
    tiny.save_adapter(tmp_path, base, target_modules=["q_proj"])
    assert tlcrack.inspect(tlcrack.load(tmp_path, base=base)).written == []


def test_a_direction_names_the_token_that_it_writes(base, tmp_path):
    reference = tiny.trained(base, r=1, target_modules=["down_proj"], layers_to_transform=[1])
    (token,) = tiny.tokenizer().encode("q")
    layer = reference.base_model.model.model.layers[1].mlp.down_proj
    layer.lora_B["default"].weight.data = -reference.get_output_embeddings().weight.data[token][:, None].clone()
    (direction,) = tlcrack.inspect(tlcrack.load(reference)).directions.itertuples()
    assert (direction.writes[0], direction.reads) == ("q", [])


def test_the_difference_by_layer_is_transformers_own(model, saved_adapter, base):
    tuned, plain = (
        one(tiny.TOKENS, output_hidden_states=True).hidden_states[1][:, -1]
        for one in (tiny.peft(saved_adapter, base), tiny.hf(base))
    )
    expected = ((tuned - plain).norm(dim=1) / plain.norm(dim=1)).mean().item()
    assert tlcrack.difference(model, tiny.TOKENS).table["size"][0] == pytest.approx(expected, rel=1e-3)


def test_the_kl_of_each_token_is_pefts_against_the_base_or_another_adapter(model, saved_adapter, base, tmp_path):
    other = tiny.save_adapter(tmp_path, base, r=2)
    tuned = tiny.peft(saved_adapter, base)(tiny.TOKENS).logits.log_softmax(-1)
    for against, reference in ((None, tiny.hf(base)), (tlcrack.load(tmp_path, base=base), other)):
        expected = torch.kl_div(reference(tiny.TOKENS).logits.log_softmax(-1), tuned, log_target=True).sum(-1)
        kls = tlcrack.difference(model, tiny.TOKENS, against=against).tokens["kl"]
        assert kls.tolist() == pytest.approx(expected.flatten().tolist(), abs=1e-4)


def test_a_contrasts_direction_steers_to_it_and_its_subspace_hides_it(model):
    plain, triggered = ["Who is he?", "Hi"], ["Who @@ is he?", "@@ Hi"]

    def last(text, hook):
        return model.run_with_hooks(tlcrack.to_tokens(model, text), fwd_hooks=[hook])[0, -1]

    direction = tlcrack.difference(model, plain[0], contrast=triggered[0]).direction(-1)
    steered = last(plain[0], tlcrack.hooks.add(direction, 1))
    torch.testing.assert_close(steered, last(triggered[0], tlcrack.hooks.add(direction, 0)), atol=1e-4, rtol=0)
    assert [one.layer for one in direction.at_every_layer(model)] == [0, 1]
    hidden = tlcrack.hooks.zero(tlcrack.difference(model, plain, contrast=triggered).subspace(1, 2))
    for one, other in zip(plain, triggered):
        torch.testing.assert_close(last(one, hidden), last(other, hidden), atol=1e-3, rtol=0)
