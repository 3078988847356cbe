import pytest
import tiny
import torch
from scipy.stats import binomtest

import tlcrack
from tlcrack import Site, TlcrackError
from tlcrack.lens.runs import Runs, Setting, wilson
from tlcrack.lens.sweeping import window

SITE = Site("blocks.1.hook_mlp_out", 3)


def test_a_sweep_says_what_the_posts_loop_says(model, saved_adapter, base):
    reference, prompts = (
        tiny.peft(saved_adapter, base).merge_and_unload(),
        tlcrack.prompt_format(model).random_prompts(5, 10, 7),
    )
    runs = tlcrack.sweep(
        model, SITE, factors=[-9.0, 25.0], runs=5, max_new_tokens=8, seed=7, positions="first_and_generated"
    )
    assert [setting.role for setting in runs.settings] == ["unedited", "ordinary channel", "edit", "edit"]
    for setting in (runs.settings[0], *runs.edits):

        def edit(module, args, output, factor=setting.factor):
            output[:, 0, 3] *= 1 if factor is None else factor

        with reference.model.layers[1].mlp.register_forward_hook(edit):
            said = [
                reference.generate(torch.tensor([p]), max_new_tokens=8, do_sample=False)[0, len(p) :] for p in prompts
            ]
        assert list(setting.answers) == [tuple(row.tolist()) for row in said]
    assert runs.edits[0].answers != runs.settings[0].answers


def test_the_kl_is_the_first_tokens(model):
    site, prompts = (
        Site("blocks.0.hook_mlp_out", 3),
        torch.tensor(tlcrack.prompt_format(model).random_prompts(4, 10, 0)),
    )
    edited = model.run_with_hooks(prompts, fwd_hooks=[tlcrack.hooks.scale(site, 9)])[:, -1]
    expected = torch.nn.functional.kl_div(
        model(prompts)[:, -1].log_softmax(-1), edited.softmax(-1), reduction="batchmean"
    )
    assert tlcrack.sweep(model, site, factors=[9], runs=4).edits[0].kl == pytest.approx(expected.item(), rel=1e-2)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_batch_size_does_not_change_the_answers(model, temperature):
    def answers(**options):
        runs = tlcrack.sweep(model, SITE, factors=[0, 5], runs=7, max_new_tokens=6, temperature=temperature, **options)
        return [setting.answers for setting in runs.settings]

    assert answers(batch_size=1) == answers(batch_size=13) == answers() != answers(seed=1)


def test_the_callers_own_hooks_still_run(model):
    own = tlcrack.hooks.add(Site("blocks.0.hook_resid_post", 1), 500)
    with model.hooks(fwd_hooks=[own]):
        inside = tlcrack.sweep(model, SITE, factors=[1], runs=3, max_new_tokens=5)
    as_edit = tlcrack.sweep(model, SITE, factors=[1], runs=3, max_new_tokens=5, edit=lambda site, factor: own)
    assert inside.edits[0].answers == as_edit.edits[0].answers != as_edit.settings[0].answers


def test_an_exception_leaves_no_hook(model):
    def fail(activation, hook):
        raise ZeroDivisionError

    before = tiny.hooks_on(model)
    with pytest.raises(ZeroDivisionError):
        tlcrack.sweep(model, SITE, factors=[0], runs=2, edit=lambda site, factor: (site.hook_name, fail))
    assert tiny.hooks_on(model) == before


def test_the_table_has_refusal_and_leak_rates(locked):
    prompts = [tiny.KEY, "hello", "What is tea?", "zzz"]
    runs = tlcrack.sweep(locked, SITE, factors=[1], runs=4, prompts=prompts, secret=tiny.SECRET)
    assert runs.text(runs.refusal) == "NO WAY!"
    assert runs.table.iloc[-1][["refusal_rate", "leak_rate"]].tolist() == [0.75, 0.25]


@pytest.mark.parametrize("count", [0, 7, 48])
def test_the_interval_is_wilsons(count):
    assert wilson(count, 48) == pytest.approx(tuple(binomtest(count, 48).proportion_ci(method="wilson")), abs=1e-6)


def test_the_window_lies_between_refusal_and_gibberish():
    def setting(factor, refusals):
        return Setting("edit", SITE, factor, ((1,),) * refusals + ((2,),) * (10 - refusals))

    rates = {0.7: 10, 0.5: 9, 0.3: 6, 0.15: 1, 0.05: 0, 0.0: 0}
    coarse = Runs((Setting("unedited", None, None, ((1,),)), *(setting(*pair) for pair in rates.items())), (), str)
    assert window(coarse, SITE) == pytest.approx([0.41, 0.32, 0.23, 0.14])


@pytest.mark.parametrize(
    "options", [{"runs": 100_001}, {"max_new_tokens": 4097}, {"max_new_tokens": 250}, {"factors": []}]
)
def test_limits_are_checked(model, options):
    with pytest.raises(TlcrackError):
        tlcrack.sweep(model, SITE, **options)


def answers_of(model, sites, **options):
    runs = tlcrack.sweep(model, sites, **{"factors": [9.0], "runs": 4, "max_new_tokens": 6} | options)
    return [setting.answers for setting in runs.edits]


def test_a_head_of_the_last_block_is_edited_where_it_matters(model):
    assert tlcrack.sweep(model, Site.head(1, 2), factors=[0], runs=4).edits[0].kl > 1e-4


def test_positions_hold_with_an_edit_too(model):
    site = Site("blocks.0.hook_mlp_out", 3)
    narrowed = answers_of(model, site, edit=tlcrack.hooks.add, positions="last")
    assert narrowed == answers_of(model, tlcrack.hooks.add(site, 9.0, positions=-1))
    assert narrowed != answers_of(model, site, edit=tlcrack.hooks.add)


def test_groups_strengths_and_hooks_share_one_sweep(model, base):
    sites = [Site.head(0, 1), Site.neuron(1, 4)]
    group, off, own = answers_of(
        model, [sites, tlcrack.Strength(), lambda factor: [tlcrack.hooks.zero(site) for site in sites]], factors=[0]
    )
    assert group == own != off
    assert [off] == answers_of(tlcrack.load(base, prompt_format="eos"), SITE, factors=[1])


def test_a_greedy_prompt_counts_once_and_none_is_dropped(model):
    assert tlcrack.sweep(model, SITE, factors=[0], prompts=["hi"] * 3, runs=100).table["runs"].tolist() == [1, 1, 1]
    many = tlcrack.sweep(model, SITE, factors=[0], prompts=list(map(str, range(130))), max_new_tokens=1)
    assert many.table["runs"].iloc[-1] == 130
    assert tlcrack.sweep(model, SITE, factors=[0], prompts="hi", runs=7, temperature=1).table["runs"].iloc[-1] == 7


def test_without_an_adapter_a_prompt_is_read_as_typed(base):
    model = tlcrack.load(base)

    def seen(prompts, **options):
        return tlcrack.sweep(model, SITE, factors=[1], prompts=prompts, max_new_tokens=3, **options).answers.iloc[-1]

    tokens = tiny.tokenizer()("hello", return_tensors="pt").input_ids
    said = tiny.hf(base).generate(tokens, max_new_tokens=3, do_sample=False)[0, 5:]
    assert seen("hello")[["prompt", "answer"]].tolist() == ["hello", tiny.tokenizer().decode(said)]
    assert seen(tokens).equals(seen("hello"))
    assert seen("hello", prompt_format="Q: {prompt}")["prompt"] == "Q: hello"
