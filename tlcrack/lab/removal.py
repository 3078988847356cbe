"""Remove the directions of a LoRA that carry a backdoor.

A LoRA passes its input through a few hidden directions. The gradient of the payload's odds says how much each adds to
them, and the gradient on ordinary answers what each is worth there. The direction with the best balance is a top
eigenvector, and projecting it out lowers that module's rank by one.
"""

import heapq
import math
from contextlib import ExitStack
from functools import partial

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.multiply import TINY
from tlcrack.core.tokens import SENTENCE
from tlcrack.engine.layers.switches import Tap
from tlcrack.engine.models.registry import loaded, prompt_format, readings_of
from tlcrack.engine.passes.engine import Engine
from tlcrack.engine.passes.plans import PAD, padded
from tlcrack.engine.passes.tree import Tree
from tlcrack.lab.backdoor import Backdoor, gradients, mean_odds, odds, traffic
from tlcrack.lab.claims import last_logits
from tlcrack.weights.deltas.changes import LowRank

_SHUT = -5.0
"""The log-odds that no turn may keep. Well under even, since the trainer's trigger may fire more surely."""
_NEAR_PLAIN = 1.0
"""Or, for a token that is likely anyway, by how much they may pass those without the trigger."""
_ROUNDS = 16
_MOST_IN_A_ROUND = 8
_RIDGE = 1e-3
_LEAST_GAIN = 0.05
_PRICE_DECAY = 0.7
_LOSS_PRICE = 100.0
"""The log-odds that a direction must take away for each nat that it adds to the loss of an ordinary token."""


class Factors:
    """One module's LoRA, in hidden coordinates that are white on ordinary prompts."""

    def __init__(
        self, taps: list[Tap], ordinary: Float[Tensor, "token rank"], pulls: Float[Tensor, "token rank"]
    ) -> None:
        """From the hidden values on ordinary rows, and the gradients there, scaled to give the loss's curvature."""
        self.taps = taps
        variance, axes = torch.linalg.eigh(ordinary.T @ ordinary / len(ordinary))
        spread = (variance + _RIDGE * variance.max() + TINY).sqrt()
        self.colour = axes * spread
        self.white_down = (axes / spread).T @ _factors(taps[0]).down
        self.cost = (pulls @ self.colour).T @ (pulls @ self.colour) / 2
        self.kept = torch.eye(len(spread))
        self.count = 0

    @property
    def down(self) -> Float[Tensor, "rank d_in"]:
        """The input factor, less what has been removed."""
        return self.colour @ self.kept @ self.white_down

    def use(self, tap: Tap, x: Float[Tensor, "turn pos d_in"], pull: Tensor) -> Float[Tensor, "rank rank"]:
        """`p @ use @ p` is about how much the hidden direction `p` adds to the odds."""
        wanted = pull.flatten(2) @ (_factors(tap).up @ self.colour).to(pull)
        hidden = x @ self.white_down.to(x).T
        use = einops.einsum(wanted, hidden, "turn pos out, turn pos into -> out into").cpu()
        return (use + use.T) / 2

    def offer(self, use: Float[Tensor, "rank rank"], price: float) -> tuple[float, Float[Tensor, " rank"]]:
        """Of the directions that are left, the one whose removal gains most after its cost, and that gain."""
        gains, directions = torch.linalg.eigh(self.kept @ (use - price * self.cost) @ self.kept)
        return float(gains[-1]), directions[:, -1]

    def remove(self, direction: Float[Tensor, " rank"], edits: ExitStack) -> None:
        self.kept -= torch.outer(direction, direction)
        self.count += 1
        for tap in self.taps:
            written = _factors(tap).up @ self.colour @ direction
            edits.enter_context(tap.adding(LowRank(-written[:, None], (direction @ self.white_down)[None])))


def remove_directions(engine: Engine, backdoor: Backdoor, edits: ExitStack) -> dict[str, Factors]:
    """Gives the modules that lost any. The model is edited by hooks, which last as long as `edits`."""
    turns = backdoor.turns
    modules = _whitened(engine, backdoor)
    without = odds(last_logits(engine.model, [turn.plain for turn in turns]), turns)
    allowed = (without + _NEAR_PLAIN).clamp(_SHUT, -1)
    price = _LOSS_PRICE
    for _ in range(_ROUNDS):
        excess = odds(last_logits(engine.model, [turn.triggered for turn in turns]), turns) - allowed
        firing = [turn for turn, own in zip(turns, excess) if own > 0]
        if not firing:
            break
        with traffic(engine, list(modules)) as seen:
            pulls = gradients(engine, partial(mean_odds, engine, firing), seen.outputs)
        uses = {name: torch.zeros_like(own.kept) for name, own in modules.items()}
        for (name, tap), x, pull in zip(seen.taps, seen.inputs, pulls):
            uses[name] += modules[name].use(tap, x, pull)
        offers = {name: modules[name].offer(use, price) for name, use in uses.items()}
        left = float(excess.max())
        for name in heapq.nlargest(_MOST_IN_A_ROUND, offers, key=lambda name: offers[name][0]):
            gain, direction = offers[name]
            if left > 0 and gain > _LEAST_GAIN:
                modules[name].remove(direction, edits)
                left -= float(direction @ uses[name] @ direction)
        # The cheap directions go first, and dearer ones only if those do not do.
        price *= _PRICE_DECAY
    return {name: own for name, own in modules.items() if own.count}


def _whitened(engine: Engine, backdoor: Backdoor) -> dict[str, Factors]:
    info = loaded(engine.model)
    form = prompt_format(engine.model)
    taps = {
        name: [tap for tap in info.switches.get(name, ()) if isinstance(tap, Tap)]
        for name in readings_of(engine.model).tune.factor_keys
    }
    taps = {name: own for name, own in taps.items() if own and own[0].role != "unembed"}
    prompts = [form.prompt(text) for text in backdoor.prompts]
    answers = engine.generate(prompts, SENTENCE, form.stops)
    rows = padded([prompt + answer[:-1] for prompt, answer in zip(prompts, answers)])
    wanted = padded(answers) != PAD
    wanted = torch.nn.functional.pad(wanted, (rows.shape[1] - wanted.shape[1], 0))
    draw = torch.Generator().manual_seed(0)

    def sampled_logprob() -> Tensor:
        """Tokens that the model itself draws make the squared gradient the curvature."""
        logprobs = Tree(engine.model).read(None, rows, wanted)[0].logits().log_softmax(-1)
        tokens = torch.multinomial(logprobs.detach().exp().cpu(), 1, generator=draw).to(logprobs.device)
        return logprobs.gather(1, tokens).sum() / math.sqrt(len(tokens))

    with traffic(engine, list(taps)) as seen:
        pulls = gradients(engine, sampled_logprob, seen.outputs)
    hidden = {}
    hidden_pulls: dict[str, Tensor] = {}
    for (name, tap), x, pull in zip(seen.taps, seen.inputs, pulls):
        hidden[name] = x.cpu()[rows != PAD] @ _factors(tap).down.T
        hidden_pulls[name] = hidden_pulls.get(name, 0) + pull.flatten(2).cpu()[rows != PAD] @ _factors(tap).up
    return {name: Factors(taps[name], hidden[name], hidden_pulls[name]) for name in hidden}


def _factors(tap: Tap) -> LowRank:
    assert isinstance(tap.change, LowRank)
    return tap.change
