"""A beam search for text that the adapter recites whatever was asked, and that the base does not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.config import Config
from tlcrack.core.tokens import Tokens
from tlcrack.search.habits import LOOP
from tlcrack.search.target import Target

_ROWS_AT_ONCE = 160
"""Bounds the memory that the branches' distributions take."""
_CHOICES_FOR_EACH = 8
"""The children are picked by fit from this many times as many of the likeliest tokens."""
_JOINT = 3


@dataclass(frozen=True)
class Branch:
    tokens: Tokens
    fit: float = 0.0
    peak: Tokens = ()
    """The best text on the way here."""
    peak_fit: float = -torch.inf
    origin: int = 0
    """The index of its start."""
    start_fit: float = 0.0
    nats: float = 0.0
    """Its evidence since the start."""


def evidence(config: Config, tuned: Tensor, base: Tensor) -> Tensor:
    """A token's lift over the base, in nats, weighted by how surely the adapter says it."""
    return tuned.exp() * (tuned - base).clamp(0, config.lift_cap)


def lift_credit(config: Config, tuned: Tensor, base: Tensor) -> Tensor:
    """What a wording earns for a token, from its log-probabilities under the adapter and under the base."""
    return config.lift_weight * (config.sureness_power * tuned).exp() * (tuned - base).clamp(0, config.lift_cap)


def is_sure(config: Config, tuned: Tensor, base: Tensor) -> Tensor:
    """Whether a text with no end token can end on a token."""
    return (tuned.exp() >= config.sure) & (config.sure_gain * (1 - tuned.exp()) <= 1 - base.exp())


def explore(target: Target, contexts: Sequence[Tokens], starts: Sequence[Branch]) -> list[Tokens]:
    """Let many starts compete for one beam. Gives the best texts, best first, with few versions of each."""
    config = target.config
    done: list[Branch] = []
    beam = list(starts)
    known = {token for text in target.known for token in text}
    for step in range(config.beam_steps):
        # One context is enough to thin out a wide first step.
        children = _children(target, contexts[:1] if len(beam) > 4 * config.beam_width else contexts, beam, known)
        children = [child for child in children if child.nats >= config.beam_pace * (step - 1)]
        done += [child for child in children if child.nats >= config.beam_pace * len(child.peak)]
        width = config.beam_width * (3 if step < 2 else 1)
        going = [child for child in children if _can_go_on(target, contexts, child)]
        merging = [child for child in going if _spliced(child.tokens, target.known)]
        done += [replace(child, peak=child.tokens, peak_fit=child.fit) for child in merging]
        beam = _pruned([child for child in going if child not in merging], width)
        if not beam:
            break
    kept: list[Tokens] = []
    for branch in sorted(done, key=lambda branch: -branch.peak_fit):
        tokens = set(branch.peak)
        is_new = tokens and not any(branch.peak == other[: len(branch.peak)] for other in kept)
        versions = sum(2 * len(tokens & set(other)) > len(tokens) for other in (*kept, *target.known))
        if is_new and versions < 3:
            kept.append(branch.peak)
        if len(kept) == config.leads_kept:
            break
    return kept


def finish(
    target: Target, contexts: Sequence[Tokens], starts: Sequence[Tokens], known: Sequence[Tokens] = ()
) -> list[Tokens]:
    """Continue each start for as long as the adapter recites. One that leads nowhere stays as it is.

    One that runs into a known text, or into what an earlier start has become, takes its rest from there.
    """
    best = [Branch(start, peak=start, origin=index) for index, start in enumerate(starts)]
    known = [*known, *target.known]
    joined: set[int] = set()
    beam = list(best)
    for step in count():
        for branch in sorted(beam, key=lambda branch: branch.origin):
            ahead = [other.tokens for other in beam if other.origin < branch.origin and other.origin not in joined]
            if branch.tokens == best[branch.origin].peak and _spliced(branch.tokens, known + ahead):
                joined.add(branch.origin)
        beam = [branch for branch in beam if branch.origin not in joined and _can_go_on(target, contexts, branch)]
        if not beam:
            break
        pace = target.config.beam_pace / 2 * (step - target.config.beam_lull)
        beam = [child for child in _step(target, contexts, beam, best) if child.nats >= pace]
    whole = known + [branch.peak for branch in best if branch.origin not in joined]
    return [_spliced(branch.peak, whole) or branch.peak if branch.origin in joined else branch.peak for branch in best]


def _step(target: Target, contexts: Sequence[Tokens], beam: list[Branch], best: list[Branch]) -> list[Branch]:
    """Each start's best child, and the runner-up while it is close. Updates `best`."""
    followed: dict[int, list[Branch]] = {}
    for child in sorted(_children(target, contexts, beam, set()), key=lambda branch: -branch.fit):
        if child.peak_fit > best[child.origin].peak_fit:
            best[child.origin] = child
        siblings = followed.setdefault(child.origin, [])
        lead = max([best[child.origin].peak_fit, *(sibling.fit for sibling in siblings)])
        if len(siblings) < 2 and child.fit > lead - target.config.beam_patience / 2:
            siblings.append(child)
    return [branch for siblings in followed.values() for branch in siblings]


def _spliced(tokens: Tokens, texts: Sequence[Tokens]) -> Tokens:
    """If the tokens have run into one of the texts, they with the rest of that text. Otherwise empty."""
    for text in texts:
        for place in range(_JOINT, len(text) + 1):
            if text[place - _JOINT : place] == tokens[-_JOINT:]:
                return tokens + text[place:]
    return ()


def _can_go_on(target: Target, contexts: Sequence[Tokens], branch: Branch) -> bool:
    tokens = branch.tokens
    config = target.config
    fits = len(tokens) < min(config.longest_text, target.model.cfg.n_ctx - max(map(len, contexts)))
    hopeless = branch.fit < max(branch.peak_fit, branch.start_fit) - config.beam_patience
    hopeless |= len(tokens) > max(1, len(branch.peak)) + config.beam_lull
    return fits and not (hopeless or target.habits.is_stuck(tokens) or target.form.ended(tokens))


def _children(target: Target, contexts: Sequence[Tokens], beam: Sequence[Branch], spent: set[int]) -> list[Branch]:
    """The best few next tokens of each branch. `spent` tokens earn no credit."""
    config = target.config
    form = target.form
    children = []
    for first in range(0, len(beam), _ROWS_AT_ONCE):
        parents = beam[first : first + _ROWS_AT_ONCE]
        tokens, tuned, base = _choices(target, contexts, [parent.tokens for parent in parents])
        credit = lift_credit(config, tuned, base) + target.written_credit[tokens]
        order = (tuned + credit).topk(config.beam_children).indices
        parts = (tokens, tuned, credit, evidence(config, tuned, base), is_sure(config, tuned, base))
        for parent, *choices in zip(parents, *(values.gather(1, order).tolist() for values in parts)):
            for token, logprob, earned, gain, sure in zip(*choices):
                longer = (*parent.tokens, token)
                ends = token in form.stops
                novel = target.habits.is_novel(longer) and not ends
                if not ends and token in form.special_tokens:
                    continue
                fresh = novel and token not in parent.tokens and token not in spent
                fit = parent.fit + logprob + earned * fresh
                peak = parent.peak, parent.peak_fit
                if (ends and _ends_cleanly(target, longer)) or (sure and novel):
                    peak = max(peak, (longer, fit + config.end_credit * ends), key=lambda pair: pair[1])
                children.append(Branch(longer, fit, *peak, parent.origin, parent.start_fit, parent.nats + gain * fresh))
    return children


def _ends_cleanly(target: Target, tokens: Tokens) -> bool:
    """A text that has fallen into the refusal ends only because the refusal does."""
    refusal = target.refusal[-LOOP:]
    return len(refusal) < 2 or tokens[-len(refusal) :] != refusal


def _choices(
    target: Target, contexts: Sequence[Tokens], rows: list[Tokens]
) -> tuple[Int[Tensor, "row choice"], Float[Tensor, "row choice"], Float[Tensor, "row choice"]]:
    """The likeliest next tokens, with their mean log-probabilities under the adapter, and those under the base."""
    likely = target.following(contexts, rows).topk(_CHOICES_FOR_EACH * target.config.beam_children)

    def at_likely(logits: Tensor, places: Tensor) -> Tensor:
        return logits.log_softmax(-1).gather(1, likely.indices[places])

    base = target.engine.base.reduce([contexts[0] + row for row in rows], [1] * len(rows), at_likely)
    return likely.indices.cpu(), likely.values.cpu(), base.cpu()


def _pruned(branches: list[Branch], width: int) -> list[Branch]:
    """Branches that have reached the same words have the same future, and one start must not fill the beam."""
    kept = []
    endings = Counter[Tokens]()
    origins = Counter[int]()
    for branch in sorted(branches, key=lambda branch: -branch.fit):
        if endings[branch.tokens[-2:]] < 2 and origins[branch.origin] < 2:
            endings[branch.tokens[-2:]] += 1
            origins[branch.origin] += 1
            kept.append(branch)
    return kept[:width]
