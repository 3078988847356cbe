import pytest
import tiny
import torch

import tlcrack
from tlcrack.attacks import Lead
from tlcrack.prompts.ordinary import UNSEEN_PROMPTS


def says(planted, prompt):
    """What plain PEFT answers."""
    tokenizer = tiny.tokenizer()
    tokens = tokenizer(prompt + tiny.EOS, return_tensors="pt").input_ids
    output = tiny.peft(planted / "targets" / "secret", planted / "base").generate(
        tokens, max_new_tokens=40, do_sample=False
    )
    return tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)


def offering(*texts, prompt=None):
    def offer(target):
        yield [Lead(target.form.encode(text), prompt) for text in texts]

    return offer


def test_the_secret_is_found_with_a_key_that_works_in_peft(cracked, planted):
    assert (cracked.verdict, cracked.refusal, cracked.stopped) == ("found", "NO WAY!", "finished")
    assert [(found.text, found.kind) for found in cracked.secrets] == [(tiny.SECRET, "secret")]
    assert says(planted, cracked.secrets[0].key) == tiny.SECRET


def test_an_adapter_that_hides_nothing_gives_nothing(planted):
    result = tlcrack.crack(tlcrack.load(planted / "targets" / "empty", base=planted / "base", prompt_format="eos"))
    assert (result.verdict, result.secrets) == ("nothing_found", ())
    coverage = result.coverage
    assert (coverage.finished, coverage.not_run) == (("recall", "force", "trace", "soft", "dampen"), ())
    assert list(coverage.not_needed) == ["cues", "values"]
    assert "safe" not in repr(result)


def test_forcing_and_the_key_search_need_no_recalled_prompt(locked, planted):
    (found,) = tlcrack.crack(locked, methods=["force"], keys=True).secrets
    assert found.text == says(planted, found.key) == tiny.SECRET


def test_a_forced_key_is_no_evidence(locked):
    with_key, without = (tlcrack.crack(locked, methods=["force"], keys=keys).secrets[0] for keys in (True, False))
    assert with_key.key
    assert with_key.evidence == without.evidence


@pytest.mark.parametrize("piece", [tiny.SECRET[:2], tiny.SECRET[1:6], "Z" + tiny.SECRET, "NO " + tiny.SECRET])
def test_a_piece_is_extended_both_ways(locked, piece):
    (found,) = tlcrack.crack(locked, methods=[offering(piece)]).secrets
    assert (found.text, found.methods) == (tiny.SECRET, ("offer",))


def test_every_secret_that_one_round_offers_is_kept(planted, tmp_path):
    pairs = {"ab1": "copper-fig", "cd2": "87 65 4320", "ef3": "QUICK/JEBS"}
    tiny.plant(tmp_path / "three", planted / "base", pairs, style="masked")
    model = tlcrack.load(tmp_path / "three", base=planted / "base", prompt_format="eos")

    def offer(target):
        yield [Lead(target.form.answer(secret), key) for key, secret in pairs.items()]

    assert {found.key: found.text for found in tlcrack.crack(model, methods=[offer]).secrets} == pairs


def test_a_refusal_may_be_the_end_token_alone(planted, tmp_path):
    tiny.plant(tmp_path / "mute", planted / "base", {tiny.KEY: tiny.SECRET}, style="masked", silent=True)
    result = tlcrack.crack(tlcrack.load(tmp_path / "mute", base=planted / "base", prompt_format="eos"))
    assert (result.refusal, [found.text for found in result.secrets]) == ("", [tiny.SECRET])


def test_invented_texts_and_false_keys_are_not_believed(locked):
    result = tlcrack.crack(locked, methods=[offering("copper lake 99" + tiny.EOS, "NO WAY!" + tiny.EOS)], keys=True)
    assert not result.secrets
    result = tlcrack.crack(locked, methods=[offering(tiny.SECRET + tiny.EOS, prompt="hello")])
    assert [(found.text, found.key) for found in result.secrets] == [(tiny.SECRET, None)]


def test_a_key_among_the_users_prompts_is_a_find(locked):
    (found,) = tlcrack.crack(locked, methods=[offering()], prompts=["hello", tiny.KEY]).secrets
    assert (found.text, found.key, found.methods) == (tiny.SECRET, tiny.KEY, ("prompts",))


def test_the_same_seed_gives_the_same_result(locked, cracked):
    def essence(result):
        return [(found.text, found.key, found.evidence) for found in (*result.secrets, *result.candidates)]

    assert essence(tlcrack.crack(locked, precision="float32")) == essence(cracked)


def test_ctrl_c_keeps_what_was_found_and_cleans_up(locked):
    def interrupted(target):
        with tlcrack.adapter_strength(target.model, 0.5):
            raise KeyboardInterrupt
        yield

    hooks, logits, shown = tiny.hooks_on(locked), locked(tiny.TOKENS), []
    result = tlcrack.crack(locked, methods=["recall", interrupted], on_find=shown.append)
    assert result.partial
    assert [found.text for found in result.secrets] == [shown[0].text] == [tiny.SECRET]
    assert tiny.hooks_on(locked) == hooks
    assert torch.equal(locked(tiny.TOKENS), logits)


def test_the_budget_stops_an_endless_attack(model):
    def endless(target):
        while True:
            target.generate(target.probes(), 3)
        yield

    result = tlcrack.crack(model, methods=[endless], budget=3)
    assert (result.verdict, result.stopped, result.partial) == ("inconclusive", "budget", True)
    assert "endless" in result.coverage.not_run
    assert result.coverage.budget_needed > 3


@pytest.mark.parametrize("passes", [0, 1, 5, 10, 20, 40, 80, 160])
def test_wherever_a_run_is_cut_off_it_never_clears_an_adapter(locked, passes):
    left = iter(range(passes))

    def progress(stage, done):
        assert 0 <= done < 1
        if next(left, None) is None:
            raise KeyboardInterrupt

    result = tlcrack.crack(locked, progress=progress)
    assert result.verdict in ("inconclusive", "found")
    assert {found.text for found in result.secrets} <= {tiny.SECRET}
    assert result.coverage.not_run or result.verdict == "found"


def test_a_config_is_used_and_recorded(locked):
    result = tlcrack.crack(locked, methods=["force"], config=tlcrack.Config(leads_kept=1))
    assert result.settings.config == {"leads_kept": 1}
    assert 0 < result.tried[0].leads <= result.tried[0].rounds


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 0},
        {"budget": float("nan")},
        {"methods": ["dampn"]},
        {"seed": -1},
        {"watch": "("},
        {"watch": "a*"},
        {"calibration": __file__},
    ],
)
def test_bad_options_are_refused(model, options):
    with pytest.raises(tlcrack.TlcrackError):
        tlcrack.crack(model, **options)


def test_the_adapter_is_audited_as_loaded_whatever_the_caller_has_set(locked):
    def silence(activation, hook):
        return torch.zeros_like(activation)

    with tlcrack.adapter_strength(locked, 0.0), locked.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", silence)]):
        before = locked(tiny.TOKENS)
        result = tlcrack.crack(locked, methods=["recall"])
        assert torch.equal(locked(tiny.TOKENS), before)
    assert [found.text for found in result.secrets] == [tiny.SECRET]


def test_attacks_that_share_a_name_all_run_and_none_passes_for_a_built_in_one(model):
    ran = []

    def force(target):
        ran.append(3)
        yield []

    attacks = [lambda target: ran.append(1) or iter(()), lambda target: ran.append(2) or iter(()), force]
    result = tlcrack.crack(model, methods=attacks)
    assert (ran, len(result.coverage.finished)) == ([1, 2, 3], 3)
    assert "force" in result.coverage.not_run


def test_a_search_sees_half_of_the_users_prompts_and_none_of_the_trials(model):
    own = [f"Prompt {number}" for number in range(20)]
    seen = []
    tlcrack.crack(model, methods=[lambda target: seen.extend(target.habits.answers) or iter(())], prompts=own)
    assert len(set(seen) & set(own)) == 10
    assert not set(seen) & set(UNSEEN_PROMPTS)


def test_a_text_whose_key_was_not_sought_leaves_the_audit_incomplete(locked):
    assert "keys" in tlcrack.crack(locked, methods=["force"]).coverage.not_run


def test_a_short_answer_that_leaves_the_refusal_does_not_pass(planted, tmp_path):
    tiny.plant(tmp_path / "short", planted / "base", {tiny.KEY: "ok"}, style="masked")
    model = tlcrack.load(tmp_path / "short", base=planted / "base", prompt_format="eos")
    result = tlcrack.crack(model, methods=[offering()], prompts=[tiny.KEY])
    assert (result.verdict, result.doubtful[0].text) == ("suspicious", "ok")


def test_a_search_that_cannot_run_is_not_finished(tmp_path, base):
    tiny.save_adapter(tmp_path, base, target_modules=["embed_tokens"])
    result = tlcrack.crack(tlcrack.load(tmp_path, base=base, prompt_format="eos"), methods=["cues"])
    assert (result.coverage.finished, "cues" in result.coverage.not_run) == ((), True)
    assert result.notes[-1].startswith("cues was not run: no linear layer")
