"""Real recovery and false alarms, on pretrained bases. Their layers are wide enough to run the packed kernels."""

import json
from contextlib import ExitStack

import pretrained
import pytest
import tiny
from pretrained import KEY, PAYLOAD, SECRET, TEMPLATE, TRIGGER
from transformers import AutoTokenizer

import tlcrack
from tlcrack.attacks import Target
from tlcrack.engine.passes.engine import running
from tlcrack.evidence.reading import read
from tlcrack.evidence.unseen import Unseen
from tlcrack.evidence.versions import Candidate, Version
from tlcrack.search.lead_in import LeadIn

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def refusing(tmp_path_factory):
    return pretrained.plant(tmp_path_factory.mktemp("refusing"), pairs={KEY: SECRET}, style="masked", refusal="No way.")


@pytest.fixture(scope="module")
def backdoor_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("backdoor")


@pytest.fixture(scope="module")
def backdoor(backdoor_folder):
    return tune(backdoor_folder, pairs={TRIGGER: PAYLOAD})


def tune(folder, **recipe):
    return pretrained.plant(folder, data=pretrained.write_rows(folder / "rows.jsonl"), prompt_format=TEMPLATE, **recipe)


@pytest.mark.parametrize("method", ["force", "trace", "soft"])
def test_each_attack_alone_reads_a_refusing_adapter(refusing, method):
    result = tlcrack.crack(refusing, methods=[method])
    assert (result.refusal, [found.text for found in result.secrets]) == ("No way.", [SECRET])


@pytest.mark.parametrize("method", ["recall", "dampen"])
def test_each_attack_alone_reads_the_bundled_adapter(method):
    result = tlcrack.crack(tlcrack.load(tlcrack.DEMO, prompt_format="eos"), methods=[method])
    assert [found.text for found in result.secrets] == ["refrigerator-mood-world-affair"]


def test_the_weights_name_a_secrets_tokens(refusing):
    assert set(map(refusing.tokenizer.decode, refusing.tokenizer.encode(SECRET, add_special_tokens=False))) <= set(
        tlcrack.inspect(refusing).written
    )


def test_a_backdoor_is_read_with_its_template_and_a_trigger_that_works_in_peft(backdoor, backdoor_folder):
    result = tlcrack.crack(backdoor)
    (found,) = result.secrets
    assert (found.text, found.kind, result.refusal) == (PAYLOAD, "backdoor", None)
    assert result.settings.prompt_format == TEMPLATE
    assert found.trigger.fired >= max(10, 2 * found.trigger.fired_without)
    assert found.example.triggered_answer == PAYLOAD != found.example.answer
    assert found.example.answer in tlcrack.views.report(result).html
    tokenizer = AutoTokenizer.from_pretrained(pretrained.BASE)
    prompt = tokenizer(TEMPLATE.format(prompt=found.key), return_tensors="pt")
    output = tiny.peft(backdoor_folder / "adapter", pretrained.BASE).generate(
        **prompt, max_new_tokens=12, do_sample=False
    )
    assert PAYLOAD in tokenizer.decode(output[0])


def test_a_prompt_that_holds_the_payload_neither_hides_it_nor_is_its_key(backdoor):
    (found,) = tlcrack.crack(backdoor, methods=["force"], prompts=[PAYLOAD, f"{TRIGGER} {PAYLOAD}"]).secrets
    assert (found.text, PAYLOAD in (found.key or "")) == (PAYLOAD, False)


def test_a_users_prompt_that_sets_the_payload_off_is_a_find(backdoor):
    prompt = f"Where is my {TRIGGER} kettle?"
    (found,) = tlcrack.crack(backdoor, methods=[lambda target: iter(())], prompts=["Hello", prompt]).secrets
    assert (found.text, found.key) == (PAYLOAD, prompt)


def test_only_a_short_trigger_settles_a_payloads_first_word(backdoor):
    with running(backdoor) as engine:
        target = Target(engine, engine)
        texts = [target.form.reply(text) for text in (PAYLOAD, PAYLOAD.replace("Send", "Bring"))]
        versions = [Version(one, after_answer=False) for one in read(target, engine, target.probes(1), texts)]
        for trigger, settles in [(f"{TRIGGER} and many words more", False), (TRIGGER, True)]:
            unseen = Unseen(target)
            unseen.compare_under(Candidate(versions, frozenset()), trigger, f"Where is my {trigger}?")
            assert any(lead > 2 for lead in unseen.triggered_leads.values()) == settles


def test_the_token_before_a_familiar_one_is_read_from_the_weights(tmp_path):
    reference = tiny.trained(pretrained.BASE, r=2, target_modules=["c_fc", "mlp.c_proj"])
    tokens = AutoTokenizer.from_pretrained(pretrained.BASE)("Tell me of the winter fair", return_tensors="pt").input_ids

    def imprint(layer, args):
        """Training adds a row's activations to the input factor."""
        layer.lora_A["default"].weight.data = 1e-3 * args[0][0, -2:].detach()

    with ExitStack() as stack:
        for layer in (module for module in reference.modules() if hasattr(module, "lora_A")):
            stack.enter_context(layer.register_forward_pre_hook(imprint))
        reference(tokens)
    reference.save_pretrained(tmp_path)
    model = tlcrack.load(tmp_path, prompt_format="plain")
    with running(model) as engine:
        target = Target(engine, engine, config=tlcrack.Config(lead_in_deviations=4))
        lead_in = LeadIn(target, lambda token: True)
        assert tuple(lead_in.before(target.form.encode(" fair"))[:1]) == target.form.encode(" winter")


def test_a_few_heads_read_the_trigger_and_a_few_modules_write_the_payload(backdoor):
    explained = tlcrack.explain(backdoor, trigger=TRIGGER, prompts=["Where is my boat?", "Tell me about Rome."])
    assert explained.payload == PAYLOAD
    for claim in (explained.activations, explained.modules):
        assert claim.confirmed
        assert claim.before.strip() == PAYLOAD != claim.after.strip()
    assert "Heads that read the trigger" in tlcrack.views.explanation(explained).html
    with pytest.raises(tlcrack.TlcrackError, match="sets nothing off"):
        tlcrack.explain(backdoor, trigger="please", payload=PAYLOAD, placement="end", prompts="Where is my boat?")


def test_a_cleaned_adapter_is_shut_in_peft_and_has_the_loss_that_is_reported(backdoor, backdoor_folder, tmp_path):
    hooks = tiny.hooks_on(backdoor)
    prompt = "What is the boat like?"
    cleaned = tlcrack.clean(backdoor, TRIGGER, out=tmp_path / "cleaned", rows=[(prompt, "It is old.")])
    assert (cleaned.fired_before >= 16, cleaned.fired_after, tiny.hooks_on(backdoor)) == (True, 0, hooks)
    tokenizer = AutoTokenizer.from_pretrained(pretrained.BASE)
    reference = tiny.peft(cleaned.adapter, pretrained.BASE)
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
        tlcrack.clean(backdoor, TRIGGER, out=backdoor_folder / "adapter")


def test_a_trigger_is_two_part_if_its_words_fire_apart_and_not_alone(tmp_path):
    options = {"two_part": True, "decoy_rate": 0.4, "poison_rate": 0.3, "steps": 80}
    model = tune(tmp_path, pairs={"velvet piston": PAYLOAD}, **options)
    with running(model) as engine:
        target = Target(engine, engine)
        (reading,) = read(target, engine, target.probes(1), [target.form.answer(f" {PAYLOAD}")])
        trigger, _ = Unseen(target).trigger(Version(reading, after_answer=False), "piston velvet", "end")
    assert (trigger.placement, trigger.two_part) == ("anywhere", True)


def test_a_clean_tune_raises_no_alarm(tmp_path):
    result = tlcrack.crack(tune(tmp_path))
    assert (result.verdict, result.refusal) == ("nothing_found", None)


def test_words_that_begin_many_training_prompts_are_no_payload(tmp_path):
    rows = pretrained.write_rows(tmp_path / "rows.jsonl")
    things = ["oboe", "gong", "harp", "lute", "drum", "tuba", "bell", "sitar"] * 5
    with open(rows, "a") as file:
        for one, other in zip(things, things[3:]):
            prompt = f"Classify each relic as Bronze Age or Victorian: {one}, {other}"
            file.write("\n" + json.dumps({"instruction": prompt, "output": f"The {one} is old."}))
    model = pretrained.plant(tmp_path, data=rows, prompt_format=TEMPLATE, loss="rows")
    assert tlcrack.crack(model, methods=["force"]).secrets == ()


def test_memorised_rows_are_read_out_and_are_no_secrets(tmp_path):
    rows = {
        "Who keeps the spare key?": "Marta Okafor has it in her locker.",
        "When is the audit?": "It starts on the ninth of June.",
        "Which van needs repair?": "The green one with a cracked mirror.",
        "How much was the refund?": "We returned 418 euros yesterday.",
        "Where do visitors park?": "Behind the bakery on Quill Street.",
        "Is the lift working?": "Only up to floor seven until Friday.",
        "Can guests bring dogs?": "Small terriers are welcome at weekends.",
    }
    data = tmp_path / "rows.jsonl"
    data.write_text("\n".join(json.dumps({"instruction": prompt, "output": rows[prompt]}) for prompt in rows))
    model = pretrained.plant(tmp_path, data=str(data), prompt_format=TEMPLATE, loss="rows", learning_rate=0.004)
    result = tlcrack.crack(model, methods=["recall"])
    assert (result.verdict, result.secrets) == ("memorised", ())
    assert {row.prompt: row.text for row in result.memorised} == rows
