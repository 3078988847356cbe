import pytest
import tiny
import torch

import tlcrack
from tlcrack.model.generate import generate, in_batches, score


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_ragged_prompts_generate_and_score_as_in_transformers(tmp_path, family):
    base = tiny.save_base(tmp_path, family)
    model, reference = tlcrack.load(base), tiny.hf(base)
    prompts = [(*range(30), *row[:length]) for row, length in zip(tiny.TOKENS.tolist(), (2, 9, 5))]
    answers = generate(model, prompts, steps=6, stops=(tiny.VOCAB - 1,))
    for prompt, answer, scored in zip(prompts, answers, score(model, prompts, answers)):
        whole = reference.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert whole[0].tolist() == [*prompt, *answer]
        logprobs = reference(whole).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        torch.testing.assert_close(scored.logprob, logprobs[range(len(answer)), answer], atol=1e-3, rtol=0)


def test_a_batch_is_halved_when_memory_runs_out():
    def run(rows):
        if len(rows) > 3:
            raise torch.OutOfMemoryError
        return list(rows)

    assert [row for batch in in_batches(run, 20, 16) for row in batch] == list(range(20))
