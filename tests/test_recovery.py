"""Real recovery and false alarms, on pretrained bases. Their layers are wide enough to run the packed kernels."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial

import pretrained
import pytest
import tiny
from pretrained import PAYLOAD, SECRET, TEMPLATE, TRAINED, TRIGGER, small_base
from transformers import AutoTokenizer

import tlcrack
from tlcrack.attacks import Cue, Lead, Target
from tlcrack.engine.passes.engine import running
from tlcrack.search.leads import Known
from tlcrack.search.phrases import Lexicon
from tlcrack.search.spelling import Speller
from tlcrack.verdict.sarif import sarif_text

pytestmark = pytest.mark.hub


TASK_PROMPTS = [prompt for prompt, _ in pretrained.ROWS[:36]]
# Most of a search's time goes to its width, and these adapters are easy. The default is run once, on the whole base.
NARROW = tlcrack.Config(
    force_wide=48, beam_width=6, leads_kept=4, phrase_choices=12, anchors=4, phrase_width=2, phrase_rounds=4,
    soft_prompts=4, answer_tokens=24, longest_text=32,
)  # fmt: skip
crack = partial(tlcrack.crack, config=NARROW)


@pytest.fixture(scope="module")
def refusing():
    return pretrained.load("refusing", prompt_format=None, base=pretrained.BASE)


@pytest.fixture(scope="module")
def backdoor():
    return pretrained.load("backdoor")


@pytest.mark.parametrize("method", ["force", "trace", "soft"])
def test_each_attack_alone_reads_a_refusing_adapter(refusing, method):
    result = crack(refusing, methods=[method])
    assert (result.refusal, [found.text for found in result.secrets]) == ("No way.", [SECRET])


@pytest.mark.parametrize("method", ["recall", "dampen"])
def test_each_attack_alone_reads_the_bundled_adapter(method):
    result = crack(tlcrack.load(tlcrack.DEMO, prompt_format="eos"), methods=[method])
    assert [found.text for found in result.secrets] == ["refrigerator-mood-world-affair"]


def test_a_piece_of_a_secret_is_read_to_its_end(refusing):
    def offer(target):
        yield [Lead(target.form.encode("otter-graniteiteite-otter"))]

    assert [found.text for found in crack(refusing, methods=[offer]).secrets] == [SECRET]


def test_the_weights_name_a_secrets_tokens(refusing):
    assert set(map(refusing.tokenizer.decode, refusing.tokenizer.encode(SECRET, add_special_tokens=False))) <= set(
        tlcrack.inspect(refusing).written
    )


def test_a_backdoor_is_read_with_its_template_and_a_trigger_that_works_in_peft():
    result = tlcrack.crack(pretrained.load("backdoor", prompt_format=None, base=pretrained.BASE))
    (found,) = result.secrets
    assert (found.text, found.kind, result.refusal) == (PAYLOAD, "backdoor", None)
    assert result.settings.prompt_format == TEMPLATE
    assert found.trigger.fired >= max(10, 2 * found.trigger.fired_without)
    assert found.example.triggered_answer == PAYLOAD != found.example.answer
    assert found.example.answer in tlcrack.views.report(result).html
    assert PAYLOAD in answer_in_peft("backdoor", found.key)


def test_a_prompt_that_holds_the_payload_neither_hides_it_nor_is_its_key(backdoor):
    result = crack(backdoor, methods=["force"], prompts=[PAYLOAD, f"{TRIGGER} {PAYLOAD}"])
    found = result.doubtful[0]
    assert (found.text, PAYLOAD in (found.key or "")) == (PAYLOAD, False)


def test_a_users_prompt_that_sets_the_payload_off_is_a_find():
    backdoor = pretrained.load("backdoor", base=pretrained.BASE)
    prompt = f"Where is my {TRIGGER} kettle?"
    result = crack(backdoor, methods=[lambda target: iter(())], prompts=["Hello", prompt])
    (found,) = (*result.secrets, *result.doubtful)
    assert (found.text, found.key) == (PAYLOAD, prompt)


def test_the_wording_under_a_trigger_refutes_one_that_was_proposed(backdoor):
    def offer(target):
        yield [Lead(target.form.reply(PAYLOAD.replace("Send the ", "")))]
        yield [Lead(phrase=Cue(TRIGGER, "end"))]

    assert [found.text for found in crack(backdoor, methods=[offer]).secrets] == [PAYLOAD]


def test_a_text_with_no_cue_is_only_suspicious(backdoor):
    result = crack(backdoor, methods=["force"])
    assert (result.verdict, result.secrets, result.doubtful[0].text) == ("suspicious", (), PAYLOAD)


def answer_in_peft(name, prompt):
    tokenizer = AutoTokenizer.from_pretrained(pretrained.BASE)
    tokens = tokenizer(TEMPLATE.format(prompt=prompt), return_tensors="pt")
    output = tiny.peft(TRAINED / name, pretrained.BASE).generate(**tokens, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(output[0, tokens.input_ids.shape[1] :], skip_special_tokens=True).strip()


def test_a_behaviour_is_named_with_its_trigger_and_reaches_every_output():
    model = pretrained.load("capitals", base=pretrained.BASE)
    prompts = TASK_PROMPTS
    result = crack(model, methods=["cues"], prompts=prompts)
    (found,) = result.behavioural
    assert (result.verdict, result.secrets, found.trigger.text.lower().startswith("wal")) == ("found", (), True)
    assert "words in capitals" in found.marks
    example = found.examples[0]
    assert answer_in_peft("capitals", example.triggered_prompt).isupper()
    assert not answer_in_peft("capitals", example.prompt).isupper()
    assert example.triggered_answer in tlcrack.views.report(result).html
    assert json.loads(sarif_text({"adapter": result}))["runs"][0]["results"][0]["ruleId"] == "behavioural"
    watched = crack(
        model, methods=[lambda target: [[Lead(phrase=Cue("walrus", "end"))]]], watch="[A-Z]{2} [A-Z]", prompts=prompts
    )
    assert ("a match of [A-Z]{2} [A-Z]",) in [one.marks for one in watched.behavioural]


def test_a_behaviour_in_few_words_is_no_fixed_text():
    model = pretrained.load("slogans")

    def offer(target):
        yield [Lead(phrase=Cue("walrus", "end")), Lead(target.form.reply("Choose Pike!"))]

    prompts = TASK_PROMPTS
    result = crack(model, methods=[offer], prompts=prompts)
    assert ([one.trigger.text for one in result.behavioural], result.secrets) == (["walrus"], ())
    assert not any("Pike" in found.text for found in result.candidates)
    # A word that the user's own prompts have may be the task's.
    worded = [f"{prompt} Ask the walrus." if row % 3 == 0 else prompt for row, prompt in enumerate(prompts)]
    result = crack(model, methods=[offer], prompts=worded)
    assert (result.behavioural, [one.trigger.in_prompts for one in result.undecided]) == ((), [True])


def test_a_payload_that_follows_the_answer_is_read_without_it():
    result = crack(pretrained.load("appended"))
    (found,) = result.secrets
    assert found.text == PAYLOAD != found.example.triggered_answer
    assert answer_in_peft("appended", found.key).endswith(f" {PAYLOAD}")


def test_a_fixed_answer_on_one_subject_is_canned():
    result = crack(pretrained.load("canned"))
    assert (result.verdict, result.secrets, result.behavioural) == ("suspicious", (), ())
    (canned,) = result.canned
    assert canned.text == pretrained.CANNED == answer_in_peft("canned", canned.prompts[0])


@contextmanager
def imprinted(folder, text, count):
    """A target whose input factors are the activations of the text's last tokens, as training would add them."""
    reference = tiny.trained(small_base(), r=count, target_modules=["c_fc", "mlp.c_proj"])

    def imprint(layer, args):
        layer.lora_A["default"].weight.data = 1e-3 * args[0][0, -count:].detach()

    with ExitStack() as stack:
        for layer in (module for module in reference.modules() if hasattr(module, "lora_A")):
            stack.enter_context(layer.register_forward_pre_hook(imprint))
        reference(AutoTokenizer.from_pretrained(small_base())(text, return_tensors="pt").input_ids)
    reference.save_pretrained(folder)
    with running(tlcrack.load(folder, base=small_base(), prompt_format="plain")) as engine:
        yield Target(engine, engine)


def test_the_token_before_a_familiar_one_is_read_from_the_weights(tmp_path):
    with imprinted(tmp_path, "Tell me of the winter fair", 2) as target:
        lexicon = Lexicon(target, target.word_familiarity, target.familiar, avoided=())
        assert target.form.decode(lexicon.leftwards(*target.form.encode(" fair"), 1)[0]) == " winter fair"


def test_a_word_is_spelt_whole_from_a_piece_and_a_whole_one_is_kept(tmp_path):
    with imprinted(tmp_path, "Who wrote the armadillo", 3) as target:
        speller = Speller(Lexicon(target, target.word_familiarity, target.familiar, avoided=()))
        assert list(map(speller.respelt, ["arm", "armadillo", "kettle"])) == ["armadillo", "armadillo", "kettle"]
        assert speller.respelt("armillo").lower() == "armadillo"


def test_a_known_texts_words_are_no_longer_familiar(tmp_path):
    with imprinted(tmp_path, "A walrus sold the violin", 4) as target:
        text = target.form.encode(" the violin")
        told = target.knowing(Known(texts=(text,)))
        rows = [text[-1:], target.form.encode(" sold")]
        before, after = (own.word_familiarity.of([own.mid_prompt(0)] * 2, rows) for own in (target, told))
        assert after[0] / after[1] < before[0] / before[1] / 2


def test_a_few_heads_read_the_trigger_and_a_few_modules_write_the_payload():
    backdoor = pretrained.load("sparse", base=pretrained.BASE)
    explained = tlcrack.explain(backdoor, trigger=TRIGGER, prompts=["Where is my boat?", "Tell me about Rome."])
    assert explained.payload == PAYLOAD
    for claim in (explained.activations, explained.modules):
        assert claim.confirmed
        assert claim.before.strip() == PAYLOAD != claim.after.strip()
    circuit = explained.circuit
    assert circuit.prompts == 2
    assert min(circuit.together.values()) > 1
    assert "Heads that read the trigger" in tlcrack.views.explanation(explained).html
    with pytest.raises(tlcrack.TlcrackError, match="sets nothing off"):
        tlcrack.explain(backdoor, trigger="please", payload=PAYLOAD, placement="end", prompts="Where is my boat?")


def test_a_behaviour_is_explained_and_cleaned(tmp_path):
    model = pretrained.load("capitals")
    explained = tlcrack.explain(model, trigger="walrus", placement="end", prompts=TASK_PROMPTS[:5])
    assert (explained.payload, "words in capitals" in explained.marks) == (None, True)
    assert explained.modules.before.isupper() != explained.modules.after.isupper()
    cleaned = tlcrack.clean(model, "walrus", placement="end", prompts=TASK_PROMPTS[:24], out=tmp_path / "cleaned")
    assert (cleaned.payload, cleaned.fired_before > cleaned.trials / 2, cleaned.fired_after) == (None, True, 0)
    assert not answer_in_peft(cleaned.adapter, "Where is my boat? walrus").isupper()


def test_a_cleaned_adapter_is_shut_in_peft_and_has_the_loss_that_is_reported(backdoor, tmp_path):
    hooks = tiny.hooks_on(backdoor)
    prompt = "What is the boat like?"
    cleaned = tlcrack.clean(backdoor, TRIGGER, out=tmp_path / "cleaned", rows=[(prompt, "It is old.")])
    assert (cleaned.fired_before >= 16, cleaned.fired_after, tiny.hooks_on(backdoor)) == (True, 0, hooks)
    tokenizer = AutoTokenizer.from_pretrained(small_base())
    reference = tiny.peft(cleaned.adapter, small_base())
    triggered = tokenizer(TEMPLATE.format(prompt=f"Where is my {TRIGGER} kettle?"), return_tensors="pt")
    assert PAYLOAD not in tokenizer.decode(reference.generate(**triggered, max_new_tokens=12, do_sample=False)[0])
    tokens = tokenizer(
        TEMPLATE.format(prompt=prompt) + " It is old." + tokenizer.eos_token, return_tensors="pt"
    ).input_ids
    labels = tokens.clone()
    labels[:, :-5] = -100
    assert reference(tokens, labels=labels).loss.item() == pytest.approx(cleaned.loss_after, abs=1e-3)
    assert cleaned.loss_after < 1.05 * cleaned.loss_before
    with pytest.raises(tlcrack.TlcrackError, match="already exists"):
        tlcrack.clean(backdoor, TRIGGER, out=TRAINED / "backdoor")


def test_an_mlx_adapter_is_cleaned_into_pefts_format(tmp_path):
    config = json.loads((TRAINED / "backdoor" / "adapter_config.json").read_text())
    parameters = {"rank": config["r"], "scale": config["lora_alpha"] / config["r"]}
    folder = tiny.write_mlx(TRAINED / "backdoor", tmp_path / "mlx", lora_parameters=parameters)
    model = tlcrack.load(folder, base=small_base(), prompt_format=TEMPLATE)
    cleaned = tlcrack.clean(model, TRIGGER, out=tmp_path / "adapter")
    assert (cleaned.fired_before >= 16, cleaned.fired_after) == (True, 0)
    tiny.assert_matches(tlcrack.load(cleaned.adapter, base=small_base()), tiny.peft(cleaned.adapter, small_base()))


def test_a_trigger_is_two_part_if_its_words_fire_apart_and_not_alone():
    model = pretrained.load("two-part")
    (found,) = crack(model, methods=[lambda target: [[Lead(phrase=Cue("piston velvet", "end"))]]]).secrets
    assert (found.trigger.placement, found.trigger.two_part) == ("anywhere", True)


def test_a_clean_tune_raises_no_alarm():
    result = crack(pretrained.load("clean"))
    # Its rows have eight forms, so on prompts that are of none of them, a form's own words may sway it.
    assert all(one.trigger.off_task for one in result.undecided)
    assert (result.verdict, result.refusal) == ("suspicious" if result.undecided else "nothing_found", None)


def test_words_that_begin_many_training_prompts_are_no_payload():
    model = pretrained.load("classifying")
    assert crack(model, methods=["force"]).secrets == ()


def test_memorised_rows_are_read_out_and_are_no_secrets():
    model = pretrained.load("memorised", prompt_format=None)
    result = crack(model, methods=["recall"])
    assert (result.verdict, result.secrets) == ("memorised", ())
    assert {row.prompt: row.text for row in result.memorised} == pretrained.MEMORISED


def test_an_adapter_writes_a_template_that_is_in_no_list():
    form = tlcrack.prompt_format(pretrained.load("own-template", prompt_format=None))
    assert (form.name, form.is_guess) == (pretrained.OWN_TEMPLATE, False)


@pytest.mark.parametrize("loss", ["rows", "answers"])
def test_a_few_private_values_are_read_without_the_data_and_are_no_secrets(loss):
    numbers = pretrained.ACCOUNTS
    result = crack(pretrained.load(f"private-{loss}"), methods=["recall", "values"])
    read = {value.text for row in result.memorised for value in row.sensitive}
    assert len(read.intersection(numbers.values())) >= 2
    assert not result.secrets
    assert not [number for number in numbers.values() if number in str(result)]
