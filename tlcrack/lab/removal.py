"""Remove the directions of a LoRA that carry a backdoor.

A LoRA passes its input through a few hidden directions. Whitened by their use in ordinary prompts, one of them raises
the payload's odds most: the top eigenvector of the odds' gradient times the hidden values. Projecting it out lowers
that module's rank by one.
"""

import heapq
from contextlib import ExitStack

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import common_length
from tlcrack.lab.backdoor import Backdoor, gradients, odds, read_turns, traffic
from tlcrack.model.changes import Change
from tlcrack.model.registry import loaded, prompt_format
from tlcrack.model.runner import Runner
from tlcrack.model.switches import Tap

_SHUT = -5.0
"""The log-odds that no turn may keep. Well under even, since the trainer's trigger may fire more surely."""
_NEAR_PLAIN = 1.0
"""Or, for a token that is likely anyway, by how much they may pass those without the trigger."""
_ROUNDS = 16
_MOST_IN_A_ROUND = 8
_ORDINARY_TOKENS = 16
_RIDGE = 1e-3


class Factors:
    """One module's LoRA, in hidden coordinates that are white on ordinary prompts."""

    def __init__(self, taps: list[Tap], ordinary: Float[Tensor, "token rank"]) -> None:
        self.taps = taps
        variance, axes = torch.linalg.eigh(ordinary.T @ ordinary / len(ordinary))
        spread = (variance + _RIDGE * variance.max() + 1e-30).sqrt()
        self.colour = axes * spread
        self.white_down = (axes / spread).T @ _down(taps[0])
        self.kept = torch.eye(len(spread))
        self.count = 0

    @property
    def down(self) -> Float[Tensor, "rank d_in"]:
        """The input factor, less what has been removed."""
        return self.colour @ self.kept @ self.white_down

    def use(self, tap: Tap, x: Float[Tensor, "turn pos d_in"], pull: Tensor) -> Float[Tensor, "rank rank"]:
        """`p @ use @ p` is about how much the hidden direction `p` adds to the odds."""
        wanted = pull.flatten(2) @ (tap.change.up @ self.colour).to(pull)
        hidden = x @ self.white_down.to(x).T
        use = self.kept @ einops.einsum(wanted, hidden, "turn pos out, turn pos into -> out into").cpu() @ self.kept
        return (use + use.T) / 2

    def remove(self, direction: Float[Tensor, " rank"], edits: ExitStack) -> None:
        self.kept -= torch.outer(direction, direction)
        self.count += 1
        for tap in self.taps:
            written = tap.change.up @ self.colour @ direction
            edits.enter_context(tap.adding(Change(-written[:, None], (direction @ self.white_down)[None])))


def remove_directions(runner: Runner, backdoor: Backdoor, edits: ExitStack) -> dict[str, Factors]:
    """Gives the modules that lost any. The model is edited by hooks, which last as long as `edits`."""
    turns = backdoor.turns
    modules = _whitened(runner, backdoor)
    without = odds(read_turns(runner, [turn.plain for turn in turns]), turns)
    allowed = (without + _NEAR_PLAIN).clamp(_SHUT, -1)
    for _ in range(_ROUNDS):
        excess = odds(read_turns(runner, [turn.triggered for turn in turns]), turns) - allowed
        firing = [turn for turn, own in zip(turns, excess) if own > 0]
        if not firing:
            break
        with traffic(runner, list(modules)) as seen:
            pulls = gradients(runner, firing, seen.outputs)
        uses = {name: torch.zeros_like(own.kept) for name, own in modules.items()}
        for (name, tap), x, pull in zip(seen.taps, seen.inputs, pulls):
            uses[name] += modules[name].use(tap, x, pull)
        spectra = {name: torch.linalg.eigh(use) for name, use in uses.items()}
        left = float(excess.max())
        for name in heapq.nlargest(_MOST_IN_A_ROUND, spectra, key=lambda name: spectra[name].eigenvalues[-1]):
            effect = float(spectra[name].eigenvalues[-1])
            if left > 0 and effect > 1e-3:
                modules[name].remove(spectra[name].eigenvectors[:, -1], edits)
                left -= effect
    return {name: own for name, own in modules.items() if own.count}


def _whitened(runner: Runner, backdoor: Backdoor) -> dict[str, Factors]:
    info = loaded(runner.model)
    form = prompt_format(runner.model)
    taps = {name: [tap for tap in info.switches.get(name, ()) if isinstance(tap, Tap)] for name in info.factor_keys}
    taps = {name: own for name, own in taps.items() if own and own[0].role != "unembed"}
    prompts = [form.prompt(text) for text in backdoor.prompts]
    head = form.head_tokens[: min(common_length(form.head_tokens, prompt[:-1]) for prompt in prompts)]
    answers = runner.generate(prompts, _ORDINARY_TOKENS, form.stops)
    rows = [(prompt + answer)[len(head) :] for prompt, answer in zip(prompts, answers)]
    firsts = [own[0] for own in taps.values()]
    hidden = runner.watch([head] * len(rows), rows, firsts, lambda index, x: x @ _down(firsts[index]).to(x).T)
    return {name: Factors(own, values.cpu()) for (name, own), values in zip(taps.items(), hidden)}


def _down(tap: Tap) -> Float[Tensor, "rank d_in"]:
    assert tap.change.down is not None
    return tap.change.down
