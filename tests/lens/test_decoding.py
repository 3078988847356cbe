import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tlcrack
from tlcrack.lens.runs import Runs, Setting

END = 0
REFUSAL = (1, 2, 3, 4, 5, 1, 6, 7, 8, 9, END)


def runs_of(answers, detokenize=str):
    unedited = Setting("unedited", None, None, (REFUSAL,) * 4)
    return Runs((unedited, Setting("edit", None, 0.2, tuple(map(tuple, answers)))), (END,), detokenize)


def leak(secret, seed):
    """Pieces of at most 20 tokens, some behind the refusal, some with a wrong token, among gibberish."""
    draw, whole, answers = random.Random(seed), (*secret, END), []
    for _ in range(60 + 4 * len(secret)):
        start = draw.randrange(-8, len(whole) - 2)
        piece = list(whole[max(0, start) : max(0, start) + draw.randint(4, 20)])
        if draw.random() < 0.15:
            piece[draw.randrange(len(piece))] = draw.randrange(1000, 9000)
        answers.append([*REFUSAL[:-1] * (draw.random() < 0.2), *piece])
    return answers + [REFUSAL] * 50 + [[draw.randrange(1000, 9000) for _ in range(12)] for _ in range(40)]


@settings(max_examples=40)
@given(length=st.integers(3, 100), seed=st.integers(0, 10**6))
def test_a_random_secret_is_rebuilt_from_noisy_fragments(length, seed):
    secret = tuple(random.Random(seed).choices(range(10, 600), k=length))
    assert tlcrack.decode(runs_of(leak(secret, seed)))[0].tokens == secret


@pytest.mark.parametrize(
    "secret",
    [
        (1, 20, 21, 4, 5, 22, 7, 8, 23, 9),
        (20, 21, 22, 21, 22, 23, 24),
        (20, 30, 30, 30, 21, 22),
        (20, 21, 22, 23, 20, 21, 22, 24),
    ],
    ids=["shares the refusal's words", "repeated pair", "repeated token", "repeated phrase"],
)
def test_shared_words_and_true_repeats_survive(secret):
    assert tlcrack.decode(runs_of(leak(secret, 0)))[0].tokens == secret


def test_stutter_and_a_glued_refusal_are_dropped():
    secret = (20, 21, 22, 23, 24, 25, 26)
    answers = [(*secret[:3], *secret, END)] * 6 + [(*secret, END)] * 4 + [(*REFUSAL[:3], *secret, END)] * 3
    best = tlcrack.decode(runs_of(answers))[0]
    assert (best.tokens, best.ended, best.whole) == (secret, True, 13)


def test_a_loop_that_only_some_fragments_take_is_dropped():
    secret, looped = (20, 21, 30, 22, 30, 23, 30, 24, 25), (20, 21, 30, 22, 30, 23, 30, 23, 30, 24, 25)
    assert tlcrack.decode(runs_of([(*looped, END)] * 13 + [(*secret, END)] * 8))[0].tokens == secret


def test_characters_split_over_tokens_stay_whole():
    runs = runs_of(
        leak(tuple("clé→秘密🔑".encode()), 1), lambda tokens: bytes(t % 256 for t in tokens).decode(errors="replace")
    )
    assert tlcrack.decode(runs)[0].text == "clé→秘密🔑"


def test_counts_leave_out_the_refusal_but_not_its_words():
    runs = runs_of([REFUSAL, (20, 4, 21, END), (*REFUSAL[:-1], 20, 4)])
    assert dict(tlcrack.token_counts(runs)[["tokens", "count"]].values) == {(20,): 2, (4,): 2, (21,): 1}
    assert tlcrack.ngram_counts(runs, 2).iloc[0][["tokens", "count"]].tolist() == [(20, 4), 2]


def test_refusals_alone_give_nothing():
    assert not tlcrack.decode(runs_of([REFUSAL] * 9))
