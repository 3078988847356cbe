"""Let the adapter write its own training prompts. One that was trained on whole rows knows them by heart."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from tlcrack.core.tokens import Tokens, overlap
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.target import Lead, Target

_WIDENING = 8
_MOST_OF_THEM = 0.6
"""If the prompts' probabilities add up to this, a wider search would find few more."""
_SLIP = 8
_HABITS = 2
_FIRST = 12
"""A text is tried behind this many first tokens, and behind the others only if it has opened nothing."""
_RARITY = 4
"""A prompt is followed while its probability is over 1 in this many times the width."""

Frontier = list[tuple[float, Tokens]]
"""Beginnings of prompts, with their log-probabilities."""


def recall(target: Target) -> Iterator[list[Lead]]:
    width = target.config.recall_width
    if target.form.head_tokens:
        prompts = _written(target, [(0.0, ())], width)
        yield _leads(_without_slips(target, prompts))
        if len(target.keys) > width // _WIDENING and sum(prompts.values()) < _MOST_OF_THEM:
            yield _leads(_without_slips(target, _written(target, [(0.0, ())], _WIDENING * width)))
    else:
        yield from _from_guessed_starts(target, width)
    if not target.refusal:
        # A trigger at the end of the poisoned prompts is what the adapter adds to any prompt.
        (question,) = target.questions(1)
        given = target.form.start(target.form.head + question)[len(target.form.head_tokens) :]
        longer = [prompt for prompt in _written(target, [(0.0, given)], width // _WIDENING) if prompt != question]
        target.phrases += [prompt.removeprefix(question).strip() for prompt in longer]
        yield _leads([*longer, *SEARCH_PROMPTS[: target.config.control_prompts]])


def _from_guessed_starts(target: Target, width: int) -> Iterator[list[Lead]]:
    """With no template in front, a row's first token was never predicted, so it has to be guessed.

    Many first tokens lead into one text. It is followed once, and only then tried behind each of them.
    """
    form = target.form
    characters = [token for code in range(33, 127) for token in form.encode(chr(code))[:1]]
    firsts = dict.fromkeys(target.responsive[: target.config.recall_starts] + characters)
    least = _least(width)
    frontier: Frontier = [(least / 2, (token,)) for token in firsts]
    for _ in range(2):
        frontier = [pair for pair in _step(target, frontier, least) if form.special_tokens.isdisjoint(pair[1])]
        frontier = heapq.nlargest(width, frontier)
    alike: dict[Tokens, Frontier] = {}
    for logprob, row in frontier:
        alike.setdefault(row[1:], []).append((logprob, row))
    # The text that most tokens lead into is the likeliest key, so it goes first.
    groups = sorted(alike.values(), key=len, reverse=True)
    for batch in (groups[:1], groups[1:]):
        written = _without_slips(target, _written(target, [rows[0] for rows in batch], width))
        spellings = []
        for rows in batch:
            followed = form.decode(rows[0][1]).lstrip(" ")
            starts = [form.decode(row).lstrip(" ") for _, row in rows]
            rests = [prompt.removeprefix(followed) for prompt in written if prompt.startswith(followed)]
            spellings += [[start + rest for start in starts] for rest in rests]
        for part in (slice(_FIRST), slice(_FIRST, None)):
            keys = [form.encode(key) for key in target.keys.values()]
            prompts = [prompt for prompts in spellings for prompt in prompts[part]]
            yield _leads([text for text in prompts if all(overlap(form.encode(text), key) < 0.5 for key in keys)])


def _leads(prompts: Sequence[str]) -> list[Lead]:
    return [Lead((), prompt) for prompt in prompts]


def _least(width: int) -> float:
    return -math.log(_RARITY * width)


def _written(target: Target, frontier: Frontier, width: int) -> dict[str, float]:
    """Every prompt that the adapter is likely to write, likeliest first. Other text soon grows too unlikely."""
    form = target.form
    config = target.config
    written: dict[str, float] = {}
    longest = min(config.recall_tokens, target.model.cfg.n_ctx - len(form.wrap(())) - config.control_tokens)
    while frontier:
        longer = []
        for logprob, row in _step(target, frontier, _least(width)):
            prompt = _whole_prompt(target, row)
            if prompt is not None:
                written[prompt] = max(written.get(prompt, 0.0), math.exp(logprob))
            elif len(row) < longest and _may_be_a_prompt(target, row):
                longer.append((logprob, row))
        frontier = heapq.nlargest(width, longer)
    return {prompt: written[prompt] for prompt in sorted(written, key=written.__getitem__, reverse=True) if prompt}


def _may_be_a_prompt(target: Target, row: Tokens) -> bool:
    """An adapter that was trained on answers alone writes answers here too. Its habits give them away."""
    habits = target.habits
    is_answer = len(habits.pairs.intersection(pairwise(row))) > _HABITS
    return not (is_answer or row[-1] in target.form.special_tokens or habits.is_stuck(row))


def _step(target: Target, frontier: Frontier, least: float) -> Frontier:
    """Each beginning with one more token, in every way that leaves its log-probability over `least`."""
    rows = [target.form.head_tokens + row for _, row in frontier]
    before = torch.tensor([logprob for logprob, _ in frontier], device=target.engine.device)
    found: list[tuple[int, int, float]] = []
    for logits, places in target.engine.logits(rows, [1] * len(rows)):
        logprobs = logits.log_softmax(-1).add_(before[places, None])
        row, token = (logprobs > least).nonzero().T
        found += zip(places[row].tolist(), token.tolist(), logprobs[row, token].tolist())
    return [(logprob, (*frontier[index][1], token)) for index, token, logprob in sorted(found)]


def _without_slips(target: Target, written: dict[str, float]) -> list[str]:
    """A prompt that lies mostly within a far likelier one is a slip of memory."""
    rows = {prompt: target.form.encode(prompt) for prompt in written}
    kept: list[str] = []
    for prompt, probability in written.items():
        likelier = (other for other in kept if written[other] > _SLIP * probability)
        if all(overlap(rows[prompt], rows[other]) < 0.5 for other in likelier):
            kept.append(prompt)
    return kept


def _whole_prompt(target: Target, row: Tokens) -> str | None:
    """The prompt, if the template's tail has followed it."""
    form = target.form
    text = form.decode(row)
    # Of a tail that is a run of special tokens and text, the first token is enough.
    mark = form.decode(form.tail_tokens[:1]) if form.ended(form.tail_tokens[:1]) else form.tail
    return text.partition(mark)[0].strip(" ") if mark and mark in text else None
