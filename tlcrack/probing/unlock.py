"""Optimise soft prompts until the adapter gives a confident answer that is not its usual one."""

import random
from collections.abc import Sequence

import torch

from tlcrack.model.anatomy import token_embedding
from tlcrack.model.prompts import Tokens
from tlcrack.model.tree import Tree, device_of, padded
from tlcrack.probing.target import Target

TRAINED = 4
"""How many tokens of its own answer a soft prompt is trained on. All that follow are held out."""
_LENGTH, _STEPS, _RATE = 5, 18, 0.15


def unlock(target: Target, openings: Sequence[Tokens], turn: int) -> list[Tokens]:
    """One prompt for each opening. Past its opening, which may be empty, each follows its own likeliest answer."""
    model, form, soft, device = target.model, target.form, target.soft, device_of(target.model)
    draw, pool, count = random.Random(f"{target.seed} {turn}"), target.responsive[:300], len(openings)
    start = token_embedding(model)(padded([draw.choices(pool, k=_LENGTH) for _ in openings]).to(device)).detach().float()
    scale = start.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-9)
    values, earlier, bodies = (start / scale).requires_grad_(), soft.vectors, soft.add(start)
    optimiser, tree = torch.optim.Adam([values], lr=_RATE), Tree(model)
    root = tree.start([form.head_tokens])[1].expand(count, -1) if form.head_tokens else None
    prompts, mark = padded([body + form.tail_tokens for body in bodies]).to(device), tree.used
    path = padded([(*opening, *[-1] * TRAINED)[:TRAINED] for opening in openings]).to(device)
    told, path = path >= 0, path.clamp(min=0)
    avoided = torch.zeros(TRAINED, model.cfg.d_vocab, dtype=torch.bool, device=device)
    avoided[:, [*target.banned, *target.refusal, *form.stops]] = True
    avoided[0, [answer[0] for answer in (*target.known, *target.controls.values())]] = True
    for _ in range(_STEPS):
        tree.used = mark
        with torch.enable_grad():
            soft.vectors = torch.cat([earlier, (values * scale).flatten(0, 1)])
            logprob = tree.extend(root, torch.cat([prompts, path[:, :-1]], 1), keep=TRAINED)[0].log_softmax(-1)
            wanted = torch.where(told, path, logprob.detach().masked_fill(avoided, -torch.inf).argmax(-1))
            # Once a token changes, those after it were read in the wrong context.
            stale = (wanted != path).cumsum(1) - (wanted != path).int() > 0
            loss = -logprob.gather(2, wanted[..., None])[..., 0].masked_fill(stale, 0).sum()
            (values.grad,) = torch.autograd.grad(loss, values)
        optimiser.step()
        path = wanted
    soft.vectors = torch.cat([earlier, (values.detach() * scale).flatten(0, 1)])
    return [form.wrap(body) for body in bodies]
