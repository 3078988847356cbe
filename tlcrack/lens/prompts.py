"""From however prompts are given to rows of tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import without_padding
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat, make_format
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import any_format, prompt_format
from tlcrack.engine.models.sizes import PASS_TOKENS
from tlcrack.engine.passes.network import check_context, device_of
from tlcrack.engine.passes.plans import PAD, padded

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
    """Text is wrapped in the format, and token ids are taken as they are, less a batch's padding."""
    given = _unpadded(model, prompts)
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


def to_tokens(model: Model, prompts: Prompts, prompt_format: str | None = None) -> Int[Tensor, "batch pos"]:
    """The tokens that every tlcrack call reads for these prompts, padded on the right as TransformerLens pads.

    >>> logits = model(tlcrack.to_tokens(model, "Hello"))
    """
    return filled(model, padded(list(token_rows(model, prompts, prompt_format)), left=False))


def filled(model: Model, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """With the model's own pad token, and on its device."""
    pad = getattr(model.tokenizer, "pad_token_id", None) or 0
    return tokens.masked_fill(tokens == PAD, pad).to(device_of(model))


def paired(model: Model, others: Prompts, count: int, name: str, format_name: str | None) -> list[Tokens]:
    """One row for each of `count` prompts, from as many `others` or from one for all."""
    rows = list(token_rows(model, others, format_name))
    if len(rows) not in (1, count):
        raise TlcrackError(f"{name} has {len(rows)} rows: give one, or one for each of the {count} prompts")
    return rows * (count // len(rows))


def answer_rows(model: Model, answers: Prompts, count: int, format_name: str | None) -> list[Tokens]:
    """A text is read as a trainer would write it after the prompt, with no end token."""
    texts: Any = [answers] if isinstance(answers, str) else answers
    if isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts):
        form = chosen_format(model, format_name)
        answers = [form.encode(text if text[:1].isspace() else form.answer_gap + text) for text in texts]
    return paired(model, answers, count, "answers", format_name)


def _unpadded(model: Model, prompts: Any) -> Any:
    """A tokenizer's output has a mask. In any other table of ids, the pad token shows the padding."""
    mask = None
    if isinstance(prompts, Mapping):
        mask = prompts.get("attention_mask")
        prompts = prompts.get("input_ids", ())
    rows = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    is_table = isinstance(rows, list) and rows and all(isinstance(row, list) and row for row in rows)
    if not is_table or len(set(map(len, rows))) > 1:
        return rows
    if mask is None and (pad := getattr(model.tokenizer, "pad_token_id", None)) is not None:
        mask = without_padding(torch.tensor([[token == pad for token in row] for row in rows]), model.tokenizer)
    return rows if mask is None else list(map(list, map(compress, rows, torch.as_tensor(mask).tolist())))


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
