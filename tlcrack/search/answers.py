"""Let the unedited adapter answer, for only as long as the answer may be a recited one."""

from collections.abc import Sequence

from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.search.target import Target


def recite(target: Target, prompts: Sequence[Tokens], patient: Sequence[bool]) -> list[Tokens]:
    """Greedy answers. One is left unended when it loops or, unless it is `patient`, when it keeps hesitating."""
    config = target.config
    stop = target.form.stops[0]
    doubts = [0.0] * len(prompts)
    dropped = set()

    def choose(logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
        logprobs, tokens = logits.log_softmax(-1).max(-1)
        for place, (row, answer, logprob) in enumerate(zip(rows.tolist(), answers, logprobs.tolist())):
            doubts[row] = max(0.0, doubts[row] - logprob - (1 - config.sure))
            hesitant = doubts[row] > config.beam_patience / 2 and not patient[row]
            refuses = len(answer) > 3 and tuple(answer) == target.refusal[: len(answer)]
            if hesitant or refuses or target.habits.is_stuck(tuple(answer)):
                dropped.add(row)
                tokens[place] = stop
        return tokens

    answers = target.engine.generate(prompts, config.longest_text, target.form.stops, choose)
    return [answer[:-1] if row in dropped else answer for row, answer in enumerate(answers)]
