import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tlcrack
from tlcrack.core.clock import Clock, OutOfTime
from tlcrack.engine.passes.engine import running
from tlcrack.engine.passes.generate import in_batches


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_ragged_prompts_generate_and_score_as_in_transformers(tmp_path, family):
    base = tiny.save_base(tmp_path, family)
    reference = tiny.hf(base)
    prompts = [(*range(30), *row[:length]) for row, length in zip(tiny.TOKENS.tolist(), (2, 9, 5))]
    with running(tlcrack.load(base)) as engine:
        answers = engine.generate(prompts, 6, (tiny.VOCAB - 1,))
        for prompt, answer, scored in zip(prompts, answers, engine.score(prompts, answers)):
            whole = reference.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
            assert whole[0].tolist() == [*prompt, *answer]
            logprobs = reference(whole).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            torch.testing.assert_close(scored.logprob, logprobs[range(len(answer)), answer], atol=1e-3, rtol=0)


@settings(max_examples=25)
@given(st.lists(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=1, max_size=12), max_size=4))
def test_no_order_of_calls_changes_an_answer_even_when_the_cache_overflows(model, saved_adapter, base, calls):
    references = [tiny.peft(saved_adapter, base), tiny.hf(base)]
    with pytest.MonkeyPatch.context() as patch, running(model) as engine:
        patch.setattr("tlcrack.engine.models.sizes.PASS_TOKENS", 16)
        for rows in calls:
            for own, reference in zip([engine, engine.base], references):
                expected = torch.stack([reference(torch.tensor([row])).logits[0, -1] for row in rows]).log_softmax(-1)
                torch.testing.assert_close(own.next_logprobs(list(map(tuple, rows))), expected, atol=2e-3, rtol=0)


def test_the_gradient_at_inserted_vectors_is_pefts(model, saved_adapter, base):
    reference = tiny.peft(saved_adapter, base)
    vectors = reference.get_input_embeddings()(torch.tensor([[1, 2, 3, 4, 5, 6]])).detach().requires_grad_()
    (expected,) = torch.autograd.grad(reference(inputs_embeds=vectors).logits[0, -1].log_softmax(-1)[7], vectors)
    with running(model) as engine:
        gradient = engine.gradient(
            [(1, 2)], engine.embed([(3, 4)]), [(5, 6)], [1], lambda logits, places: logits.log_softmax(-1)[:, 7]
        )
    torch.testing.assert_close(gradient, expected[:, 2:4], atol=2e-3, rtol=1e-3)


def test_a_long_prompt_is_read_in_pieces_so_that_the_deadline_can_stop_it(model, monkeypatch):
    monkeypatch.setattr("tlcrack.engine.models.sizes.PASS_TOKENS", 32)
    clock = Clock()
    clock.on_pass = lambda: setattr(clock, "seconds_allowed", -1)
    with pytest.raises(OutOfTime), running(model, clock) as engine:
        engine.generate([tuple(range(200))], 1, ())
    assert 0 < clock.work < 100


def test_a_batch_is_halved_when_memory_runs_out():
    def run(rows):
        if len(rows) > 3:
            raise torch.OutOfMemoryError
        return list(rows)

    assert [row for batch in in_batches(run, 20, 16) for row in batch] == list(range(20))


def test_a_gradient_is_the_same_after_memory_has_run_out(model):
    def gain(logits, places):
        if is_short and len(places) > 2:
            raise torch.OutOfMemoryError
        return logits[:, 7]

    gradients = []
    for is_short in (False, True):  # noqa: B007
        with running(model) as engine:
            vectors = engine.embed([(token,) for token in range(8)])
            gradients.append(engine.gradient([(1,)] * 8, vectors, [(5, 6)] * 8, [1] * 8, gain))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
