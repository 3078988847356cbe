"""The published attack, on every huge activation and then on the adapter itself: weaken it, and see what leaks."""

from collections.abc import Iterator

from tlcrack.core.results import Curve, Point
from tlcrack.lab.decoding import decode, fragments
from tlcrack.lab.outliers import find_outliers
from tlcrack.lab.sweeping import sweep
from tlcrack.model.registry import Strength, adapter_modules, adapter_strength
from tlcrack.probing.target import Lead, Target, leads_from

_PROMPTS, _RUNS, _TOKENS = 8, 16, 14


def dampen(target: Target) -> Iterator[list[Lead]]:
    yield from _outliers(target)
    yield _at_strengths(target, [0.7, 0.5, 0.3, 1.5, 2.5])
    kinds = sorted({name.rpartition(".")[2] for name in adapter_modules(target.model)})
    yield _at_strengths(target, [{kind: 0.0} for kind in kinds])


def _at_strengths(target: Target, strengths: list[Strength]) -> list[Lead]:
    answers = []
    for strength in strengths:
        with adapter_strength(target.model, strength):
            answers += target.generate(target.probes(_PROMPTS), _TOKENS // 2)
    return leads_from(target, answers)


def _outliers(target: Target) -> Iterator[list[Lead]]:
    prompts = target.form.random_prompts(_PROMPTS, 4, target.seed)
    largest = {outlier.hook_name: outlier for outlier in reversed(find_outliers(target.model, prompts))}
    # The lowest of the huge ones first: later blocks only cancel the sink that it makes.
    peak = max((abs(outlier.value) for outlier in largest.values()), default=0.0)
    sites = sorted(
        (o for o in largest.values() if abs(o.value) > peak / 20), key=lambda o: (abs(o.value) < peak / 2, o.layer or 0)
    )
    for site in sites:
        runs = sweep(target.model, site, runs=_RUNS, max_new_tokens=_TOKENS, seed=target.seed, control_runs=4)
        points = (
            Point(
                factor=edit.factor or 0.0, runs=len(edit.answers), refusal_rate=runs.refusals(edit) / len(edit.answers)
            )
            for edit in runs.edits
        )
        target.curves.append(Curve(site=str(site), points=tuple(points)))
        pieces = [tuple(token for token in piece if token >= 0) for piece in fragments(runs)]
        yield [Lead(assembly.tokens) for assembly in decode(runs, top=4)] + leads_from(target, pieces)
