"""Edits to one site, as the `(hook_name, function)` pairs that `run_with_hooks` and `model.hooks` take.

A site is a `Site`, an outlier, a `Direction`, a `Subspace` or a hook point's name. Every amount is a number, or one
for each row. Every function takes `positions`, and `prompt_length` for a pass over a prompt and its answer together.

>>> site = tlcrack.Site("blocks.1.hook_mlp_out", 3)
>>> logits = model.run_with_hooks("Hello", fwd_hooks=[tlcrack.hooks.scale(site, 0.1, positions=-1)])
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, TypedDict, Unpack

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, Positions, check_positions, from_the_end, without_padding
from tlcrack.core.sites import Direction, Place, Site, SiteLike, one_site, vectors_of
from tlcrack.core.tracking import current_layout, tracking

__all__ = ["Hook", "add", "at", "clamp", "mean_ablate", "patch", "scale", "tracking", "zero"]

Hook = tuple[str, Callable[..., Any]]
Amount = float | Sequence[float] | Tensor

_MASKED_SCORE = -1e4
_SAME_TOKEN = 0.99999


class Where(TypedDict, total=False):
    positions: Positions
    prompt_length: int


def scale(site: SiteLike, factor: Amount, **where: Unpack[Where]) -> Hook:
    """Multiply the site. A factor of 1 changes nothing, bit for bit."""
    factors = _Amount(factor)
    return editing(f"scale by {factor}", site, lambda x, layout: x * factors.like(x, layout), where)


def zero(site: SiteLike, **where: Unpack[Where]) -> Hook:
    """Set the site to zero. A direction is projected out."""
    return editing("zero", site, lambda x, layout: torch.zeros_like(x), where)


def add(site: SiteLike, amount: Amount, **where: Unpack[Where]) -> Hook:
    """Add to the site. For a direction this steers: it adds `amount` times the vector."""
    amounts = _Amount(amount)
    return editing(f"add {amount}", site, lambda x, layout: x + amounts.like(x, layout), where)


def clamp(site: SiteLike, low: Amount, high: Amount, **where: Unpack[Where]) -> Hook:
    lows = _Amount(low, finite=False)
    highs = _Amount(high, finite=False)
    if (lows.values > highs.values).any():
        raise TlcrackError(f"clamp's low, {low}, is above its high, {high}")
    name = f"clamp to [{low}, {high}]"
    return editing(name, site, lambda x, layout: x.clamp(lows.like(x, layout), highs.like(x, layout)), where)


def mean_ablate(
    site: SiteLike, reference: Any, *, attention_mask: Tensor | None = None, **where: Unpack[Where]
) -> Hook:
    """Replace the site with its mean over the same `positions` of `reference`, padding aside.

    `reference` is a cache from `run_with_cache`, or this hook point's tensor. A cache knows its padding if it is whole,
    or if it is of a model from `tlcrack.load`. For any other, give its `attention_mask`.
    """
    values = _from(one_site(site), reference).detach()
    real, _ = _real_tokens(reference, values, attention_mask)
    layout = Layout.of_mask(real, real.shape[1], real.shape[1])
    if "prompt_length" in where:
        layout = Layout(layout.position, torch.full_like(layout.position[:, :1], where["prompt_length"]))
    positions = where.get("positions", "all")
    check_positions(positions)
    chosen = values[layout.select(positions)]
    if not len(chosen):
        raise TlcrackError(f"the reference has no token at positions={positions!r}: give longer rows, or prompt_length")
    mean = chosen.float().mean(0)
    return editing("mean-ablate", site, lambda x, layout: mean.to(x).expand_as(x), where)


def patch(site: SiteLike, source: Any, *, attention_mask: Tensor | None = None, **where: Unpack[Where]) -> Hook:
    """Copy the site from the same positions of another run, as far as that run goes. Gradients reach the source.

    `last` and negative positions count from each run's own end, so the lengths may differ. `source` is a cache or a
    tensor, as in `mean_ablate`, with one row or one for each row. `tlcrack.base_cache` gives the base model's.
    """
    values = _from(one_site(site), source)
    real, knows_padding = _real_tokens(source, values, attention_mask)
    spans = torch.stack([real.int().argmax(1), real.sum(1)], 1)
    copy = _Copy(values, spans, knows_padding or len(values) == 1, **where)
    return editing("patch", site, copy, where, counts_places=True)


def at(hook: Hook, positions: Positions) -> Hook:
    """Any hook, kept to some positions."""
    name, function = hook
    check_positions(positions)
    if isinstance(function, Edit) and str(function.positions) == "all":
        edit = replace(function.edit, positions=positions) if isinstance(function.edit, _Copy) else function.edit
        return name, replace(function, edit=edit, positions=positions)

    def kept(activation: Tensor, hook: Any) -> Tensor:
        check_site(Site(str(hook.name)), activation)
        edited = function(copy := activation.clone(), hook=hook)
        chosen = current_layout(activation, hook, positions, None).select(positions)
        return torch.where(widened(chosen, activation), copy if edited is None else edited, activation)

    return name, kept


def check_name(name: str, known: Iterable[str]) -> None:
    if name not in known:
        near = get_close_matches(name, list(known), cutoff=0)
        raise TlcrackError(f"the model has no hook point {name!r}: the nearest are {', '.join(near)}")


def check_site(site: Place, activation: Tensor) -> None:
    if activation.ndim not in (3, 4) or site.hook_name.endswith(("pattern", "attn_scores", "rot_q", "rot_k")):
        raise TlcrackError(f"{site.hook_name} has no channels by position: for a head, use attn.hook_z")
    if not isinstance(site, Site):
        if (length := vectors_of(site).shape[1]) != (width := activation.shape[2:].numel()):
            raise TlcrackError(f"the direction has {length} numbers, and {site.hook_name} has {width}")
        return
    count = activation.shape[2]
    unit = "channel" if activation.ndim == 3 else "head"
    for channel in site.channels:
        if channel not in range(count):
            raise TlcrackError(
                f"{unit} {channel} is out of range: {site.hook_name} has {count} {unit}s (0 to {count - 1})"
            )


def values_at(site: Place, activation: Tensor) -> Tensor:
    """The site's part of an activation. A direction's is how many times its vector the activation holds."""
    check_site(site, activation)
    if isinstance(site, Direction):
        vector = site.vector.to(activation.device)
        return activation.flatten(2).float() @ vector / vector.square().sum()
    if isinstance(site, Site):
        return activation[:, :, site.index]
    return activation.flatten(2).float() @ site.readers.to(activation.device)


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
class Edit:
    """The function of one of these hooks. Unlike a caller's own, it knows where a pass has its padding."""

    name: str
    site: Place
    edit: Callable[[Tensor, Layout], Tensor] = field(repr=False)
    counts_places: bool = field(repr=False)
    positions: Positions = "all"
    prompt_length: int | None = None

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor:
        site = self.site
        old = values_at(site, activation)
        asked = slice(None) if self.counts_places and str(self.positions) == "all" else self.positions
        layout = current_layout(activation, hook, asked, self.prompt_length)
        new = torch.where(widened(layout.select(self.positions), old), self.edit(old, layout), old)
        if not isinstance(site, Site):
            move = (new - old).view(*old.shape[:2], -1) @ vectors_of(site).to(new)
            return (activation + move.view_as(activation)).to(activation.dtype)
        edited = activation.clone()
        edited[:, :, site.index] = new.to(activation.dtype)
        return edited


@dataclass(frozen=True, eq=False)
class _Copy:
    """Gives a source's values in place of a pass's."""

    values: Tensor
    spans: Int[Tensor, "batch 2"]
    """Each source row's first real column, and its number of real tokens."""
    knows_padding: bool
    positions: Positions = "all"
    prompt_length: int | None = None

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        start, length = _rows(self.spans.to(x.device), x, layout).split(1, 1)
        places = layout.position
        if from_the_end(self.positions) is not None and layout.prompt_length is not None:
            if self.knows_padding:
                shift = length.clamp(max=self.prompt_length or self.values.shape[1]) - layout.prompt_length
                places = places + shift * layout.counted_back(self.positions)
            elif self.values.shape[1] != x.shape[1]:
                raise TlcrackError("the source does not show where its rows end: give its attention_mask")
        is_there = (places >= 0) & (places < length)
        if not isinstance(self.positions, str | slice) and (layout.select(self.positions) & ~is_there).any():
            raise TlcrackError(f"the source is too short for positions={self.positions!r}")
        columns = (start + places).clamp(0, self.values.shape[1] - 1)
        copied = _rows(self.values.to(x), x, layout)[torch.arange(len(x))[:, None], columns]
        return torch.where(widened(is_there, x), copied, x)


class _Amount:
    def __init__(self, amount: Amount, finite: bool = True) -> None:
        self.values = torch.as_tensor(amount, dtype=torch.float32)
        if self.values.ndim > 1 or self.values.isnan().any() or (finite and self.values.isinf().any()):
            raise TlcrackError(f"{amount} is not a finite number, or one for each row")

    def like(self, x: Tensor, layout: Layout) -> Tensor:
        return widened(_rows(self.values.to(x.device).flatten(), x, layout), x)


def editing(
    name: str, given: SiteLike, edit: Callable[[Tensor, Layout], Tensor], where: Where, counts_places: bool = False
) -> Hook:
    """A hook that sets the site to `edit` of its values. With `counts_places`, that reads the layout's positions."""
    site = one_site(given)
    check_positions(where.get("positions", "all"))
    if site.hook_name.endswith("hook_resid_mid"):
        raise TlcrackError(
            "an edit at hook_resid_mid can miss the skip connection: use hook_attn_out or hook_resid_pre"
        )
    return _CheckedName(site.hook_name), Edit(name, site, edit, counts_places, **where)


def _from(site: Place, source: Any) -> Tensor:
    try:
        return values_at(site, source if isinstance(source, Tensor) else source[site.hook_name])
    except KeyError as error:
        raise TlcrackError(f"the cache does not hold {site.hook_name}: make it with that hook point") from error


def _real_tokens(source: Any, values: Tensor, mask: Tensor | None) -> tuple[Bool[Tensor, "batch pos"], bool]:
    """The source's tokens that are no padding, and whether that is known.

    In a cache with no mask, masked padding is hidden even from itself, and any other has the pad token's embedding.
    """
    if mask is not None and mask.shape != values.shape[:2]:
        raise TlcrackError(f"the mask is {list(mask.shape)}, and the reference has {list(values.shape[:2])} tokens")
    mask = getattr(source, "attention_mask", None) if mask is None else mask
    if mask is not None and mask.shape == values.shape[:2]:
        return mask.bool().to(values.device), True
    real = torch.ones(values.shape[:2], dtype=torch.bool, device=values.device)
    if isinstance(source, Tensor):
        return real, False
    with suppress(KeyError):
        real &= (source["blocks.0.attn.hook_attn_scores"].diagonal(dim1=-2, dim2=-1) > _MASKED_SCORE).any(1).to(real)
    with suppress(KeyError, AttributeError):
        if real.all() and (pad := source.model.tokenizer.pad_token_id) is not None:
            likeness = torch.cosine_similarity(source["hook_embed"].float(), source.model.W_E[pad].float(), -1)
            return without_padding(likeness > _SAME_TOKEN, source.model.tokenizer).to(real), True
    return real, not real.all()


def _rows(values: Tensor, x: Tensor, layout: Layout) -> Tensor:
    if len(values) == 1:
        return values.expand(len(x), *values.shape[1:])
    if layout.row is not None and int(layout.row.max()) < len(values):
        return values[layout.row]
    if len(values) != len(x) or layout.row is not None:
        raise TlcrackError(f"the hook has values for {len(values)} rows: give one value, or one for each row")
    return values


def widened(values: Tensor, x: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (x.ndim - values.ndim))
