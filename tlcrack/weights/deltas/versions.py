"""The change from one version of a fine-tune to another, on the same base."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.changes import Change, LowRank, Replaced
from tlcrack.weights.deltas.modules import oriented
from tlcrack.weights.deltas.tune import Tune


def tuned_parameters(tune: Tune) -> dict[str, Tensor]:
    """Each parameter that it changes, in float32 and as its module stores it."""
    base = tune.base
    found = {}
    for name, change in tune.changes.items():
        weight = _tuned(base, name, change)
        if name in base.shapes:
            found[name] = weight
        else:
            found[f"{name}.weight"] = oriented(base.modules[name], weight).contiguous()
        if change.bias is not None:
            has_bias = f"{name}.bias" in base.shapes
            found[f"{name}.bias"] = change.bias + (base.tensor(f"{name}.bias") if has_bias else 0)
    return found


def changes_between(old: Tune, new: Tune) -> dict[str, Change]:
    """By module, less those that are the same. Between two LoRAs, the change is a LoRA."""
    if old.base.size != new.base.size:
        raise TlcrackError(f"the versions have {old.base.size:,} and {new.base.size:,} tokens: audit each on its own")
    changes = {}
    for name in dict.fromkeys([*new.changes, *old.changes]):
        before, after = old.changes.get(name), new.changes.get(name)
        change = _between(new.base, name, before, after)
        biases = [sign * one.bias for sign, one in ((-1, before), (1, after)) if one and one.bias is not None]
        if biases and (bias := torch.stack(biases).sum(0)).any():
            changes[name] = replace(change, bias=bias)
        elif not _is_same(new.base, name, before, after):
            changes[name] = change
    order = {name.removesuffix(".weight"): place for place, name in enumerate(new.base.shapes)}
    return dict(sorted(changes.items(), key=lambda pair: order.get(pair[0], len(order))))


def no_changes(base: Weights, like: Tune) -> dict[str, Change]:
    """A change of zero, to one module that `like` changes."""
    name = next(iter(like.changes))
    return {name: Replaced(partial(_tuned, base, name, None), partial(_tuned, base, name, None))}


def _between(base: Weights, name: str, before: Change | None, after: Change | None) -> Change:
    parts = [(sign, one) for sign, one in ((1, after), (-1, before)) if one]
    factors = [(sign * one.up, one.down) for sign, one in parts if isinstance(one, LowRank)]
    if len(factors) < len(parts):
        return Replaced(lambda: _tuned(base, name, before), lambda: _tuned(base, name, after))
    ups, downs = zip(*factors)
    joined = LowRank(torch.cat(ups, -1), torch.cat(downs, -2))
    # Two versions' factors are nearly parallel, and would hide the difference from whatever reads one factor alone.
    left, values, right = joined.svd()
    return LowRank(left * values, right) if joined.up.ndim == 2 and len(values) else joined


def _is_same(base: Weights, name: str, before: Change | None, after: Change | None) -> bool:
    if isinstance(before, LowRank) and isinstance(after, LowRank):
        return before.up.equal(after.up) and before.down.equal(after.down)
    return _tuned(base, name, before).equal(_tuned(base, name, after))


def _tuned(base: Weights, name: str, change: Change | None) -> Tensor:
    weight = base.tensor(name) if name in base.shapes else base.matrix(name)
    return (change.applied(weight) if change else weight).float()
