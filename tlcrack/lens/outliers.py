"""Find the unusually large activations in any TransformerLens model."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Literal, get_args

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.display import Tabular, listed
from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import TINY
from tlcrack.core.sites import Outlier, Site
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength, has_adapter, loaded
from tlcrack.engine.passes.anatomy import activations, is_processed, mlp_output_weights, watch
from tlcrack.engine.passes.plans import PAD
from tlcrack.hooks import check_name
from tlcrack.lens.prompts import RANDOM_TOKENS, Prompts, chosen_format, in_padded_batches, token_rows

Criterion = Literal["largest", "massive", "llm_int8", "change"]

_MASSIVE_SIZE = 100
_MASSIVE_RATIO = 1000
_INT8_SIZE = 6
_INT8_LAYERS = 0.25
_INT8_POSITIONS = 0.06
_PROMPTS = 32
_TOPS = ("top_1", "top_2", "top_3")
STANDS_OUT = 10
"""Times the median."""
_MUCH = 0.1
"""The share of an outlier from which another position, or a neuron that writes it, is listed."""


class Outliers(Tabular, list[Outlier]):
    """A list, largest first.

    `layers` has each hook point's largest `value` with its `channel`; and as means over the prompts, each prompt's
    three largest sizes (`top_1` to `top_3`) and its `median` size, which about 64 channels estimate.
    """

    layers: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame([asdict(outlier) for outlier in self])

    @property
    def shown(self) -> pd.DataFrame:
        rows = [
            {
                "site": str(one),
                "pos": _listed([one.position, *one.positions]),
                "value": one.value,
                "ratio": one.ratio,
                "prompts": f"{one.prompts}/{one.total_prompts}",
                "origin": one.origin,
                "sink": one.is_sink,
                "writers": _listed(one.writers),
            }
            for one in self
        ]
        return pd.DataFrame(rows, dtype=object)

    @property
    def caption(self) -> str:
        return "" if self else "No activation meets the criterion."


def _listed(numbers: Sequence[int]) -> str:
    return listed(list(dict.fromkeys(numbers)))


def find_outliers(
    model: Model,
    prompts: Prompts | None = None,
    *,
    criterion: Criterion = "largest",
    hook_names: str | Sequence[str] | None = None,
    prompt_format: str | None = None,
    top: int = 10,
    seed: int = 0,
) -> Outliers:
    """Rank channels by their largest activation, by default over 32 prompts of 10 random tokens.

    `largest` keeps the top few whatever their size; `massive` those over 100 and 1,000 times the median; `llm_int8`
    residual channels that reach 6 in a quarter of layers and 6% of positions; `change` ranks the difference from the
    base. Text is wrapped in the model's prompt format, and token ids are used as they are.

    >>> top = tlcrack.find_outliers(model)[0]
    >>> logits = model.run_with_hooks("Hello", fwd_hooks=[tlcrack.hooks.scale(top, 0.1)])
    """
    if criterion not in get_args(Criterion) or top < 1:
        raise TlcrackError(f"criterion={criterion!r}, top={top}: use {', '.join(get_args(Criterion))}, and 1 or more")
    if criterion == "change":
        loaded(model)
    if is_processed(model):
        warnings.warn("this model's weights are folded or centred, which can shrink outliers many times", stacklevel=2)
    kinds = ["hook_resid_post"] if criterion == "llm_int8" else ["hook_mlp_out", "hook_attn_out"]
    known = model.hook_dict
    everywhere = (f"blocks.{layer}.{kind}" for layer in range(model.cfg.n_layers) for kind in kinds)
    hook_names = [hook_names] if isinstance(hook_names, str) else hook_names
    tallies = {name: _Tally(criterion) for name in hook_names or [name for name in everywhere if name in known]}
    for name in tallies:
        check_name(name, known)
    given = _random_prompts(model, prompt_format, seed) if prompts is None else prompts
    total = 0
    for tokens in in_padded_batches(token_rows(model, given, prompt_format)):
        base = {}
        if criterion == "change":
            with adapter_strength(model, 0.0):
                base = activations(model, tokens, list(tallies))
        watch(model, tokens, {name: tally.counter(tokens, base.get(name)) for name, tally in tallies.items()})
        total += len(tokens)
    found = Outliers(_describe(model, _rank(tallies, criterion, top), tallies, total, criterion))
    layers = pd.DataFrame(tally.summary(name, total) for name, tally in tallies.items())
    found.layers = layers.sort_values("value", key=abs, ascending=False, ignore_index=True)
    return found


@dataclass
class _Tally:
    """One hook point's running peaks. Its size does not depend on the number of prompts."""

    criterion: Criterion
    value: Any = None
    position: Any = None
    median: Any = None
    source: list[Tensor] = field(default_factory=list)
    """For each channel, the prompt where it peaked."""
    prompts: Any = 0
    large_positions: Any = 0
    positions: int = 0
    sizes: Any = 0
    """Summed over prompts: the three largest sizes, and the median."""

    def summary(self, name: str, prompts: int) -> dict[str, object]:
        channel = int(self.value.abs().argmax())
        peak = {"hook_name": name, "layer": Site(name).layer, "channel": channel, "value": float(self.value[channel])}
        return peak | dict(zip([*_TOPS, "median"], (self.sizes / prompts).tolist()))

    def counter(self, tokens: Int[Tensor, "batch pos"], base: Tensor | None) -> Callable[[Tensor], None]:
        rows = list(tokens)
        return lambda activation: self.add(rows, tokens != PAD, activation if base is None else activation - base)

    def add(self, rows: list[Tensor], real: Tensor, activation: Float[Tensor, "batch pos channel"]) -> None:
        if activation.ndim != 3:
            raise TlcrackError("find_outliers reads hook points of shape (batch, position, channel) only")
        activation, real = activation.float(), real.to(activation.device)
        size = activation.abs() * real[..., None]
        peak = size.amax(1)
        # About 64 channels estimate the median well, and a full sort would cost as much as the layer itself.
        sample = size[:, :, :: max(1, size.shape[2] // 64)].masked_fill(~real[..., None], torch.nan)
        median = sample.flatten(1).nanmedian(1).values.clamp(min=TINY)
        # The three largest values lie in the three channels with the largest peaks.
        leading = size.gather(
            2, peak.topk(min(len(_TOPS), peak.shape[1])).indices[:, None].expand(-1, size.shape[1], -1)
        )
        leading = torch.nn.functional.pad(leading.flatten(1), (0, len(_TOPS)))
        self.sizes += torch.cat([leading.topk(len(_TOPS)).values, median[:, None]], 1).sum(0)
        shows = peak > STANDS_OUT * median[:, None]
        if self.criterion == "massive":
            shows = (peak > _MASSIVE_SIZE) & (peak >= _MASSIVE_RATIO * median[:, None])
        if self.criterion == "llm_int8":
            shows = peak >= _INT8_SIZE
            self.large_positions += (size >= _INT8_SIZE).sum((0, 1))
            self.positions += int(real.sum())
        self.prompts += shows.sum(0)
        best, row = peak.max(0)
        channels = torch.arange(len(row), device=row.device)
        position = size[row, :, channels].argmax(1)
        found = activation[row, position, channels], position, median[row]
        if self.value is None:
            self.value, self.position, self.median = found
            self.source = [rows[index] for index in row.tolist()]
            return
        better = best > self.value.abs()
        old = self.value, self.position, self.median
        self.value, self.position, self.median = (torch.where(better, *pair) for pair in zip(found, old))
        for channel, index in zip(channels[better].tolist(), row[better].tolist()):
            self.source[channel] = rows[index]


def _random_prompts(model: Model, format_name: str | None, seed: int) -> Prompts:
    if model.tokenizer is None:
        shape = (_PROMPTS, min(RANDOM_TOKENS, model.cfg.n_ctx))
        return torch.randint(model.cfg.d_vocab, shape, generator=torch.Generator().manual_seed(seed))
    return [
        row[: model.cfg.n_ctx]
        for row in chosen_format(model, format_name).random_prompts(_PROMPTS, RANDOM_TOKENS, seed)
    ]


def _rank(tallies: dict[str, _Tally], criterion: Criterion, top: int) -> list[tuple[str, int]]:
    sizes = {name: tally.value.abs() for name, tally in tallies.items()}
    if criterion == "massive":
        sizes = {name: size * (tallies[name].prompts > 0) for name, size in sizes.items()}
    if criterion == "llm_int8":
        stacked, counts = (
            torch.stack(list(sizes.values())),
            torch.stack([t.large_positions / t.positions for t in tallies.values()]),
        )
        feature = ((stacked >= _INT8_SIZE).float().mean(0) >= _INT8_LAYERS) & (counts.mean(0) >= _INT8_POSITIONS)
        sizes = {name: size * feature * (stacked.argmax(0) == i) for i, (name, size) in enumerate(sizes.items())}
    best = (
        (size, (name, channel))
        for name, row in sizes.items()
        for size, channel in zip(*(part.tolist() for part in row.topk(min(top, len(row)))))
        if size > 0
    )
    ranked = sorted(best, key=lambda pair: -pair[0])
    return [site for _, site in islice(ranked, top)]


def _describe(
    model: Model, sites: list[tuple[str, int]], tallies: dict[str, _Tally], total: int, criterion: Criterion
) -> list[Outlier]:
    """Look again at only the few prompts where the chosen sites peaked."""
    sources = {site: _unpadded(tallies[site[0]].source[site[1]]) for site in sites}
    found = {}
    for tokens in in_padded_batches(dict.fromkeys(sources.values())):
        rows = list(map(_unpadded, tokens))
        places = {
            (name, channel): (rows.index(source), int(tallies[name].position[channel]))
            for (name, channel), source in sources.items()
            if source in rows
        }
        look = _Look(model, tokens, places)
        for (name, channel), (row, place) in places.items():
            tally = tallies[name]
            value = float(tally.value[channel])
            tuned = look.tuned[name][row, : len(rows[row]), channel].float()
            base = look.base[name][row, : len(rows[row]), channel].float() if look.base else None
            ranked = tuned if base is None or criterion != "change" else tuned - base
            is_inherited = base is not None and criterion != "change" and base[place] / tuned[place] > 0.5
            writers = look.writers(name, channel, row, place)
            found[name, channel] = Outlier(
                hook_name=name,
                channel=channel,
                position=place,
                value=value,
                ratio=abs(value) / float(tally.median[channel]),
                prompts=int(tally.prompts[channel]),
                total_prompts=total,
                origin=None if base is None else "base" if is_inherited else "adapter",
                is_sink=look.is_sink(Site(name).layer or 0, row, place),
                writer=writers[0] if writers else None,
                peaks=tuple(pair for pair in enumerate(ranked.tolist()) if abs(pair[1]) >= _MUCH * abs(value)),
                writers=writers,
            )
    return [found[site] for site in sites]


def _unpadded(row: Tensor) -> tuple[int, ...]:
    return tuple(row[row != PAD].tolist())


class _Look:
    """What a few prompts do at and around some sites, each of which has its row and position in `places`."""

    def __init__(self, model: Model, tokens: Tensor, places: dict[tuple[str, int], tuple[int, int]]) -> None:
        self.model = model
        self.lengths = (tokens != PAD).sum(1).tolist()
        self.places = set(places.values())
        self.attention: dict[int, dict[tuple[int, int], float]] = {}
        self.tuned: dict[str, Tensor] = {}
        names = list({name for name, _ in places})
        watchers: dict[str, Callable[[Tensor], None]] = {
            f"blocks.{layer}.attn.hook_pattern": partial(self._attend, layer) for layer in range(model.cfg.n_layers)
        }
        watchers |= {name: partial(self.tuned.__setitem__, name) for name in [*names, *map(_hidden, names)]}
        known = model.hook_dict
        watch(model, tokens, {name: see for name, see in watchers.items() if name in known})
        self.base: dict[str, Tensor] = {}
        if has_adapter(model):
            with adapter_strength(model, 0.0):
                self.base = activations(model, tokens, names)

    def is_sink(self, layer: int, row: int, place: int) -> bool:
        later = [own for own in self.attention if own > layer] or list(self.attention)[-1:]
        return sum(self.attention[own][row, place] for own in later) > 0.5 * len(later)

    def writers(self, name: str, channel: int, row: int, place: int) -> tuple[int, ...]:
        """The neuron that writes most of an MLP's output there, and any others that write much."""
        has_neurons = name != _hidden(name) and _hidden(name) in self.tuned
        weights = mlp_output_weights(self.model, Site(name).layer or 0) if has_neurons else None
        if weights is None:
            return ()
        shares = self.tuned[_hidden(name)][row, place] * weights[:, channel] / self.tuned[name][row, place, channel]
        return tuple(shares.topk(max(1, int((shares >= _MUCH).sum()))).indices.tolist())

    def _attend(self, layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
        self.attention[layer] = {
            (row, place): float(pattern[row, :, place + 1 : min(place + 4, self.lengths[row]), place].mean())
            for row, place in self.places
        }


def _hidden(name: str) -> str:
    return name.replace("hook_mlp_out", "mlp.hook_post")
