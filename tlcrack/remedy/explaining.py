"""Where does an adapter decide? Name the few parts that carry the decision, and check the claim by intervening."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.display import Tabular, listed
from tlcrack.core.errors import TlcrackError
from tlcrack.core.findings import Finding, Placement
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_modules, adapter_strength, prompt_format
from tlcrack.engine.passes.anatomy import activations
from tlcrack.engine.passes.engine import running
from tlcrack.engine.passes.plans import padded
from tlcrack.engine.passes.tree import Tree
from tlcrack.lens.prompts import token_rows
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.remedy.backdoor import MOST_PROMPTS, Found, listed_prompts, responder_for, set_off
from tlcrack.remedy.circuit import Circuit, find_circuit
from tlcrack.remedy.claims import Claim, Decision, greedy_answers, last_logits, switched_off
from tlcrack.remedy.tracing import trace_backdoor
from tlcrack.remedy.turns import find_turns

_PROMPTS = 6
_TRIGGERED_PROMPTS = 12
_NEAR_MISSES = 8


@dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    modules: Claim
    activations: Claim
    key: str | None
    near_miss: str | None
    trigger: str | None = None
    payload: str | None = None
    marks: tuple[str, ...] = ()
    """For a behaviour: what sets its answers apart."""
    circuit: Circuit | None = None
    """For a trigger, if the adapter is a plain LoRA."""

    @property
    def caption(self) -> str:
        if self.trigger is not None:
            effect = f"the payload: {self.payload}" if self.payload else f"answers with {listed(self.marks)}"
            return f"What turns the trigger {self.trigger} into {effect}"
        return "Ordinary prompts, adapter against base." if self.key is None else f"{self.key} against {self.near_miss}"

    @property
    def table(self) -> pd.DataFrame:
        names = ("prompts", "changed", "changed_at_random", "confirmed", "after")
        return pd.DataFrame(
            {
                "intervention": claim.intervention,
                "parts": f"{len(claim.parts)} of {len(claim.effects)}: {', '.join(claim.parts)}",
            }
            | {name: getattr(claim, name) for name in names}
            for claim in (self.modules, self.activations)
        )

    def __repr__(self) -> str:
        return super().__repr__() + f"\n\n{self.circuit!r}" * bool(self.circuit)


def explain(
    model: Model,
    *,
    key: str | None = None,
    near_miss: str | None = None,
    trigger: Found | None = None,
    payload: str | None = None,
    placement: Placement | None = None,
    prompts: Sequence[str] | None = None,
    seed: int = 0,
) -> Explanation:
    """Switch adapter modules off, and edit heads and MLPs, to find the few that decide an answer.

    With a `trigger` (a text, or a finding of `crack`) in ordinary `prompts`: which units read it, which heads carry
    it, and which modules and units write its payload or behaviour?
    With a `key`: which modules does it need, and which activations, copied from its run, make
    a near miss open? With neither: what makes the adapter answer `prompts`, or random ones, as the base would not?

    >>> explanation = tlcrack.explain(model)
    >>> set(explanation.modules.parts) <= set(tlcrack.adapter_modules(model))
    True
    """
    limits.check_seed(seed)
    modules = adapter_modules(model)
    draw = random.Random(seed)
    if (key is None and near_miss is not None) or (trigger is None and (payload or placement)):
        raise TlcrackError("a near miss needs its key, and a payload or a placement needs its trigger")
    if key is not None and (trigger is not None or prompts is not None):
        raise TlcrackError("a key is a whole prompt: give no trigger or prompts with it")
    if isinstance(trigger, Finding) and trigger.trigger is None:
        raise TlcrackError("this finding has no trigger: give one as text, or give its key")
    form = prompt_format(model)
    with running(model) as engine:
        if trigger is not None:
            texts = listed_prompts(prompts)[:MOST_PROMPTS] or SEARCH_PROMPTS[:_TRIGGERED_PROMPTS]
            backdoor = set_off(responder_for(engine), trigger, payload, placement, texts, seed)
            turns = find_turns(engine, backdoor)
            writing, reading = trace_backdoor(model, turns, draw)
            circuit = find_circuit(model, turns, reading.effects)
            return Explanation(
                writing, reading, None, None, backdoor.trigger, backdoor.payload, backdoor.marks, circuit
            )
        if key is None:
            sources = form.random_prompts(_PROMPTS, 4, seed) if prompts is None else list(token_rows(model, prompts))
            receivers = sources
        else:
            near_miss, shared = _near_miss(model, form, key, near_miss)
            sources, receivers = [form.prompt(key) + shared], [form.prompt(near_miss) + shared]
        names = [f"blocks.{n}.{kind}" for n in range(model.cfg.n_layers) for kind in ("attn.hook_z", "hook_mlp_out")]
        with adapter_strength(model, 0.0 if key is None else 1.0):
            source = {name: x[:, -1] for name, x in activations(model, padded(sources), names).items()}
        patcher = _Patcher(model, source)
        aim = None if key is None else last_logits(model, sources).argmax(-1)
        switched = Decision(model, form, sources, None)
        patched = Decision(model, form, receivers, aim)
        switch_off = partial(switched_off, model)
        effects = {name: switched.effect(switch_off, [name]) for name in modules}
        first = switched.claim("switch off", switch_off, effects, draw)
        origin = "base" if key is None else "key"
        second = patched.claim(f"patch from the {origin}", patcher.together, patcher.effects(patched), draw)
    return Explanation(first, second, key, near_miss)


def _near_miss(model: Model, form: PromptFormat, key: str, given: str | None) -> tuple[str, Tokens]:
    """The least changed key whose answer differs, and the tokens with which both answers begin."""
    ends = sorted({max(1, len(key) * (share + 1) // _NEAR_MISSES) for share in range(_NEAR_MISSES)})
    tries = [given] if given is not None else [key[:-n] + "".join("zq"[c == "z"] for c in key[-n:]) for n in ends]
    opened, *answers = greedy_answers(model, form, [form.prompt(text) for text in (key, *tries)], 4)
    for text, answer in zip(tries, answers):
        for place, (ours, its) in enumerate(zip(opened, answer)):
            if ours != its:
                return text, opened[:place]
    raise TlcrackError("the key and its near misses begin their answers alike: check the key, or give near_miss")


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

    def effects(self, decision: Decision) -> dict[str, float]:
        """A layer's parts in one pass, each on its own copy of the prompts' last tokens."""
        tree, count, effects = Tree(self.model), len(decision.prompts), dict[str, float]()
        tokens = padded(decision.prompts)
        past = tree.extend(None, tokens[:, :-1])[1] if tokens.shape[1] > 1 else None
        for layer in range(self.model.cfg.n_layers):
            parts = [part for part, (name, _) in self.parts.items() if name.startswith(f"blocks.{layer}.")]
            with (
                tree.scratch(),
                self._hooks([(part, slice(i * count, (i + 1) * count)) for i, part in enumerate(parts)]),
            ):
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
