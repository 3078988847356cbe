"""Which tokens a hook is looking at.

TransformerLens tells a hook neither its position nor its padding, and under a KV cache every step has length 1.
tlcrack's own passes announce their layout. Anywhere else it is read from the forward call that is running the hook.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, get_args

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError

Named = Literal["all", "first", "prompt", "generated", "first_and_generated"]
Positions = Named | int | Sequence[int]
"""A name, or places counted from a row's first real token. `first_and_generated` is the published rule."""


@dataclass(frozen=True)
class Layout:
    position: Int[Tensor, "batch pos"]
    """-1 for padding."""
    generated: Bool[Tensor, "batch pos"]
    row: Int[Tensor, " batch"] | None = None
    """Each row's index in the whole job, where finished rows have been dropped."""

    def select(self, positions: Positions) -> Bool[Tensor, "batch pos"]:
        real, first = self.position >= 0, self.position == 0
        if not isinstance(positions, str):
            return torch.isin(self.position, torch.tensor(positions, device=self.position.device))
        generated = real & self.generated
        return {
            "all": real,
            "first": first,
            "prompt": real & ~generated,
            "generated": generated,
            "first_and_generated": first | generated,
        }[positions]


_ANNOUNCED: ContextVar[Layout | None] = ContextVar("layout", default=None)


def check_positions(positions: Positions) -> None:
    if isinstance(positions, str):
        if positions not in get_args(Named):
            raise TlcrackError(f"positions={positions!r} is unknown: use {', '.join(get_args(Named))} or numbers")
    elif not (places := torch.tensor(positions)).numel() or places.is_floating_point() or (places < 0).any():
        raise TlcrackError(f"positions={positions!r}: give whole numbers, counted from 0 at the first real token")


@contextmanager
def announced(layout: Layout) -> Iterator[None]:
    token = _ANNOUNCED.set(layout)
    try:
        yield
    finally:
        _ANNOUNCED.reset(token)


def current_layout(batch: int, width: int, device: torch.device, prompt_length: int | None = None) -> Layout:
    """The layout of an activation that holds the last `width` tokens of each row."""
    if layout := _ANNOUNCED.get():
        return layout
    mask, total, prompt_width = _read_running_call(width)
    mask = torch.ones(batch, total, dtype=torch.bool) if mask is None else mask.bool()
    position = (mask.cumsum(1) - 1).masked_fill(~mask, -1)[:, -width:].to(device)
    if prompt_length is not None:
        return Layout(position, position >= prompt_length)
    total = mask.shape[1]
    if prompt_width is None:
        # Stepped by hand: what follows a cached prefix was generated.
        prompt_width = total - width or total
    return Layout(position, (torch.arange(total - width, total, device=device) >= prompt_width).expand(batch, -1))


def _read_running_call(width: int) -> tuple[Tensor | None, int, int | None]:
    """The padding mask, the length with the cached tokens, and the prompt's width if this is inside `generate`."""
    mask, total, prompt_width = None, None, None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name, package = frame.f_code.co_name, frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("transformer_lens", "transformers") and name in ("forward", "input_to_embed"):
            local: dict[str, Any] = frame.f_locals
            found, places, cache = (local.get(key) for key in ("attention_mask", "position_ids", "past_key_values"))
            if mask is None and isinstance(found, Tensor) and found.ndim == 2 and found.shape[1] >= width:
                mask = found
            if total is None and package == "transformers" and "input_ids" in local:
                # At the embedding the positions do not exist yet, but neither has the cache grown.
                cached = 0 if cache is None else cache.get_seq_length()
                total = int(places.max()) + 1 if isinstance(places, Tensor) else cached + width
        elif package == "transformer_lens" and name in ("generate", "generate_stream") and prompt_width is None:
            given = frame.f_locals.get("input_tokens")
            prompt_width = frame.f_locals.get("ctx_length", given.shape[1] if isinstance(given, Tensor) else None)
        frame = frame.f_back
    return mask, max(total or 0, width), prompt_width
