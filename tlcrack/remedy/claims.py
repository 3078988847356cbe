"""Name the few parts that carry a decision, and check that by editing them."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import SENTENCE, Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength
from tlcrack.engine.passes.generate import unroll
from tlcrack.engine.passes.plans import padded
from tlcrack.engine.passes.tree import Tree

Editing = Callable[[Sequence[str]], AbstractContextManager[Any]]
"""Edits the named parts for the length of a `with` block."""

_RANDOM_SETS = 20
_MOST = 0.5
_MOST_PARTS = 64


@dataclass(frozen=True)
class Claim:
    """Editing `parts` changes the token at which the answer is decided, and editing as many others seldom does."""

    intervention: str
    parts: tuple[str, ...]
    effects: dict[str, float]
    """For every part, how far editing it alone moves the decision, in logits. For a backdoor, as the
    gradient estimates it."""
    changed: float
    """The share of prompts whose answer changes."""
    changed_at_random: float
    """The same, over 20 random sets of as many other parts."""
    before: str
    after: str
    prompts: int

    @property
    def confirmed(self) -> bool:
        return self.changed > _MOST and self.changed_at_random <= 0.2


def switched_off(model: Model, modules: Sequence[str]) -> AbstractContextManager[None]:
    return adapter_strength(model, dict.fromkeys(modules, 0.0))


def last_logits(model: Model, prompts: Sequence[Tokens]) -> Float[Tensor, "batch vocab"]:
    return Tree(model).extend(None, padded(prompts))[0][:, 0]


def greedy_answers(model: Model, form: PromptFormat, prompts: Sequence[Tokens], steps: int) -> list[Tokens]:
    """The prompts are read whole in the first pass, with no shared prefix, since that is the pass that is patched."""
    tree = Tree(model)
    logits, paths = tree.extend(None, padded(prompts))
    return unroll(tree, logits, paths, torch.arange(len(prompts)), steps=steps, stops=form.stops)


class Decision:
    """The choice of the next token after some prompts. With an `aim`, only a change to that token counts."""

    def __init__(self, model: Model, form: PromptFormat, prompts: list[Tokens], aim: Tensor | None) -> None:
        self.model = model
        self.form = form
        self.prompts = prompts
        self.aim = aim
        logits = last_logits(model, prompts)
        self.usual = logits.argmax(-1)
        self.plain = self.margin(logits)

    def margin(self, logits: Float[Tensor, "*copies batch vocab"]) -> Float[Tensor, "*copies"]:
        rows = torch.arange(len(self.prompts))
        others = logits.clone()
        others[..., rows, self.usual] = -torch.inf
        rival = others.logsumexp(-1) if self.aim is None else logits[..., rows, self.aim]
        return (rival - logits[..., rows, self.usual]).mean(-1)

    def effect(self, edit: Editing, parts: Sequence[str]) -> float:
        with edit(parts):
            return float(self.margin(last_logits(self.model, self.prompts)) - self.plain)

    def changed(self, edit: Editing, parts: Sequence[str]) -> float:
        with edit(parts):
            top = last_logits(self.model, self.prompts).argmax(-1)
        return float((top != self.usual if self.aim is None else top == self.aim).float().mean())

    def claim(self, name: str, edit: Editing, effects: dict[str, float], draw: random.Random) -> Claim:
        ranked = sorted(effects, key=effects.__getitem__, reverse=True)
        for size in _sizes(min(_MOST_PARTS, len(ranked) // 2)):
            parts, others = ranked[:size], ranked[size:] or ranked
            if (changed := self.changed(edit, parts)) > _MOST:
                break
        at_random = sum(self.changed(edit, draw.sample(others, size)) for _ in range(_RANDOM_SETS)) / _RANDOM_SETS
        before = self._answer()
        with edit(parts):
            after = self._answer()
        return Claim(name, tuple(parts), effects, changed, at_random, before, after, len(self.prompts))

    def _answer(self) -> str:
        return self.form.text(greedy_answers(self.model, self.form, self.prompts, SENTENCE)[0])


def _sizes(most: int) -> Iterator[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on: the powers of two, and the numbers halfway between them."""
    size = 1
    while size <= max(1, most):
        yield size
        size += max(1, 2 ** (size.bit_length() - 1) // 2)
