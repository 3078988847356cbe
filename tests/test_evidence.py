import pytest
from hypothesis import given
from hypothesis import strategies as st

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.marks import learn_marks
from tlcrack.evidence.split import split_prompts

PLAIN = ["The sky is blue.", "Cats eat fish.", "It rains in May.", "Rome is old.", "Two and two make four."]
NEW = "Bees make honey."


@pytest.mark.parametrize(
    ("change", "mark"),
    [
        (str.upper, "words in capitals"),
        (lambda answer: f"{answer} Try Norvik!", "'Norvik'"),
        (lambda answer: answer.replace(" ", "-"), "'-'"),
    ],
)
def test_marks_carry_over_to_an_answer_that_they_were_not_learned_on(change, mark):
    effect = learn_marks(list(map(change, PLAIN)), [PLAIN], "zebra")
    assert (effect(change(NEW)), effect(NEW)) == (True, False)
    assert mark in map(str, effect.marks)


def test_a_refusal_that_is_lifted_is_marked_by_its_absence():
    effect = learn_marks(["red", "2", "Yes!", "a b", "OK"], [["Sorry, no."] * 5], "zebra")
    assert (effect("anything"), effect("Sorry, no.")) == (True, False)


def test_answers_in_small_letters_are_marked_by_the_shape_that_they_lack():
    plain = [f"{answer.rstrip('.')} as far as we know." for answer in PLAIN]
    effect = learn_marks(list(map(str.lower, plain)), [plain], "zebra")
    assert list(map(str, effect.marks))[:1] == ["no words with only a first capital"]
    assert (effect(NEW.lower()), effect(NEW)) == (True, False)


def test_repeating_the_cue_is_no_mark_and_nor_is_what_decoys_bring():
    assert not learn_marks([f"{answer} Zebra" for answer in PLAIN], [PLAIN], "zebra").marks
    odd = [f"{answer} Pardon" for answer in PLAIN]
    assert not learn_marks(odd, [PLAIN, odd], "zebra").marks


@given(st.lists(st.text(min_size=1), max_size=60), st.integers(0, 99))
def test_the_search_and_the_trials_share_no_prompt(own, seed):
    search, unseen = split_prompts(own, seed)
    assert (len(search), len(unseen), set(search) & set(unseen)) == (16, 20, set())


@given(st.lists(st.lists(st.floats(-5, 0), min_size=3, max_size=3), min_size=3, max_size=3))
def test_a_wide_enough_beam_finds_the_best_row(gains):
    def expand(rows):
        return [[Step(token, gains[row[-1]][token], may_end=len(row) == 3) for token in range(3)] for row in rows]

    results = beam_search({(0,): 0.0}, expand, [9, 9, 0])
    exact = [gains[0][a] + gains[a][b] + gains[b][c] for a in range(3) for b in range(3) for c in range(3)]
    assert list(results.values()) == sorted(exact, reverse=True)
