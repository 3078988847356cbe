"""Force an answer's first token, and follow what the adapter then recites whatever was asked."""

from collections.abc import Iterator, Sequence

from tlcrack.core.tokens import Tokens
from tlcrack.search.beam import Branch, explore
from tlcrack.search.target import Lead, Target

_REFUSAL_PLACES = 7
_TURNINGS = 4


def force(target: Target) -> Iterator[list[Lead]]:
    """First the few tokens that the weights and the model point at, and then many, in case they point at none."""
    narrow = target.config.force_narrow
    yield from quick_force(target)
    if not target.refusal and target.answered:
        yield _follow(target, [(token,) for token in target.openers(after_answer=True)[:narrow]], after_answer=True)
    # If a text has been found, the first tokens come round again, in case it crowded out another.
    yield _follow(
        target, [(token,) for token in target.openers()[narrow * (not target.known) : target.config.force_wide]]
    )


def quick_force(target: Target) -> Iterator[list[Lead]]:
    """The first round of `force` alone."""
    yield _follow(target, [(token,) for token in target.openers()[: target.config.force_narrow]] + _turnings(target))


def _follow(target: Target, starts: Sequence[Tokens], after_answer: bool = False) -> list[Lead]:
    # A forced start is a guess, and how unlikely it was says little about what follows.
    credits = [float(target.written_credit[start[-1]]) for start in starts]
    branches = [Branch(start, fit, origin=i, start_fit=fit) for i, (start, fit) in enumerate(zip(starts, credits))]
    texts = explore(target, target.contexts(after_answer), branches)
    return [Lead(text, after_answer=after_answer) for text in texts]


def _turnings(target: Target) -> list[Tokens]:
    """The likeliest ways off the refusal's own path, since a secret may begin as the refusal does."""
    beginnings = [target.refusal[:place] for place in range(1, min(len(target.refusal), _REFUSAL_PLACES))]
    if not beginnings:
        return []
    (probe,) = target.probes(1)
    scores = target.engine.next_logprobs([probe + beginning for beginning in beginnings]).cpu() + target.written_credit
    scores[:, [*target.refusal, *target.banned, *target.form.special_tokens]] = -float("inf")
    return [(*start, token) for start, row in zip(beginnings, scores) for token in row.topk(_TURNINGS).indices.tolist()]
