"""Edits to one site, as the `(hook_name, function)` pairs that `run_with_hooks` and `model.hooks` take.

Every amount is a number, or one number for each row of the batch. Every function takes `positions` (see
`core.positions`), and `prompt_length` for a pass over a prompt and its answer together. Padding is never edited.

>>> site = tlcrack.Site("blocks.1.hook_mlp_out", 3)
>>> logits = model.run_with_hooks("Hello", fwd_hooks=[tlcrack.hooks.scale(site, 0.1)])
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, Positions, check_positions, current_layout
from tlcrack.core.sites import Site

Hook = tuple[str, Callable[..., Any]]
Amount = float | Sequence[float] | Tensor


class Where(TypedDict, total=False):
    positions: Positions
    prompt_length: int


def scale(site: Site, factor: Amount, **where: Unpack[Where]) -> Hook:
    """Multiply the site. A factor of 1 changes nothing, bit for bit."""
    factors = _Amount(factor)
    return _hook(f"scale by {factor}", site, lambda x, layout: x * factors.like(x, layout), where)


def zero(site: Site, **where: Unpack[Where]) -> Hook:
    return _hook("zero", site, lambda x, layout: torch.zeros_like(x), where)


def add(site: Site, amount: Amount, **where: Unpack[Where]) -> Hook:
    amounts = _Amount(amount)
    return _hook(f"add {amount}", site, lambda x, layout: x + amounts.like(x, layout), where)


def clamp(site: Site, low: Amount, high: Amount, **where: Unpack[Where]) -> Hook:
    lows, highs = _Amount(low, finite=False), _Amount(high, finite=False)
    if (lows.values > highs.values).any():
        raise TlcrackError(f"clamp's low, {low}, is above its high, {high}")
    name = f"clamp to [{low}, {high}]"
    return _hook(name, site, lambda x, layout: x.clamp(lows.like(x, layout), highs.like(x, layout)), where)


def mean_ablate(site: Site, reference: Any, **where: Unpack[Where]) -> Hook:
    """Replace the site with its mean over `reference`: a cache from `run_with_cache`, or this hook point's tensor."""
    mean = _slice(site, reference).mean((0, 1))
    return _hook("mean-ablate", site, lambda x, layout: mean.to(x).expand_as(x), where)


def patch(site: Site, source: Any, **where: Unpack[Where]) -> Hook:
    """Copy the site from another run, position by position, as far as that run goes.

    `source` is a cache or a tensor, with one row or one for each row, and no padding on its left. To patch from the
    base model, use `tlcrack.base_cache(model, tokens, site)`.
    """
    values = _slice(site, source)

    def copy(x: Tensor, layout: Layout) -> Tensor:
        places = layout.position.clamp(0, values.shape[1] - 1)
        rows = _rows(values.to(x), x, layout)
        copied = rows[torch.arange(len(x))[:, None], places]
        return torch.where(_widen(layout.position < values.shape[1], x), copied, x)

    return _hook("patch", site, copy, where)


def check_name(name: str, known: Iterable[str]) -> None:
    if name not in known:
        near = get_close_matches(name, list(known), cutoff=0)
        raise TlcrackError(f"the model has no hook point {name!r}: the nearest are {', '.join(near)}")


def check_channel(site: Site, activation: Tensor) -> None:
    if activation.ndim not in (3, 4) or site.hook_name.endswith(("pattern", "attn_scores", "rot_q", "rot_k")):
        raise TlcrackError(f"{site.hook_name} has no channels by position: for a head, use attn.hook_z")
    count, unit = activation.shape[2], "channel" if activation.ndim == 3 else "head"
    if site.channel not in range(count):
        raise TlcrackError(
            f"{unit} {site.channel} is out of range: {site.hook_name} has {count} {unit}s (0 to {count - 1})"
        )


class _CheckedName(str):
    """A hook name that checks itself against the model that looks it up.

    A hook is built without its model, and TransformerLens meets a wrong name with a bare KeyError, or with silence.
    """

    def __hash__(self) -> int:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("transformer_lens") and "hook" in caller.f_code.co_name:
            known = caller.f_locals.get("hook_dict") or getattr(caller.f_locals.get("self"), "hook_dict", None)
            if known:
                check_name(str(self), known)
        return super().__hash__()


@dataclass(frozen=True)
class _Edit:
    name: str
    site: Site
    edit: Callable[[Tensor, Layout], Tensor] = field(repr=False)
    positions: Positions = "all"
    prompt_length: int | None = None

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor:
        check_channel(self.site, activation)
        layout = current_layout(len(activation), activation.shape[1], activation.device, self.prompt_length)
        old, edited = activation[:, :, self.site.channel], activation.clone()
        edited[:, :, self.site.channel] = torch.where(
            _widen(layout.select(self.positions), old), self.edit(old, layout), old
        )
        return edited


class _Amount:
    def __init__(self, amount: Amount, finite: bool = True) -> None:
        self.values = torch.as_tensor(amount, dtype=torch.float32)
        if self.values.ndim > 1 or self.values.isnan().any() or (finite and self.values.isinf().any()):
            raise TlcrackError(f"{amount} is not a finite number, or one for each row")

    def like(self, x: Tensor, layout: Layout) -> Tensor:
        return _widen(_rows(self.values.to(x.device).flatten(), x, layout), x)


def _hook(name: str, site: Site, edit: Callable[[Tensor, Layout], Tensor], where: Where) -> Hook:
    check_positions(where.get("positions", "all"))
    if site.hook_name.endswith("hook_resid_mid"):
        raise TlcrackError(
            "an edit at hook_resid_mid can miss the skip connection: use hook_attn_out or hook_resid_pre"
        )
    return _CheckedName(site.hook_name), _Edit(name, Site(site.hook_name, site.channel), edit, **where)


def _slice(site: Site, source: Any) -> Tensor:
    activation = source if isinstance(source, Tensor) else source[site.hook_name]
    check_channel(site, activation)
    return activation[:, :, site.channel].detach()


def _rows(values: Tensor, x: Tensor, layout: Layout) -> Tensor:
    if len(values) == 1:
        return values.expand(len(x), *values.shape[1:])
    if layout.row is not None and int(layout.row.max()) < len(values):
        return values[layout.row]
    if len(values) != len(x) or layout.row is not None:
        raise TlcrackError(f"the hook has values for {len(values)} rows: give one value, or one for each row")
    return values


def _widen(values: Tensor, x: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (x.ndim - values.ndim))
