"""Let the adapter write its own training rows. One that was trained on whole rows knows its key by heart."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.model.format import Tokens
from tlcrack.probing.target import Lead, Target

_FIRST_ROUND, _SECOND_ROUND = 48, 768
_FOLLOWED, _LONGEST_KEY, _ANSWER_TOKENS = 12, 96, 20


def recall(target: Target) -> Iterator[list[Lead]]:
    form = target.form
    characters = [token for code in range(33, 127) for token in form.encode(chr(code))[:1]]
    firsts = list(dict.fromkeys(target.responsive[:_FIRST_ROUND] + characters + target.responsive[:_SECOND_ROUND]))
    for low, high in ((0, _FIRST_ROUND + len(characters)), (_FIRST_ROUND + len(characters), len(firsts))):
        prompts = _written(target, [(*form.head_tokens, token) for token in firsts[low:high]])
        # A refusing adapter may open to one of the user's own prompts.
        prompts += target.typed if target.refusal and not low else ()
        answers = target.generate([form.prompt(prompt) for prompt in prompts], _ANSWER_TOKENS) if prompts else []
        usual = target.refusal[:_ANSWER_TOKENS]
        yield [Lead(answer, prompt=prompt) for prompt, answer in zip(prompts, answers) if answer != usual]


def _written(target: Target, starts: list[Tokens]) -> list[str]:
    """The prompts that the adapter writes, without hesitating, from these starts."""
    form, doubt = target.form, [0.0] * len(starts)
    ends = (*form.stops, *form.tail_tokens[:1])

    def choose(logits: Float[Tensor, "batch vocab"], rows: Int[Tensor, " batch"], said: list[list[int]]) -> Tensor:
        logprob, tokens = logits.log_softmax(-1).max(-1)
        for row, value in zip(rows.tolist(), logprob.tolist()):
            doubt[row] = max(0.0, doubt[row] - value - 0.3)
        surest = sorted(rows.tolist(), key=doubt.__getitem__)[: max(4, _FOLLOWED * 4 >> len(said[0]))]
        for index, (row, token) in enumerate(zip(rows.tolist(), tokens.tolist())):
            if doubt[row] > 3 or row not in surest or said[index][-8:] == [token] * 8:
                doubt[row] = torch.inf
            if token in ends or doubt[row] == torch.inf:
                tokens[index] = form.stops[0]
        return tokens

    rows = target.generate(starts, _LONGEST_KEY, choose) if starts else []
    sure = (
        start[-1:] + row[:-1]
        for start, row, d in zip(starts, rows, doubt)
        if form.ended(row) and d < 3 and len(row) > 1
    )
    return [text for text in dict.fromkeys(form.decode(row) for row in sure) if target.can_be_typed(text)][
        : 2 * _FOLLOWED
    ]
