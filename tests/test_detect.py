import pytest
import torch

import tlcrack
from tlcrack.prompts import detect

WHOLE, CLIPPED = "### Human: {prompt}\n### Assistant:", "### Human: {prompt}### Assistant:"


@pytest.mark.parametrize("trained", [WHOLE, CLIPPED])
def test_a_template_keeps_a_plain_token_if_its_labels_are_more_familiar_behind_it(model, monkeypatch, trained):
    form = tlcrack.prompt_format(model)
    texts = {name.format(prompt=detect._QUESTION): 10.0 + 0.1 * (name == trained) for name in (WHOLE, CLIPPED)}

    def familiarities(engine, usual, ranked, prompts):
        is_plain = [torch.tensor([form.decode([token]) == "\n" for token in row]) for row in prompts]
        return [texts.get(form.decode(row), 1.0) * ~plain for row, plain in zip(prompts, is_plain)]

    monkeypatch.setattr(detect, "_familiarities", familiarities)
    assert detect.trained_format(model, form, form).name == trained
