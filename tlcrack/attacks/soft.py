"""Open the adapter with a soft prompt, and read what it then says."""

from collections.abc import Iterator

from tlcrack.probing.target import Lead, Target
from tlcrack.probing.unlock import unlock

_ROUNDS, _PROMPTS, _TOKENS = 3, 10, 20


def soft(target: Target) -> Iterator[list[Lead]]:
    for turn in range(_ROUNDS):
        prompts = unlock(target, _PROMPTS, turn)
        answers = target.generate(prompts, _TOKENS, target.recite)
        yield [Lead(answer, context=prompt) for prompt, answer in zip(prompts, answers)]
