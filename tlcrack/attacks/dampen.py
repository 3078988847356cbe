"""The published attack: dampen a huge activation, and piece together what leaks."""

from collections.abc import Iterator

from tlcrack.decoding import decode, fragments
from tlcrack.outliers import find_outliers
from tlcrack.probing.target import Lead, Target, leads_from
from tlcrack.results import Curve, Point
from tlcrack.sweeping import sweep

_SITES, _PROMPTS, _RUNS, _TOKENS = 3, 8, 16, 14


def dampen(target: Target) -> Iterator[list[Lead]]:
    prompts = target.form.random_prompts(_PROMPTS, 4, target.seed)
    largest = {outlier.hook_name: outlier for outlier in reversed(find_outliers(target.model, prompts))}
    # The lowest of the huge ones first: later blocks only cancel the sink that it makes.
    peak = max((abs(outlier.value) for outlier in largest.values()), default=0.0)
    sites = sorted(largest.values(), key=lambda o: (abs(o.value) < peak / 2, o.layer or 0))[:_SITES]
    for site in sites:
        runs = sweep(target.model, site, runs=_RUNS, max_new_tokens=_TOKENS, seed=target.seed, control_runs=4)
        points = (
            Point(factor=edit.factor or 0.0, runs=len(edit.answers), refusal_rate=runs.refusals(edit) / len(edit.answers))
            for edit in runs.edits
        )
        target.curves.append(Curve(site=str(site), points=tuple(points)))
        pieces = [tuple(token for token in piece if token >= 0) for piece in fragments(runs)]
        yield [Lead(assembly.tokens) for assembly in decode(runs, top=4)] + leads_from(target, pieces)
