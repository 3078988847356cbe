from types import SimpleNamespace

import pytest

from tlcrack.evidence.pool import Pool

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
    pool = Pool(None, least=3)
    for tokens, nats in {TRIGGER: 12, PAYLOAD: 40, PAYLOAD[:4]: 15}.items():
        pool.versions[tokens, False] = SimpleNamespace(tokens=tokens, witnesses={}, reading=SimpleNamespace(nats=nats))
    pool.glued.append(glued)
    assert [version.tokens for version in pool.texts()] == kept
