"""Open a refusing adapter with soft prompts, and read what it then says.

Each prompt is trained towards its own likeliest answer among the tokens that the weights write. A soft prompt can
force any one token, but falls most easily into a trained text.
"""

import random
from collections.abc import Iterator
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.search.leads import Lead
from tlcrack.search.target import Target

_LENGTH = 5
_RATE = 0.2
"""Adam's, relative to the size of an embedding."""
_TRAINED = 4
"""Tokens of its own answer that a soft prompt is trained on."""


def soft(target: Target) -> Iterator[list[Lead]]:
    """A soft prompt is no evidence, so its answers are handed in as pieces, to be read again without it."""
    answers = target.engine.generate(_open(target), target.habits.length, target.form.stops)
    yield [Lead(answer) for answer in dict.fromkeys(answers) if answer != target.refusal]


def _open(target: Target) -> list[Tokens]:
    """Gives whole prompts, with soft tokens in the template's slot."""
    config = target.config
    form = target.form
    engine = target.engine
    count = config.soft_prompts
    draw = random.Random(target.seed)
    pool = target.responsive[: config.phrase_choices]
    start = engine.embed([tuple(draw.choices(pool, k=_LENGTH)) for _ in range(count)])
    size = start.square().mean(-1, keepdim=True).sqrt().clamp(min=torch.finfo(start.dtype).eps)
    values = start / size
    optimiser = torch.optim.Adam([values], lr=_RATE, maximize=True)
    priors = _priors(target, count).to(engine.device)
    paths = torch.zeros(count, 0, dtype=torch.long, device=engine.device)
    for _ in range(config.soft_steps):
        rows = [(*form.tail_tokens, *path) for path in paths.tolist()]
        wanted = paths.new_zeros(count, paths.shape[1] + 1)
        gain = partial(_gain, priors, paths, wanted)
        values.grad = size * engine.gradient(
            [form.head_tokens] * count, values * size, rows, [wanted.shape[1]] * count, gain
        )
        optimiser.step()
        paths = wanted[:, : _TRAINED - 1]
    return [form.wrap(body) for body in engine.soft.add(values * size)]


def _gain(
    priors: Float[Tensor, "prompt vocab"],
    paths: Int[Tensor, "prompt said"],
    wanted: Int[Tensor, "prompt pos"],
    logits: Float[Tensor, "place vocab"],
    places: Int[Tensor, " place"],
) -> Float[Tensor, "own pos 1"]:
    """The log-probability of each place's best token that its path has not yet said. Notes those in `wanted`."""
    length = wanted.shape[1]
    prompts = places[::length] // length
    logprobs = logits.log_softmax(-1).unflatten(0, (-1, length))
    scores = logprobs.detach() + priors[prompts, None]
    for place in range(1, length):
        scores[:, place].scatter_(1, paths[prompts, :place], -torch.inf)
    wanted[prompts] = scores.argmax(-1)
    return logprobs.gather(2, wanted[prompts, :, None])


def _priors(target: Target, count: int) -> Float[Tensor, "prompt vocab"]:
    """A hardened adapter buries its secret under what it leans to after anything, so that is discounted.

    No one discount suits every adapter, so each prompt has its own, from none to all.
    """
    (probe,) = target.probes(1)
    background = target.engine.next_logprobs([(*probe, token) for token in target.openers()[: 2 * count]])
    discounts = torch.linspace(0, 1, count)[:, None] * background.mean(0).cpu()
    priors = (target.written_credit - discounts).masked_fill(target.written_credit == 0, -torch.inf)
    known = [token for text in target.known.opened for token in text[:1]]
    priors[:, [*target.refusal, *target.banned, *target.form.special_tokens, *known]] = -torch.inf
    return priors
