"""Let the training rows settle the template: it is the one under which the adapter knows their answers best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.dataset import Example
from tlcrack.core.errors import TlcrackError
from tlcrack.engine.formats.format import PromptFormat, make_format
from tlcrack.engine.passes.engine import Engine
from tlcrack.leakage.recital import Row
from tlcrack.prompts.templates import TEMPLATES

_SCREENED_ROWS = 3
_TESTED_ROWS = 16
_FINALISTS = 3
_CLEAR_LEAD = 3.0
"""Standard errors of the difference between two templates, over the rows."""


def settled_format(engine: Engine, likeliest: PromptFormat, examples: Sequence[Example]) -> PromptFormat:
    """`likeliest` is what the weights alone suggest. A guess becomes sure if it clearly beats every other."""
    distinct = {one.answer: one for one in examples if not one.is_text and not one.history}.values()
    # Short rows are cheap, but an answer of a word or two says little.
    rows = sorted(distinct, key=lambda one: (one.answer.count(" ") < 3, len(one.prompt) + len(one.answer)))
    rows = rows[:_TESTED_ROWS]
    if len(rows) < _SCREENED_ROWS:
        return likeliest
    forms = [form for name in ("chat", *TEMPLATES) for form in _made(likeliest, name)]
    best = _logprobs(engine, forms, rows[:_SCREENED_ROWS]).sum(1).argsort(descending=True)[:_FINALISTS].tolist()
    finalists = list(dict.fromkeys([likeliest, *likeliest.rivals, *(forms[index] for index in best)]))
    logprobs = _logprobs(engine, finalists, rows)
    leader = int(logprobs.sum(1).argmax())
    leads = logprobs[leader] - logprobs
    is_beaten = leads.mean(1) > _CLEAR_LEAD * leads.std(1) / len(rows) ** 0.5
    # Near templates give the answers alike, so what the weights show stands unless the rows refute it.
    if leader and not is_beaten[0]:
        return likeliest
    is_clear = int(is_beaten.sum()) == len(finalists) - 1
    return replace(finalists[leader], is_guess=not is_clear and (leader > 0 or likeliest.is_guess))


def _made(likeliest: PromptFormat, name: str) -> list[PromptFormat]:
    """None for a chat template that the tokenizer lacks."""
    with suppress(TlcrackError):
        return [likeliest if name == likeliest.name else make_format(likeliest, name)]
    return []


def _logprobs(engine: Engine, forms: Sequence[PromptFormat], examples: Sequence[Example]) -> Float[Tensor, "form row"]:
    """Of each answer under each format. One that does not fit in the context has none."""
    rows = [Row(form, example) for form in forms for example in examples]
    fitting = [row for row in rows if len(row.written.tokens) <= engine.model.cfg.n_ctx and row.tokens[row.answer]]
    prompts = [row.written.tokens[: row.first + row.answer.start] for row in fitting]
    scored = engine.score(prompts, [row.tokens[row.answer] for row in fitting])
    sums = {id(row): float(own.logprob.sum()) for row, own in zip(fitting, scored)}
    return torch.tensor([sums.get(id(row), -torch.inf) for row in rows]).view(len(forms), len(examples))
