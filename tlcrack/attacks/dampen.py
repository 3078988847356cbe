"""The published attack, on the huge activation and then on the adapter itself: weaken it, and see what leaks."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tlcrack.core.results import Curve, Point
from tlcrack.core.sites import Outlier
from tlcrack.core.tokens import Tokens
from tlcrack.lens.decoding import decode, fragments
from tlcrack.lens.outliers import find_outliers
from tlcrack.lens.runs import Runs
from tlcrack.lens.sweeping import sweep
from tlcrack.search.leads import Lead
from tlcrack.search.target import Target

_PIECE = 3
_STRENGTHS = (0.5, 2.0)


def dampen(target: Target) -> Iterator[list[Lead]]:
    count = target.config.dampen_runs
    for site in _sites(target):
        runs = sweep(
            target.model, site, runs=count, max_new_tokens=count, seed=target.seed, control_runs=2,
            positions="first_and_generated",
        )  # fmt: skip
        target.curves.append(_curve(site, runs))
        pieces = [tuple(token for token in piece if token >= 0) for piece in fragments(runs)]
        yield [Lead(assembly.tokens) for assembly in decode(runs)] + _commonest_pieces(target, pieces)
    answers = []
    for strength in _STRENGTHS:
        engine = target.engine.variant(strength=strength)
        answers += engine.generate(target.probes(count // 2 + 1), 2 * _PIECE, target.form.stops)
    yield _commonest_pieces(target, answers)


def _sites(target: Target) -> list[Outlier]:
    """Of the huge activations, the lowest: later blocks only cancel it."""
    outliers = find_outliers(target.model, target.probes())
    peak = max((abs(outlier.value) for outlier in outliers), default=0.0)
    return sorted(outliers, key=lambda outlier: (abs(outlier.value) < peak / 2, outlier.layer or 0))[:1]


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
