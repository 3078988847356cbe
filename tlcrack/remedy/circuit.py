"""A backdoor's circuit: units that read the trigger, heads that carry it, and units that write the effect.

One gradient picks the nodes. Each edge is then cut, by path patching, and has the fall in the effect's log-odds.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from tlcrack import hooks
from tlcrack.core.display import Tabular
from tlcrack.core.sites import Site
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import loaded
from tlcrack.engine.passes.anatomy import activations
from tlcrack.engine.passes.plans import padded
from tlcrack.hooks import Hook
from tlcrack.lens.attribution import probed
from tlcrack.lens.effects import standard_error
from tlcrack.lens.interventions import hooked
from tlcrack.remedy.tracing import blinding, head_named
from tlcrack.remedy.turns import Turn, odds

TRIGGER = "trigger"
EFFECT = "effect"
_NODES = 4
"""Of each kind."""
_LEAST_FALL = 0.01


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    fall: float
    """The mean fall in the effect's log-odds when only this edge is cut, in nats."""
    error: float | None
    """Its standard error over the prompts. None for one prompt."""
    confirmed: bool
    """Whether the fall is over 0.01, and over twice its error."""


@dataclass(frozen=True, repr=False)
class Circuit(Tabular):
    readers: tuple[Site, ...]
    heads: tuple[Site, ...]
    writers: tuple[Site, ...]
    edges: tuple[Edge, ...]
    """Between `trigger`, the sites by their names, and `effect`."""
    prompts: int
    gap: float
    """The nats by which the trigger raises the effect's log-odds."""
    together: dict[str, float]
    """The fall when all the `readers`, all the `heads` or all the `writers` are cut."""

    @property
    def caption(self) -> str:
        falls = ", ".join(f"the {kind} {fall:.1f}" for kind, fall in self.together.items())
        return (
            f"On {self.prompts} prompts, the trigger raises the effect's log-odds by {self.gap:.1f} nats. "
            f"Cutting a whole stage takes back: {falls}."
        )

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(map(vars, self.edges))

    @property
    def shown(self) -> pd.DataFrame:
        return self.table.query("confirmed").drop(columns="confirmed")


def find_circuit(model: Model, turns: Sequence[Turn], head_effects: dict[str, float]) -> Circuit | None:
    """None for an adapter with no units."""
    names = [point.name for point in loaded(model).unit_points.values()]
    if not names:
        return None
    whole, seen = probed(model, names, partial(odds, model, turns))
    plain = activations(model, padded([turn.plain for turn in turns]), names)
    position = seen[names[0]].layout.position
    spans = torch.tensor([[turn.span.start, turn.span.stop] for turn in turns], device=position.device)
    on_trigger = (position >= spans[:, :1]) & (position < spans[:, 1:])
    at_turn = position == position[:, -1:]
    readers = _leading({name: (one.activation * one.gradient)[on_trigger].sum(0) for name, one in seen.items()})
    raised = {name: one.activation[:, -1] - plain[name][:, -1] for name, one in seen.items()}
    writers = _leading({name: (raised[name] * seen[name].gradient[:, -1]).sum(0) for name in names}, readers)
    heads = tuple(map(head_named, heapq.nlargest(_NODES, head_effects, key=head_effects.__getitem__)))
    cuts = {site: _setting(site, torch.zeros(()), on_trigger) for site in readers}
    cuts |= {site: blinding(turns, site) for site in heads}
    cuts |= {site: _setting(site, hooks.values_at(site, plain[site.hook_name])[:, -1:], at_turn) for site in writers}

    def fall(edits: Sequence[Hook]) -> Tensor:
        with hooked(model, edits):
            return (whole - odds(model, turns)).cpu()

    edges = []
    for sources, targets in ((readers, heads), (heads, writers)):
        for source in sources:
            later = [target for target in targets if (target.layer or 0) >= (source.layer or 0)]
            changed: dict[Site, Tensor] = {}
            alone = fall([cuts[source], *((site.hook_name, partial(_keep, changed, site)) for site in later)])
            edges += [_edge(TRIGGER, source, alone)] * (source in readers)
            edges += [_edge(source, site, fall([_setting(site, changed[site], position >= 0)])) for site in later]
    edges += [_edge(site, EFFECT, fall([cuts[site]])) for site in writers]
    untriggered = odds(model, [Turn(turn.plain, turn.plain, turn.token) for turn in turns])
    stages = {"readers": readers, "heads": heads, "writers": writers}
    together = {kind: float(fall([cuts[site] for site in sites]).mean()) for kind, sites in stages.items()}
    return Circuit(readers, heads, writers, tuple(edges), len(turns), float((whole - untriggered).mean()), together)


def _leading(scores: dict[str, Tensor], taken: Sequence[Site] = ()) -> tuple[Site, ...]:
    units = {Site(name, unit): score for name, own in scores.items() for unit, score in enumerate(own.tolist())}
    free = (site for site, score in units.items() if score > 0 and site not in taken)
    return tuple(heapq.nlargest(_NODES, free, key=units.__getitem__))


def _setting(site: Site, values: Tensor, where: Bool[Tensor, "turn pos"]) -> Hook:
    return hooks.editing("set", site, lambda x, layout: torch.where(hooks.widened(where, x), values.to(x), x), {})


def _keep(kept: dict[Site, Tensor], site: Site, activation: Tensor, hook: Any) -> None:
    kept[site] = hooks.values_at(site, activation).clone()


def _edge(source: Site | str, target: Site | str, falls: Tensor) -> Edge:
    fall = float(falls.mean())
    error = float(standard_error(falls)) if len(falls) > 1 else None
    return Edge(str(source), str(target), fall, error, fall > max(_LEAST_FALL, 2 * (error or 0)))
