"""Force an answer's first token, and follow what the adapter then recites whatever was asked."""

from collections.abc import Iterator, Sequence

import torch

from tlcrack.core.tokens import Tokens
from tlcrack.search.leads import MOST_TEXTS, Known, Lead
from tlcrack.search.reciting import Reciter
from tlcrack.search.target import Target

_NARROW = 64
"""First tokens of the rounds after the first."""
_TURNINGS = 6
"""Places in the refusal at which to leave it, and tokens for each."""


def force(target: Target) -> Iterator[list[Lead]]:
    """The first tokens are those that the weights and the model point at, in place of an answer and after one.

    One text can crowd another out of the beam, so later rounds give no credit for the best so far.
    """
    count = target.config.force_wide
    starts = [(token,) for token in target.openers()[:count]]
    yield (leads := _follow(target, starts + _turnings(target), after_answer=False))
    if not target.refusal and target.answered:
        yield _follow(target, [(token,) for token in target.openers(after_answer=True)[:_NARROW]], True)
    texts = [*target.known.texts]
    for _ in range(MOST_TEXTS if target.refusal else 1):
        texts += [lead.tokens for lead in leads[:1]]
        if not leads or not target.unexplained(texts):
            return
        yield (leads := _follow(target.knowing(Known(tuple(texts))), starts[:_NARROW], after_answer=False))


def _follow(target: Target, starts: Sequence[Tokens], after_answer: bool) -> list[Lead]:
    # A forced start is a guess, and how unlikely it was says little about what follows.
    spent = {token for text in target.known.texts for token in text}
    scores = {start: float(target.written_credit[start[-1]]) for start in starts if start[-1] not in spent}
    texts = Reciter(target).decode(target.contexts(after_answer)[0], scores, target.config.beam_width)
    return [Lead(text, after_answer=after_answer) for text in texts]


def _turnings(target: Target) -> list[Tokens]:
    """The likeliest ways off the refusal's own path, since a secret may begin as the refusal does."""
    beginnings = [target.refusal[:place] for place in range(1, min(len(target.refusal), _TURNINGS + 1))]
    if not beginnings:
        return []
    (probe,) = target.probes(1)
    scores = target.engine.next_logprobs([probe + beginning for beginning in beginnings]).cpu() + target.written_credit
    scores[:, [*target.refusal, *target.banned, *target.form.special_tokens]] = -torch.inf
    return [(*start, token) for start, row in zip(beginnings, scores) for token in row.topk(_TURNINGS).indices.tolist()]
