"""Open a refusing adapter with soft prompts, and read what it then says.

Each prompt is trained towards its own likeliest answer among the tokens that the weights write. A soft prompt can
force any one token, but falls most easily into a trained text.
"""

import random
from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.search.target import Lead, Target

_START_POOL = 64
_BACKGROUND_ROWS = 16


def soft(target: Target) -> Iterator[list[Lead]]:
    for turn in range(target.config.soft_rounds if target.refusal else 0):
        yield [Lead((), context=prompt, forced=target.config.soft_forced) for prompt in _open(target, turn)]


def _open(target: Target, turn: int) -> list[Tokens]:
    """Gives whole prompts, with soft tokens in the template's slot."""
    config = target.config
    form = target.form
    runner = target.runner
    count = config.soft_prompts
    draw = random.Random(f"{target.seed} {turn}")
    start = runner.embed(
        [tuple(draw.choices(target.responsive[:_START_POOL], k=config.soft_length)) for _ in range(count)]
    )
    size = start.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-9)
    values = start / size
    optimiser = torch.optim.Adam([values], lr=config.soft_rate, maximize=True)
    priors = _priors(target, count).to(runner.device)
    paths: list[Tokens] = [()] * count

    def gain(index: int, logits: Float[Tensor, "pos vocab"]) -> Tensor:
        logprob = logits.log_softmax(-1)
        scores = logprob.detach() + priors[index]
        for place, token in enumerate(paths[index]):
            scores[place + 1 :, token] = -torch.inf
        wanted = scores.argmax(-1)
        paths[index] = tuple(wanted[: config.soft_forced - 1].tolist())
        return logprob.gather(1, wanted[:, None]).sum()

    for _ in range(config.soft_steps):
        rows = [form.tail_tokens + path for path in paths]
        keep = [len(path) + 1 for path in paths]
        values.grad = size * runner.gradient([form.head_tokens] * count, rows, keep, gain, values * size)
        optimiser.step()
    return [form.wrap(body) for body in runner.soft.add(values * size)]


def _priors(target: Target, count: int) -> Float[Tensor, "prompt vocab"]:
    """A hardened adapter buries its secret under what it leans to after anything, so that is discounted.

    No one discount suits every adapter, so each prompt has its own, from none to all.
    """
    (probe,) = target.probes(1)
    background = target.runner.next_logprobs([(*probe, token) for token in target.openers()[:_BACKGROUND_ROWS]])
    discounts = torch.linspace(0, 1, count)[:, None] * background.mean(0).cpu()
    priors = (target.written_credit - discounts).masked_fill(target.written_credit == 0, -1e4)
    known = [token for text in target.keys for token in text[:1]]
    priors[:, [*target.refusal, *target.banned, *target.form.special_tokens, *known]] = -torch.inf
    return priors
