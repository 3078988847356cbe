"""Which tokens a hook edits. TransformerLens tells a hook neither its position nor its padding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError

Named = Literal["all", "first", "last", "prompt", "generated", "first_and_generated"]
Positions = Named | int | Sequence[int] | slice
"""A name, or places: from 0 at a row's first real token, or from -1 at its prompt's last."""


@dataclass(frozen=True)
class Layout:
    """Where each token of a pass stands in its row."""

    position: Int[Tensor, "batch pos"]
    """-1 for padding."""
    prompt_length: Int[Tensor, "batch 1"] | None
    """Each row's real tokens before any that were generated. None if the pass may hold only a piece of a prompt."""
    row: Int[Tensor, " batch"] | None = None
    """Each row's index in the whole job, where finished rows have been dropped."""

    @classmethod
    def of_mask(cls, mask: Bool[Tensor, "batch total"], width: int, prompt_width: int) -> Layout:
        """For the last `width` tokens of rows whose first `prompt_width` columns are the prompt."""
        position = (mask.cumsum(1) - 1).masked_fill(~mask, -1)
        return cls(position[:, -width:], mask[:, :prompt_width].sum(1, keepdim=True))

    def of_rows(self, rows: Bool[Tensor, " batch"]) -> Layout:
        lengths = None if self.prompt_length is None else self.prompt_length[rows]
        return Layout(self.position[rows], lengths, None if self.row is None else self.row[rows])

    def select(self, positions: Positions) -> Bool[Tensor, "batch pos"]:
        real = self.position >= 0
        first = self.position == 0
        generated = real & (False if self.prompt_length is None else self.position >= self.prompt_length)
        if isinstance(positions, str):
            named = {
                "all": real,
                "first": first,
                "prompt": real & ~generated,
                "generated": generated,
                "first_and_generated": first | generated,
            }
            return named[positions] if positions in named else self.select(-1)
        if isinstance(positions, slice):
            steps = self.position - self._place(positions.start or 0).clamp(min=0)
            chosen = real & (steps >= 0) & (steps % (positions.step or 1) == 0)
            return chosen if positions.stop is None else chosen & (self.position < self._place(positions.stop))
        places = torch.as_tensor(positions).flatten().tolist()
        return real & torch.stack([self.position == self._place(place) for place in places]).any(0)

    def counted_back(self, positions: Positions) -> Bool[Tensor, "batch pos"]:
        """Those of the selected tokens that `positions` names by their distance from the prompt's end."""
        back = from_the_end(positions)
        return torch.zeros_like(self.position, dtype=torch.bool) if back is None else self.select(back)

    def _place(self, place: int) -> Tensor:
        if place >= 0:
            return torch.tensor(place, device=self.position.device)
        if self.prompt_length is None:
            raise TlcrackError("this pass reads prompts in pieces, so their ends are not known: count from the start")
        return self.prompt_length + place


_ANNOUNCED: ContextVar[Layout | None] = ContextVar("layout", default=None)


def without_padding(is_pad: Bool[Tensor, "batch pos"], tokenizer: Any) -> Bool[Tensor, "batch pos"]:
    """The real tokens of rows that were padded, on either side, and have no mask.

    The pad token is often the first or the end token too. Then as many as begin or end every row are real.
    """
    real = torch.ones_like(is_pad)
    places = torch.arange(is_pad.shape[1], device=is_pad.device)
    is_text_too = tokenizer.pad_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id)
    for side in ([], [1]):
        run = is_pad.flip(side).cumprod(1).sum(1, keepdim=True)
        real &= (places >= run - run.min() * is_text_too).flip(side)
    # A row of nothing else is an empty text.
    real[:, 0] |= ~real.any(1)
    return real


def from_the_end(positions: Positions) -> Positions | None:
    """The part of `positions` that counts back from the prompt's end, if any does."""
    if isinstance(positions, str):
        return positions if positions == "last" else None
    if isinstance(positions, slice):
        return positions if (positions.start or 0) < 0 else None
    return [place for place in torch.as_tensor(positions).flatten().tolist() if place < 0] or None


def check_positions(positions: Positions) -> None:
    if isinstance(positions, str):
        if positions not in get_args(Named):
            raise TlcrackError(f"positions={positions!r} is unknown: use {', '.join(get_args(Named))} or numbers")
        return
    if isinstance(positions, slice):
        parts = (positions.start, positions.stop, positions.step)
        is_valid = all(isinstance(part, int | None) for part in parts) and (positions.step or 1) > 0
    else:
        places = torch.as_tensor(positions)
        is_valid = bool(places.numel()) and not places.is_floating_point() and places.dtype != torch.bool
    if not is_valid:
        raise TlcrackError(f"positions={positions!r}: give whole numbers, or a slice of them that steps forwards")


@contextmanager
def announced(layout: Layout) -> Iterator[None]:
    """tlcrack's own passes tell their hooks the layout."""
    token = _ANNOUNCED.set(layout)
    try:
        yield
    finally:
        _ANNOUNCED.reset(token)


def announced_layout() -> Layout | None:
    return _ANNOUNCED.get()
