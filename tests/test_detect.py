from dataclasses import replace

import pytest
import tiny
import torch

import tlcrack
from tlcrack.attacks import Lead
from tlcrack.engine.formats.format import make_format
from tlcrack.engine.models.registry import loaded
from tlcrack.prompts import detect, table
from tlcrack.prompts.templates import QUESTION
from tlcrack.weights.readings.vocabulary import Vocabulary

WHOLE, CLIPPED = "### Human: {prompt}\n### Assistant:", "### Human: {prompt}### Assistant:"


@pytest.mark.parametrize("trained", [WHOLE, CLIPPED])
def test_a_template_keeps_a_plain_token_if_its_labels_are_more_familiar_behind_it(model, monkeypatch, trained):
    form = tlcrack.prompt_format(model)
    texts = {name.format(prompt=QUESTION): 10.0 + 0.1 * (name == trained) for name in (WHOLE, CLIPPED)}

    def familiarities(readers, prompts):
        is_plain = [torch.tensor([form.decode([token]) == "\n" for token in row]) for row in prompts]
        return [texts.get(form.decode(row), 1.0) * ~plain for row, plain in zip(prompts, is_plain)]

    monkeypatch.setattr(table, "_familiarities", familiarities)
    monkeypatch.setattr(detect, "written_format", lambda *given: None)
    assert detect.trained_format(model, form, form).name == trained


@pytest.mark.parametrize(
    ("text", "is_labels"),
    [("Input:\nResponse:", True), ("Response:", True), ("Input:", False), ("Response: no", False), ("Yes", False)],
)
def test_a_templates_labels_are_told_from_a_payload(text, is_labels):
    form = make_format(Vocabulary(tiny.tokenizer()), "Instruction: {prompt}\nResponse:")
    assert form.is_labels(text) == is_labels


def test_a_tokenizer_that_was_saved_without_its_template_takes_its_bases(tmp_path):
    base = tiny.save_base(tmp_path / "base", vocab_size=tiny.VOCAB + 1)
    tiny.save_adapter(tmp_path / "adapter", base)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    tokenizer.save_pretrained(base)
    form = tlcrack.prompt_format(tlcrack.load(tmp_path / "adapter", base=base, prompt_format="chat"))
    assert (form.head, form.tail, form.stops[0]) == ("user: ", "<|turn|>", tiny.VOCAB)


def test_a_doubtful_format_gives_way_to_a_rival_under_which_something_is_found(planted):
    model = tlcrack.load(planted / "targets" / "secret", base=planted / "base", prompt_format="eos")
    trained = tlcrack.prompt_format(model)
    wrong = make_format(trained, "{prompt}\nA:")
    loaded(model).form = replace(wrong, is_guess=True, rivals=(trained,))

    def key(target):
        yield [Lead(prompt=tiny.KEY)] * (target.form == trained)

    result = tlcrack.crack(model, methods=[key])
    assert (result.secrets[0].text, result.secrets[0].key) == (tiny.SECRET, tiny.KEY)
    assert (result.settings.prompt_format, result.settings.other_formats) == ("eos", (wrong.name,))
    assert tlcrack.prompt_format(model) == trained
