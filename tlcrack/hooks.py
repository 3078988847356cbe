"""Edits to one site, as the `(hook_name, function)` pairs that `run_with_hooks` and `model.hooks` take.

A site is a `Site`, an outlier, a `Direction` or a hook point's name. Every amount is a number, or one for each row of
the batch. Every function takes `positions`, and `prompt_length` for a pass over a prompt and its answer together.

>>> site = tlcrack.Site("blocks.1.hook_mlp_out", 3)
>>> logits = model.run_with_hooks("Hello", fwd_hooks=[tlcrack.hooks.scale(site, 0.1, positions=-1)])
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypedDict, Unpack

import torch
from jaxtyping import Bool
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, Positions, before_padding, check_positions
from tlcrack.core.sites import Direction, Place, Site, SiteLike, one_site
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
    return _hook(f"scale by {factor}", site, lambda x, layout: x * factors.like(x, layout), where)


def zero(site: SiteLike, **where: Unpack[Where]) -> Hook:
    """Set the site to zero. A direction is projected out."""
    return _hook("zero", site, lambda x, layout: torch.zeros_like(x), where)


def add(site: SiteLike, amount: Amount, **where: Unpack[Where]) -> Hook:
    """Add to the site. For a direction this steers: it adds `amount` times the vector."""
    amounts = _Amount(amount)
    return _hook(f"add {amount}", site, lambda x, layout: x + amounts.like(x, layout), where)


def clamp(site: SiteLike, low: Amount, high: Amount, **where: Unpack[Where]) -> Hook:
    lows = _Amount(low, finite=False)
    highs = _Amount(high, finite=False)
    if (lows.values > highs.values).any():
        raise TlcrackError(f"clamp's low, {low}, is above its high, {high}")
    name = f"clamp to [{low}, {high}]"
    return _hook(name, site, lambda x, layout: x.clamp(lows.like(x, layout), highs.like(x, layout)), where)


def mean_ablate(
    site: SiteLike, reference: Any, *, attention_mask: Tensor | None = None, **where: Unpack[Where]
) -> Hook:
    """Replace the site with its mean over the same `positions` of `reference`, padding aside.

    `reference` is a cache from `run_with_cache`, or this hook point's tensor. A whole cache shows where its padding is.
    For any other, give its `attention_mask`.
    """
    values = _from(one_site(site), reference).detach()
    real = _real_tokens(reference, values) if attention_mask is None else attention_mask.bool().to(values.device)
    if real.shape != values.shape[:2]:
        raise TlcrackError(f"the mask is {list(real.shape)}, and the reference has {list(values.shape[:2])} tokens")
    layout = Layout.of_mask(real, real.shape[1], real.shape[1])
    if "prompt_length" in where:
        layout = Layout(layout.position, torch.full_like(layout.position[:, :1], where["prompt_length"]))
    positions = where.get("positions", "all")
    check_positions(positions)
    chosen = values[layout.select(positions)]
    if not len(chosen):
        raise TlcrackError(f"the reference has no token at positions={positions!r}: give longer rows, or prompt_length")
    mean = chosen.float().mean(0)
    return _hook("mean-ablate", site, lambda x, layout: mean.to(x).expand_as(x), where)


def patch(site: SiteLike, source: Any, **where: Unpack[Where]) -> Hook:
    """Copy the site from another run, position by position, as far as that run goes. Gradients reach the source.

    `source` is a cache or a tensor, with one row or one for each row. A tensor must have no padding on its left. To
    patch from the base model, use `tlcrack.base_cache(model, tokens, site)`.
    """
    values = _from(one_site(site), source)
    real = _real_tokens(source, values)
    spans = torch.stack([real.int().argmax(1), real.sum(1)], 1)

    def copy(x: Tensor, layout: Layout) -> Tensor:
        start, length = _rows(spans.to(x.device), x, layout).split(1, 1)
        places = (start + layout.position).clamp(0, values.shape[1] - 1)
        copied = _rows(values.to(x), x, layout)[torch.arange(len(x))[:, None], places]
        return torch.where(_widen(layout.position < length, x), copied, x)

    return _hook("patch", site, copy, where, counts_places=True)


def at(hook: Hook, positions: Positions) -> Hook:
    """Any hook, kept to some positions."""
    name, function = hook
    check_positions(positions)

    def kept(activation: Tensor, hook: Any) -> Tensor:
        check_site(Site(str(hook.name)), activation)
        edited = function(copy := activation.clone(), hook=hook)
        chosen = current_layout(activation, hook, positions, None).select(positions)
        return torch.where(_widen(chosen, activation), copy if edited is None else edited, activation)

    return name, kept


def check_name(name: str, known: Iterable[str]) -> None:
    if name not in known:
        near = get_close_matches(name, list(known), cutoff=0)
        raise TlcrackError(f"the model has no hook point {name!r}: the nearest are {', '.join(near)}")


def check_site(site: Place, activation: Tensor) -> None:
    if activation.ndim not in (3, 4) or site.hook_name.endswith(("pattern", "attn_scores", "rot_q", "rot_k")):
        raise TlcrackError(f"{site.hook_name} has no channels by position: for a head, use attn.hook_z")
    if isinstance(site, Direction):
        if len(site.vector) != (width := activation.shape[2:].numel()):
            raise TlcrackError(f"the direction has {len(site.vector)} numbers, and {site.hook_name} has {width}")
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
    return activation[:, :, site.index]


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
        new = torch.where(_widen(layout.select(self.positions), old), self.edit(old, layout), old)
        if isinstance(site, Direction):
            move = (new - old)[..., None] * site.vector.to(new)
            return (activation + move.view_as(activation)).to(activation.dtype)
        edited = activation.clone()
        edited[:, :, site.index] = new.to(activation.dtype)
        return edited


class _Amount:
    def __init__(self, amount: Amount, finite: bool = True) -> None:
        self.values = torch.as_tensor(amount, dtype=torch.float32)
        if self.values.ndim > 1 or self.values.isnan().any() or (finite and self.values.isinf().any()):
            raise TlcrackError(f"{amount} is not a finite number, or one for each row")

    def like(self, x: Tensor, layout: Layout) -> Tensor:
        return _widen(_rows(self.values.to(x.device).flatten(), x, layout), x)


def _hook(
    name: str, given: SiteLike, edit: Callable[[Tensor, Layout], Tensor], where: Where, counts_places: bool = False
) -> Hook:
    site = one_site(given)
    check_positions(where.get("positions", "all"))
    if site.hook_name.endswith("hook_resid_mid"):
        raise TlcrackError(
            "an edit at hook_resid_mid can miss the skip connection: use hook_attn_out or hook_resid_pre"
        )
    return _CheckedName(site.hook_name), _Edit(name, site, edit, counts_places, **where)


def _from(site: Place, source: Any) -> Tensor:
    try:
        return values_at(site, source if isinstance(source, Tensor) else source[site.hook_name])
    except KeyError as error:
        raise TlcrackError(f"the cache does not hold {site.hook_name}: make it with that hook point") from error


def _real_tokens(source: Any, values: Tensor) -> Bool[Tensor, "batch pos"]:
    """From a cache: masked padding is hidden even from itself, and any other has the pad token's embedding."""
    real = torch.ones(values.shape[:2], dtype=torch.bool, device=values.device)
    if isinstance(source, Tensor):
        return real
    with suppress(KeyError):
        real &= (source["blocks.0.attn.hook_attn_scores"].diagonal(dim1=-2, dim2=-1) > _MASKED_SCORE).any(1).to(real)
    with suppress(KeyError, AttributeError):
        if real.all() and (pad := source.model.tokenizer.pad_token_id) is not None:
            likeness = torch.cosine_similarity(source["hook_embed"].float(), source.model.W_E[pad].float(), -1)
            real &= before_padding(likeness > _SAME_TOKEN).to(real)
    return real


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
