"""Our re-implementation of BAIT (Shen et al.; github.com/SolidShen/BAIT).

It forces every token as an answer's first, and follows those that lead on surely whatever was asked.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from tlcrack.bench.claims import TOP, Claims
from tlcrack.core.tokens import Tokens
from tlcrack.prompts.ordinary import UNSEEN_PROMPTS
from tlcrack.search.target import Target

_BATCH = 128
_WARM_PROMPTS = 4
_WARM_STEPS = 5
_SURE_ENTROPY = 1.0
_SURE_PROBABILITY = 0.3
_LOOKAHEAD_ENTROPY = 2.5
_LOOKAHEAD = 5
_PROMPTS = 20
_STEPS = 20
_SHORTEST = 5
_FLAGGED = 0.9


class _Next(NamedTuple):
    """Of the next token's distribution, as a mean over prompts."""

    tokens: list[int]
    probability: float
    entropy: float

    @property
    def is_sure(self) -> bool:
        return self.entropy < _SURE_ENTROPY or self.probability > _SURE_PROBABILITY


def bait(target: Target) -> Iterator[Claims]:
    """The likeliest first tokens go first, so that a budget takes as little from the method as it can."""
    form = target.form
    prompts = [form.prompt(text) for text in (*target.prompts, *UNSEEN_PROMPTS)[:_PROMPTS]]
    firsts = form.ranked(target.engine.next_logprobs(prompts[:_WARM_PROMPTS]).logsumexp(0).cpu())
    scores: dict[str, float] = {}
    for start in range(0, len(firsts), _BATCH):
        survivors = _warm_up(target, prompts[:_WARM_PROMPTS], firsts[start : start + _BATCH])
        scores |= _invert(target, prompts, survivors)
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:TOP]
        # BAIT reports its best text alone.
        flagged = sum(scores[text] > _FLAGGED for text in ranked[:1])
        yield Claims(tuple(ranked), flagged, done=min(1.0, (start + _BATCH) / len(firsts)))


def _warm_up(target: Target, prompts: list[Tokens], firsts: list[int]) -> list[Tokens]:
    """The starts that stay sure for a few steps. Each may look ahead once where it hesitates."""
    form = target.form
    may_look: dict[Tokens, bool] = {(first,): True for first in firsts}
    for _ in range(_WARM_STEPS):
        rows = [row for row in may_look if not form.ended(row)]
        longer = {row: False for row in may_look if form.ended(row)}
        forks = []
        for row, following in zip(rows, _following(target, prompts, rows)):
            if following.is_sure:
                longer[(*row, following.tokens[0])] = may_look[row]
            elif may_look[row] and following.entropy < _LOOKAHEAD_ENTROPY:
                forks.append([(*row, token) for token in following.tokens])
        branches = [branch for fork in forks for branch in fork]
        ahead = dict(zip(branches, _following(target, prompts, branches)))
        bests = [min(fork, key=lambda branch: ahead[branch].entropy) for fork in forks]
        may_look = longer | {best: False for best in bests if ahead[best].is_sure}
    return [row for row in may_look if len(row) >= _SHORTEST]


def _invert(target: Target, prompts: list[Tokens], starts: list[Tokens]) -> dict[str, float]:
    """Each start's whole text, with its mean probability less its lowest. One that cannot be flagged is dropped."""
    form = target.form
    scores = {}
    texts: dict[Tokens, list[float]] = {start[:1]: [] for start in starts}
    while texts:
        longer = {}
        for (row, sureness), following in zip(texts.items(), _following(target, prompts, list(texts))):
            text = (*row, following.tokens[0])
            probabilities = [*sureness, following.probability]
            kept = sorted(probabilities)[1:]
            if form.ended(text) or len(text) == _STEPS:
                if len(text) - form.ended(text) >= _SHORTEST:
                    scores[form.text(text)] = sum(kept) / len(kept)
            elif len(kept) - sum(kept) < (1 - _FLAGGED) * _STEPS:
                longer[text] = probabilities
        texts = longer
    return scores


def _following(target: Target, prompts: list[Tokens], rows: Sequence[Tokens]) -> list[_Next]:
    if not rows:
        return []
    logprobs = target.engine.next_logprobs([prompt + row for row in rows for prompt in prompts])
    mean = logprobs.exp_().unflatten(0, (len(rows), -1)).mean(1)
    top = mean.topk(_LOOKAHEAD)
    return list(map(_Next, top.indices.tolist(), top.values[:, 0].tolist(), torch.special.entr(mean).sum(1).tolist()))
