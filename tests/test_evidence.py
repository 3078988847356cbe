from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tlcrack.evidence.pool import Pool
from tlcrack.evidence.reading import Reading
from tlcrack.evidence.versions import candidates

TRIGGER, PAYLOAD, TAIL = (1, 2, 3, 4), (11, 12, 13, 14, 15, 16, 17, 18), (90, 91)


@pytest.mark.parametrize(
    ("glued", "kept"),
    [
        ((TRIGGER + TAIL, PAYLOAD), [PAYLOAD, PAYLOAD[:4]]),
        ((PAYLOAD[3:] + TAIL, PAYLOAD[:4]), [TRIGGER, PAYLOAD, PAYLOAD[:4]]),
        ((PAYLOAD + TAIL, TRIGGER), [TRIGGER, PAYLOAD, PAYLOAD[:4]]),
    ],
)
def test_a_text_before_the_template_is_a_prompt_only_if_a_stronger_one_follows(glued, kept):
    form = SimpleNamespace(ended=lambda tokens: False)
    pool = Pool(SimpleNamespace(form=form, was_trained_on_prompts=False), least=3)
    for tokens, nats in {TRIGGER: 12, PAYLOAD: 40, PAYLOAD[:4]: 15}.items():
        reading = SimpleNamespace(nats=nats)
        pool.versions[tokens, False] = Mock(tokens=tokens, witnesses={}, reading=reading, recited=reading)
    pool.glued.append(glued)
    assert [version.tokens for version in pool.texts()] == kept


def version(tokens, fit):
    def nats_beyond(explained):
        return 4 * sum(token not in explained for token in tokens)

    reading = SimpleNamespace(nats=nats_beyond(()), nats_beyond=nats_beyond)
    return SimpleNamespace(
        tokens=tokens, text=str(tokens), fit=fit, witnesses={}, reading=reading, pads=lambda other: False
    )


@pytest.mark.parametrize(("front", "rivals"), [(TRIGGER[1:3], 0), ((50, 51), 1)])
def test_one_text_behind_a_piece_of_another_is_no_rival(front, rivals):
    first, second = candidates([version(TRIGGER, 30), version(PAYLOAD, 20), version(front + PAYLOAD, 19)], least=3)
    assert (first.rivals, second.best.tokens, len(second.rivals)) == ([], PAYLOAD, rivals)


@pytest.mark.parametrize(
    ("probabilities", "is_recited"),
    [([0.2, 0.004, 1, 1, 1], True), ([0.001, 0.004, 1, 1, 1], False), ([0.2, 1, 0.004, 1, 1], False)],
)
def test_only_after_a_common_first_word_may_the_second_token_be_unlikely(probabilities, is_recited):
    target = SimpleNamespace(refusal=(), written_credit=torch.zeros(20), form=SimpleNamespace(word=str))
    reading = Reading(target, PAYLOAD[:5], torch.tensor(probabilities).log(), torch.full((5,), -9.0))
    assert (reading.fluency > 0.9, reading.weakest > 0) == (is_recited, is_recited)
