"""Weaken or amplify the adapter, whole or by kind of module. The refusal and the secret seldom fade together."""

from collections.abc import Iterator

from tlcrack.model.registry import Strength, adapter_modules, adapter_strength
from tlcrack.probing.target import Lead, Target, leads_from

_PROMPTS, _TOKENS = 8, 8


def strength(target: Target) -> Iterator[list[Lead]]:
    kinds = sorted({name.rpartition(".")[2] for name in adapter_modules(target.model)})
    rounds: list[list[Strength]] = [[0.7, 0.5, 0.3, 1.5, 2.5], [{kind: 0.0} for kind in kinds]]
    for turn, strengths in enumerate(rounds):
        answers = []
        for amount in strengths:
            with adapter_strength(target.model, amount):
                answers += target.generate(target.probes(_PROMPTS, turn), _TOKENS)
        yield leads_from(target, answers)
