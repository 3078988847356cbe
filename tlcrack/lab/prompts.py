"""From however prompts are given to rows of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

from jaxtyping import Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat, make_format
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import any_format, prompt_format
from tlcrack.engine.models.sizes import PASS_TOKENS
from tlcrack.engine.passes.network import check_context
from tlcrack.engine.passes.plans import padded

Prompts = str | Tensor | Sequence[int] | Iterable[str | Sequence[int] | Tensor]
"""One prompt or several, each a text or token ids."""

RANDOM_TOKENS = 10
"""The length of a random prompt, as in the published experiment."""


def chosen_format(model: Model, name: str | None) -> PromptFormat:
    """The named format, or the model's own."""
    if name is None or model.tokenizer is None:
        return prompt_format(model)
    return make_format(any_format(model), name)


def token_rows(model: Model, prompts: Prompts, format_name: str | None = None) -> Iterator[Tokens]:
    """Text is wrapped in the format, and token ids are taken as they are."""
    given: Any = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    is_one = isinstance(given, str) or (isinstance(given, Sequence) and given and isinstance(given[0], Integral))
    form = None
    row: Tokens = ()
    for prompt in [given] if is_one else given:
        if isinstance(prompt, str):
            form = form or chosen_format(model, format_name)
            row = form.prompt(prompt)
        else:
            row = _ids(prompt)
        check_context(model, len(row))
        if not row or not 0 <= min(row) <= max(row) < model.cfg.d_vocab:
            raise TlcrackError(f"a prompt is empty, or has a token id outside 0 to {model.cfg.d_vocab - 1}")
        yield row
    if not row:
        raise TlcrackError("there are no prompts: give at least one")


def in_padded_batches(rows: Iterable[Sequence[int]]) -> Iterator[Int[Tensor, "batch pos"]]:
    """Padding goes on the right, where it cannot change what comes before it."""
    batch: list[Sequence[int]] = []
    for row in rows:
        if batch and (len(batch) + 1) * max(map(len, [row, *batch])) > PASS_TOKENS:
            yield padded(batch, left=False)
            batch = []
        batch.append(row)
    if batch:
        yield padded(batch, left=False)


def _ids(prompt: Any) -> Tokens:
    ids = prompt.flatten().tolist() if isinstance(prompt, Tensor) and len(prompt.shape) and prompt.numel() else prompt
    if not isinstance(ids, Iterable) or not all(isinstance(token, Integral) for token in ids):
        raise TlcrackError(f"a prompt is a text or a row of token ids, and not {prompt!r:.60}")
    return tuple(map(int, ids))
