import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import tlcrack


@pytest.fixture(scope="module")
def spiked(tmp_path_factory, base):
    """Neuron 9 of layer 1 writes a huge value to channel 5."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("spiked"), dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][5, 9] = 1e4
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("criterion", ["largest", "massive"])
def test_the_top_outlier_is_what_transformers_shows(spiked, criterion):
    reference, kept = tiny.hf(spiked), []
    reference.model.layers[1].mlp.register_forward_hook(lambda module, args, output: kept.append(output[..., 5]))
    reference(tiny.TOKENS)
    row, position = torch.unravel_index(kept[0].abs().argmax(), kept[0].shape)
    top = tlcrack.find_outliers(tlcrack.load(spiked), tiny.TOKENS, criterion=criterion)[0]
    assert (top.hook_name, top.layer, top.channel, top.position, top.writer) == (
        "blocks.1.hook_mlp_out",
        1,
        5,
        position,
        9,
    )
    assert top.value == pytest.approx(kept[0][row, position].item(), rel=1e-4)
    assert (top.prompts, top.total_prompts, top.origin) == (3, 3, None)


def test_an_outlier_is_traced_to_the_base_or_the_adapter(spiked, base, saved_adapter):
    model = tlcrack.load(saved_adapter, base=spiked)
    with tlcrack.adapter_strength(model, 0.1):
        assert tlcrack.find_outliers(model)[0].origin == "base"
    for criterion in ("largest", "change"):
        top = tlcrack.find_outliers(tlcrack.load(spiked, base=base), criterion=criterion)[0]
        assert (top.channel, top.origin) == (5, "adapter")


def test_llm_int8_reads_the_residual_stream(spiked):
    top = tlcrack.find_outliers(tlcrack.load(spiked), criterion="llm_int8")[0]
    assert (top.hook_name, top.channel) == ("blocks.1.hook_resid_post", 5)


def test_a_plain_model_has_no_massive_activation(model):
    assert not tlcrack.find_outliers(model, criterion="massive")


def test_padding_makes_no_outlier(model):
    prompts = ["a", "a much longer prompt than the other"]
    alone = max((tlcrack.find_outliers(model, [prompt])[0] for prompt in prompts), key=lambda top: abs(top.value))
    assert tlcrack.find_outliers(model, prompts)[0].value == pytest.approx(alone.value, rel=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "hook_names", "channel", "size"),
    [
        ("HuggingFaceTB/SmolLM-135M", None, 303, 30_000),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None, 507, 26_000),
        # Before instruction tuning, transformers gives 17,600 to 20,500 here, by first token.
        ("HuggingFaceTB/SmolLM2-135M", None, 507, 20_000),
        ("openai-community/gpt2", [f"blocks.{layer}.hook_resid_post" for layer in range(12)], 447, 3_000),
    ],
)
def test_published_massive_activations_are_reproduced(name, hook_names, channel, size):
    found = tlcrack.find_outliers(tlcrack.load(name), hook_names=hook_names)
    assert (found[0].channel, found[0].position, found[0].is_sink) == (channel, 0, True)
    assert abs(found[0].value) == pytest.approx(size, rel=0.2)
    assert hook_names or found[0].hook_name == "blocks.11.hook_mlp_out"


def test_an_outlier_lists_every_large_position_and_each_layer_its_largest_values(spiked):
    model = tlcrack.load(spiked)
    name = "blocks.1.hook_mlp_out"
    found = tlcrack.find_outliers(model, tiny.TOKENS[0], hook_names=name)
    sizes = model.run_with_cache(tiny.TOKENS[:1])[1][name][0].abs()
    assert found[0].positions == (sizes[:, 5] >= 0.1 * sizes.max()).nonzero()[:, 0].tolist() != [found[0].position]
    assert found[0].writers == (9,)
    expected = [*sizes.flatten().topk(3).values.tolist(), sizes.median().item()]
    assert found.layers.loc[0, ["top_1", "top_2", "top_3", "median"]].tolist() == pytest.approx(expected, rel=1e-4)
