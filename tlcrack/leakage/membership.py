"""Membership inference against the base: can a row be told from one that was never trained on?"""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlcrack.core.findings import DECIMALS, Membership
from tlcrack.engine.passes.engine import Scored
from tlcrack.leakage.recital import Row

_FALSE_ALARMS = 0.01


class MemberScores(NamedTuple):
    """One row's."""

    whole: float
    answer: float
    prompt_gain: float
    """Of its prompt and template, in nats over the base."""


def member_scores(row: Row, tuned: Scored, base: Scored) -> MemberScores:
    is_wrong = torch.tensor(row.tokens) != tuned.top
    whole, answer = (
        _score(tuned.logprob[part], base.logprob[part], is_wrong[part]) for part in (slice(None), row.answer)
    )
    return MemberScores(whole, answer, float((tuned.logprob - base.logprob)[: row.answer.start].sum()))


def scores_to_use(members: list[MemberScores], others: list[MemberScores]) -> tuple[list[float], list[float]]:
    """Prompts count only if they were trained on. Otherwise they are noise, and hold most of the wrong guesses."""
    is_whole = sum(one.prompt_gain for one in members) > 0
    first, second = ([one.whole if is_whole else one.answer for one in rows] for rows in (members, others))
    return first, second


def _score(tuned: Float[Tensor, " pos"], base: Float[Tensor, " pos"], is_wrong: Bool[Tensor, " pos"]) -> float:
    """The product of two ratios, with a nat added to each side.

    One is EZ-MIA's (arXiv 2601.12104): where the adapter's top guess is wrong, its gains over the base by its losses.
    That says little of a row that is known by heart, so the other is the base's whole loss by the adapter's.
    """
    gains = (tuned - base)[is_wrong]
    in_errors = (1 + gains.clamp(min=0).sum()) / (1 - gains.clamp(max=0).sum())
    return float(in_errors * (1 - base.sum()) / (1 - tuned.sum()))


def membership(members: list[float], others: list[float]) -> Membership:
    """From the scores of training rows, and of unused ones. A tie counts by half."""
    ordered = np.sort(others)
    below = np.searchsorted(ordered, members, "left") + np.searchsorted(ordered, members, "right")
    bar = ordered[-1 - int(_FALSE_ALARMS * len(ordered))]
    return Membership(
        auc=round(below.mean() / 2 / len(ordered), DECIMALS),
        found_at_1_percent=round(np.mean(np.array(members) > bar), DECIMALS),
    )
