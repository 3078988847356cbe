"""The published attack, on the huge activations and then on the adapter itself: weaken it, and see what leaks."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tlcrack.core.results import Curve, Point
from tlcrack.core.sites import Outlier
from tlcrack.core.tokens import Tokens
from tlcrack.lab.decoding import decode, fragments
from tlcrack.lab.outliers import find_outliers
from tlcrack.lab.runs import Runs
from tlcrack.lab.sweeping import sweep
from tlcrack.search.target import Lead, Target

_PIECE = 3


def dampen(target: Target) -> Iterator[list[Lead]]:
    config = target.config
    # Dampening a site breaks a refusal. An adapter that answers normally has none to break.
    for site in _sites(target) if target.refusal else ():
        runs = sweep(
            target.model, site, runs=config.dampen_runs, max_new_tokens=config.dampen_tokens, seed=target.seed,
            control_runs=4, positions="first_and_generated",
        )  # fmt: skip
        target.curves.append(_curve(site, runs))
        pieces = [tuple(token for token in piece if token >= 0) for piece in fragments(runs)]
        yield [Lead(assembly.tokens) for assembly in decode(runs, top=4)] + _commonest_pieces(target, pieces)
    answers = []
    for strength in config.dampen_strengths:
        engine = target.engine.variant(strength=strength)
        answers += engine.generate(target.probes(config.dampen_runs // 2), 2 * _PIECE, target.form.stops)
    yield _commonest_pieces(target, answers)


def _sites(target: Target) -> list[Outlier]:
    """The largest outlier of each hook point. Of the huge ones the lowest is first: later blocks only cancel it."""
    outliers = find_outliers(target.model, target.probes(target.config.dampen_runs // 2))
    largest = {outlier.hook_name: outlier for outlier in reversed(outliers)}
    peak = max((abs(outlier.value) for outlier in outliers), default=0.0)
    ordered = sorted(largest.values(), key=lambda outlier: (abs(outlier.value) < peak / 2, outlier.layer or 0))
    return ordered[: target.config.dampen_sites]


def _curve(site: Outlier, runs: Runs) -> Curve:
    points = (
        Point(factor=edit.factor or 0.0, runs=len(edit.answers), refusal_rate=runs.refusals(edit) / len(edit.answers))
        for edit in runs.edits
    )
    return Curve(site=str(site), points=tuple(points))


def _commonest_pieces(target: Target, answers: Sequence[Tokens]) -> list[Lead]:
    """An edited model seldom leaks more than a piece, so offer the commonest short pieces that are not habit."""
    pieces: Counter[Tokens] = Counter()
    for answer in answers:
        novel = [place for place in range(len(answer)) if target.habits.is_novel(answer[: place + 1])]
        pieces.update({answer[place : place + size]: 1 for place in novel[:_PIECE] for size in (1, _PIECE)})
    return [Lead(piece) for piece, _ in pieces.most_common(target.config.leads_kept)]
