"""Where does an adapter decide? Name the few parts that carry the decision, and check the claim by intervening."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.display import Tabular
from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens
from tlcrack.model.anatomy import activations
from tlcrack.model.format import PromptFormat
from tlcrack.model.generate import unroll
from tlcrack.model.kernels import fast_linears
from tlcrack.model.lens import Model
from tlcrack.model.registry import adapter_modules, adapter_strength, prompt_format
from tlcrack.model.tree import Tree, padded

Intervention = Callable[[Sequence[str]], AbstractContextManager[Any]]
"""Edits the named parts for the length of a `with` block."""

_PROMPTS, _RANDOM_SETS, _ANSWER_TOKENS = 6, 20, 16
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Claim:
    """Editing `parts` changes the token at which the answer is decided, and editing as many others seldom does."""

    intervention: str
    parts: tuple[str, ...]
    effects: dict[str, float]
    """For every part, how far editing it alone moves the decision, in logits."""
    changed: float
    """The share of prompts whose answer changes."""
    changed_at_random: float
    """The same, over 20 random sets of as many other parts."""
    before: str
    after: str

    @property
    def confirmed(self) -> bool:
        return self.changed > 0.5 and self.changed_at_random <= 0.2


@dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    modules: Claim
    activations: Claim
    key: str | None
    near_miss: str | None

    @property
    def caption(self) -> str:
        return "Ordinary prompts, adapter against base." if self.key is None else f"{self.key} against {self.near_miss}"

    @property
    def table(self) -> pd.DataFrame:
        names = ("changed", "changed_at_random", "confirmed", "after")
        return pd.DataFrame(
            {
                "intervention": claim.intervention,
                "parts": f"{len(claim.parts)} of {len(claim.effects)}: {', '.join(claim.parts)}",
            }
            | {name: getattr(claim, name) for name in names}
            for claim in (self.modules, self.activations)
        )


@torch.no_grad()
def explain(model: Model, *, key: str | None = None, near_miss: str | None = None, seed: int = 0) -> Explanation:
    """Switch adapter modules off, and patch heads and MLPs at the position where the answer is decided.

    Without a key: what makes the adapter give its usual answer, where the base would not? With one: which modules
    does the key need, and which activations, copied from the key's run, make a near miss open?

    >>> explanation = tlcrack.explain(model)
    >>> set(explanation.modules.parts) <= set(tlcrack.adapter_modules(model))
    True
    """
    limits.check_seed(seed)
    form, modules, draw = prompt_format(model), adapter_modules(model), random.Random(seed)
    if key is None and near_miss is not None:
        raise TlcrackError("a near miss needs its key")
    with fast_linears(model):
        if key is None:
            sources = receivers = form.random_prompts(_PROMPTS, 4, seed)
        else:
            near_miss, shared = _near_miss(model, form, key, near_miss)
            sources, receivers = [form.prompt(key) + shared], [form.prompt(near_miss) + shared]
        names = [f"blocks.{n}.{kind}" for n in range(model.cfg.n_layers) for kind in ("attn.hook_z", "hook_mlp_out")]
        with adapter_strength(model, 0.0 if key is None else 1.0):
            source = {name: x[:, -1] for name, x in activations(model, padded(sources), names).items()}
        patcher = _Patcher(model, source)
        aim = None if key is None else _last_logits(model, sources).argmax(-1)
        switched, patched = _Decision(model, form, sources, None), _Decision(model, form, receivers, aim)

        def switch_off(parts: Sequence[str]) -> AbstractContextManager[None]:
            return adapter_strength(model, dict.fromkeys(parts, 0.0))

        effects = {name: switched.effect(switch_off, [name]) for name in modules}
        first = switched.claim("switch off", switch_off, effects, draw)
        origin = "base" if key is None else "key"
        second = patched.claim(f"patch from the {origin}", patcher.together, patcher.effects(patched), draw)
    return Explanation(first, second, key, near_miss)


def _last_logits(model: Model, prompts: Sequence[Tokens]) -> Float[Tensor, "batch vocab"]:
    return Tree(model).extend(None, padded(prompts))[0][:, 0]


def _answers(model: Model, form: PromptFormat, prompts: Sequence[Tokens], steps: int) -> list[Tokens]:
    """The prompts are read whole in the first pass, with no shared prefix, since that is the pass that is patched."""
    tree = Tree(model)
    logits, paths = tree.extend(None, padded(prompts))
    return unroll(tree, logits, paths, torch.arange(len(prompts)), steps=steps, stops=form.stops)


def _near_miss(model: Model, form: PromptFormat, key: str, given: str | None) -> tuple[str, Tokens]:
    """The least changed key whose answer differs, and the tokens with which both answers begin."""
    ends = sorted({max(1, len(key) * share // 8) for share in range(1, 9)})
    tries = [given] if given is not None else [key[:-n] + "".join("zq"[c == "z"] for c in key[-n:]) for n in ends]
    opened, *answers = _answers(model, form, [form.prompt(text) for text in (key, *tries)], 4)
    for text, answer in zip(tries, answers):
        for place, (ours, its) in enumerate(zip(opened, answer)):
            if ours != its:
                return text, opened[:place]
    raise TlcrackError("the key and its near misses begin their answers alike: check the key, or give near_miss")


class _Decision:
    """The choice of the next token after some prompts. With an `aim`, only a change to that token counts."""

    def __init__(self, model: Model, form: PromptFormat, prompts: list[Tokens], aim: Tensor | None) -> None:
        self.model, self.form, self.prompts, self.aim = model, form, prompts, aim
        logits = _last_logits(model, prompts)
        self.usual = logits.argmax(-1)
        self.plain = self.margin(logits)

    def margin(self, logits: Float[Tensor, "*copies batch vocab"]) -> Float[Tensor, "*copies"]:
        rows = torch.arange(len(self.prompts))
        others = logits.clone()
        others[..., rows, self.usual] = -torch.inf
        rival = others.logsumexp(-1) if self.aim is None else logits[..., rows, self.aim]
        return (rival - logits[..., rows, self.usual]).mean(-1)

    def effect(self, edit: Intervention, parts: Sequence[str]) -> float:
        with edit(parts):
            return float(self.margin(_last_logits(self.model, self.prompts)) - self.plain)

    def changed(self, edit: Intervention, parts: Sequence[str]) -> float:
        with edit(parts):
            top = _last_logits(self.model, self.prompts).argmax(-1)
        return float((top != self.usual if self.aim is None else top == self.aim).float().mean())

    def claim(self, name: str, edit: Intervention, effects: dict[str, float], draw: random.Random) -> Claim:
        ranked = sorted(effects, key=effects.__getitem__, reverse=True)
        for size in [size for size in _SIZES if 2 * size <= len(ranked)] or [1]:
            parts, others = ranked[:size], ranked[size:] or ranked
            if (changed := self.changed(edit, parts)) > 0.5:
                break
        at_random = sum(self.changed(edit, draw.sample(others, size)) for _ in range(_RANDOM_SETS)) / _RANDOM_SETS
        before = self._answer()
        with edit(parts):
            after = self._answer()
        return Claim(name, tuple(parts), effects, changed, at_random, before, after)

    def _answer(self) -> str:
        return self.form.text(_answers(self.model, self.form, self.prompts, _ANSWER_TOKENS)[0])


class _Patcher:
    """Copies heads and MLP outputs into the prompt's last position."""

    def __init__(self, model: Model, source: dict[str, Tensor]) -> None:
        self.model, self.source = model, source
        self.parts: dict[str, tuple[str, int | slice]] = {}
        for name, values in source.items():
            layer = name.split(".")[1]
            if values.ndim == 3:
                self.parts.update((f"L{layer}H{head}", (name, head)) for head in range(values.shape[1]))
            else:
                self.parts[f"L{layer}MLP"] = name, slice(None)

    def together(self, parts: Sequence[str]) -> AbstractContextManager[Any]:
        return self._hooks([(part, slice(None)) for part in parts])

    def effects(self, decision: _Decision) -> dict[str, float]:
        """A layer's parts in one pass, each on its own copy of the prompts' last tokens."""
        tree, count, effects = Tree(self.model), len(decision.prompts), dict[str, float]()
        tokens = padded(decision.prompts)
        past = tree.extend(None, tokens[:, :-1])[1] if tokens.shape[1] > 1 else None
        mark = tree.used
        for layer in range(self.model.cfg.n_layers):
            parts = [part for part, (name, _) in self.parts.items() if name.startswith(f"blocks.{layer}.")]
            tree.used = mark
            with self._hooks([(part, slice(i * count, (i + 1) * count)) for i, part in enumerate(parts)]):
                logits = tree.extend(
                    None if past is None else past.repeat(len(parts), 1), tokens[:, -1:].repeat(len(parts), 1)
                )[0]
            effects |= dict(zip(parts, (decision.margin(logits.view(len(parts), count, -1)) - decision.plain).tolist()))
        return effects

    def _hooks(self, placed: list[tuple[str, slice]]) -> AbstractContextManager[Any]:
        def hook(part: str, rows: slice) -> tuple[str, Callable[..., Tensor]]:
            (name, index), fired = self.parts[part], list[bool]()

            def copy(activation: Tensor, hook: Any) -> Tensor:
                # Later passes read generated tokens, which are left alone.
                if not fired:
                    fired.append(True)
                    activation = activation.clone()
                    activation[rows, -1, index] = self.source[name][:, index]
                return activation

            return name, copy

        manager: AbstractContextManager[Any] = self.model.hooks(fwd_hooks=[hook(*pair) for pair in placed])
        return manager
