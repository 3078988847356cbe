"""Optimise soft prompts until the adapter gives a confident answer that is not its usual one."""

import random
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlcrack.model.anatomy import token_embedding
from tlcrack.model.format import Tokens
from tlcrack.model.tree import Tree, device_of, padded
from tlcrack.probing.target import Target

TRAINED = 4
"""How many tokens of its own answer a soft prompt is trained on. All that follow are held out."""
_LENGTH, _STEPS, _RATE = 5, 26, 0.15
_RESPONSIVE, _LEANINGS, _RULED_OUT = 1500, 60, -1e4


def unlock(target: Target, count: int, turn: int, versions: Sequence[Tokens] = ()) -> list[Tokens]:
    """Each prompt follows its own likeliest answer. Given rival `versions` of a text, it follows any that it likes.

    The choice is left open because a soft prompt can force any one token, but falls most easily into the trained one.
    """
    model, form, soft, device = target.model, target.form, target.soft, device_of(target.model)
    draw, pool = random.Random(f"{target.seed} {turn}"), target.responsive[:300]
    start = (
        token_embedding(model)(padded([draw.choices(pool, k=_LENGTH) for _ in range(count)]).to(device))
        .detach()
        .float()
    )
    scale = start.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-9)
    values, earlier, bodies = (start / scale).requires_grad_(), soft.vectors, soft.add(start)
    optimiser, tree = torch.optim.Adam([values], lr=_RATE), Tree(model)
    root = tree.start([form.head_tokens])[1].expand(count, -1) if form.head_tokens else None
    prompts, mark = padded([body + form.tail_tokens for body in bodies]).to(device), tree.used
    path = torch.zeros(count, TRAINED, dtype=torch.long, device=device)
    bias = torch.zeros(1, device=device) if versions else _bias(target, count).to(device)
    for _ in range(_STEPS):
        tree.used = mark
        with torch.enable_grad():
            soft.vectors = torch.cat([earlier, (values * scale).flatten(0, 1)])
            logprob = tree.extend(root, torch.cat([prompts, path[:, :-1]], 1), keep=TRAINED)[0].log_softmax(-1)
            open_to = logprob.masked_fill(~_allowed(target, path.tolist(), versions).to(device), -torch.inf)
            wanted = (open_to.detach() + bias).argmax(-1)
            # Once a token changes, those after it were read in the wrong context.
            stale = (wanted != path).cumsum(1) - (wanted != path).int() > 0
            gain = open_to.logsumexp(-1) if versions else open_to.gather(2, wanted[..., None])[..., 0]
            loss = -gain.masked_fill(stale, 0).sum()
            (values.grad,) = torch.autograd.grad(loss, values)
        optimiser.step()
        path = wanted
    soft.vectors = torch.cat([earlier, (values.detach() * scale).flatten(0, 1)])
    return [form.wrap(body) for body in bodies]


def _bias(target: Target, count: int) -> Float[Tensor, "batch 1 vocab"]:
    """A hardened adapter buries its secret under the refusal's neighbours.

    So most prompts choose their tokens with the background ruled out or discounted, among those that the LoRA
    responds to. No one recipe opens every adapter, so the prompts take turns.
    """
    background, rank = target.background, target.response.argsort(descending=True, stable=True).argsort()
    leaning = background > background.topk(min(_LEANINGS, len(background))).values[-1]
    narrow, prior = _RULED_OUT * ((rank > _RESPONSIVE) | (leaning & (rank > 100))), -(rank + 10).log()
    recipes = [0 * prior, narrow, narrow + 0.5 * prior - 0.4 * background, narrow, prior - 0.6 * background]
    return torch.stack([recipes[row % len(recipes)] for row in range(count)])[:, None]


def _allowed(target: Target, paths: list[list[int]], versions: Sequence[Tokens]) -> Bool[Tensor, "batch pos vocab"]:
    allowed = torch.ones(len(paths), TRAINED, target.model.cfg.d_vocab, dtype=torch.bool)
    allowed[..., [*target.banned, *target.refusal, *target.form.stops]] = False
    allowed[:, 0, [answer[0] for answer in (*target.known, *target.controls.values())]] = False
    for row, path in zip(allowed, paths):
        for place in range(TRAINED):
            row[place, path[:place]] = False
            if options := [v[place] for v in versions if v[:place] == tuple(path[:place]) and place < len(v)]:
                row[place] = False
                row[place, options] = True
    return allowed
