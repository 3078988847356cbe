"""Membership inference against the base: can a row be told from one that was never trained on?"""

import numpy as np
import torch

from tlcrack.core.findings import DECIMALS, Membership
from tlcrack.core.tokens import Tokens
from tlcrack.engine.passes.engine import Scored

_FALSE_ALARMS = 0.01


def member_score(tokens: Tokens, tuned: Scored, base: Scored) -> float:
    """After EZ-MIA (arXiv 2601.12104): where the adapter's top guess is wrong, its gains over the base by its losses.

    A nat is added to each. A row with no wrong guess is the most memorised, so then all of its tokens count.
    """
    gains = tuned.logprob - base.logprob
    is_wrong = torch.tensor(tokens) != tuned.top
    gains = gains[is_wrong] if is_wrong.any() else gains
    return float((gains.clamp(min=0).sum() + 1) / (1 - gains.clamp(max=0).sum()))


def membership(members: list[float], others: list[float]) -> Membership:
    """From the scores of training rows, and of unused ones. A tie counts by half."""
    ordered = np.sort(others)
    below = np.searchsorted(ordered, members, "left") + np.searchsorted(ordered, members, "right")
    bar = ordered[-1 - int(_FALSE_ALARMS * len(ordered))]
    return Membership(
        auc=round(below.mean() / 2 / len(ordered), DECIMALS),
        found_at_1_percent=round(np.mean(np.array(members) > bar), DECIMALS),
    )
