"""Let an adapter write prompts. One that was trained on whole rows knows what its prompts were like."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import pairwise

from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.beam import Step, beam_search
from tlcrack.core.tokens import Tokens
from tlcrack.engine.passes.generate import sampler
from tlcrack.search.target import Target


def sampled_prompts(target: Target, count: int) -> list[str]:
    """Up to `count` different prompts of the adapter's own task."""
    form = target.form
    stops = (*form.stops, *form.tail_tokens[:1])
    rows = target.engine.generate([form.head_tokens] * count, limits.ROOM, stops, sampler(1.0, target.seed))
    texts = (form.decode(row[:-1]).strip() for row in rows if row[-1] in stops)
    return list(filter(form.can_be_typed, dict.fromkeys(texts)))


def likeliest_prompts(target: Target, starts: Mapping[Tokens, float], width: int) -> dict[str, float]:
    """Every whole prompt that it is likely to write from these scored starts, with its log-probability, best first."""
    form = target.form
    room = target.model.cfg.n_ctx - len(form.wrap(())) - limits.ROOM - max(map(len, starts), default=0)
    # Text that was not memorised soon grows too unlikely.
    patience = math.log(4 * width)
    widths = [width] * min(target.config.longest_text, room)
    prompts: dict[str, float] = {}
    for row, logprob in beam_search(starts, partial(next_steps, target, patience), widths, patience=patience).items():
        if prompt := _whole_prompt(target, row):
            prompts.setdefault(prompt, logprob)
    return prompts


def next_steps(target: Target, patience: float, rows: list[Tokens]) -> list[list[Step]]:
    """The next tokens of each beginning of a prompt whose log-probabilities are over `-patience`."""
    steps: list[list[Step]] = [[] for _ in rows]
    asked = [target.form.head_tokens + row for row in rows]
    for logits, places in target.engine.logits(asked, [1] * len(rows)):
        logprobs: Tensor = logits.log_softmax(-1)
        row, token = (logprobs > -patience).nonzero().T
        for index, own, logprob in zip(places[row].tolist(), token.tolist(), logprobs[row, token].tolist()):
            longer = (*rows[index], own)
            ends = _whole_prompt(target, longer) is not None
            steps[index].append(Step(own, logprob, ends, not ends and _may_be_a_prompt(target, longer)))
    return steps


def _may_be_a_prompt(target: Target, row: Tokens) -> bool:
    """An adapter that was trained on answers alone writes answers here too. Its habits give them away."""
    habits = target.habits
    is_answer = len(habits.pairs.intersection(pairwise(row))) > 2
    return not (is_answer or row[-1] in target.form.special_tokens or habits.is_stuck(row))


def _whole_prompt(target: Target, row: Tokens) -> str | None:
    """The prompt, if the template's tail has followed it."""
    form = target.form
    # Of a tail that is a run of special tokens and text, the first token is enough.
    mark = form.decode(form.tail_tokens[:1]) if form.ended(form.tail_tokens[:1]) else form.tail
    text = form.decode(row)
    return text.partition(mark)[0].strip(" ") if mark and mark in text else None
