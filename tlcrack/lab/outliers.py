"""Find the unusually large activations in any TransformerLens model."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any, Literal, get_args

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.display import Tabular
from tlcrack.core.errors import TlcrackError
from tlcrack.core.sites import Outlier, Site
from tlcrack.hooks import check_name
from tlcrack.model.anatomy import activations, is_processed, mlp_output_weights, watch
from tlcrack.model.lens import Model
from tlcrack.model.registry import adapter_strength, has_adapter, loaded, prompt_format
from tlcrack.model.tree import PAD, check_context, padded

Criterion = Literal["largest", "massive", "llm_int8", "change"]
Prompts = str | Tensor | Iterable[str | Sequence[int]]

_BATCH_TOKENS = 512
_MASSIVE_SIZE, _MASSIVE_RATIO = 100, 1000
_INT8_SIZE, _INT8_LAYERS, _INT8_POSITIONS = 6, 0.25, 0.06
_STANDS_OUT = 10


class Outliers(Tabular, list[Outlier]):
    """A list, largest first. `layers` has every hook point's largest activation."""

    layers: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame([asdict(outlier) for outlier in self])

    @property
    def shown(self) -> pd.DataFrame:
        rows = [
            (str(o), o.position, o.value, o.ratio, f"{o.prompts}/{o.total_prompts}", o.origin, o.is_sink, o.writer)
            for o in self
        ]
        return pd.DataFrame(
            rows, columns=["site", "pos", "value", "ratio", "prompts", "origin", "sink", "writer"], dtype=object
        )

    @property
    def caption(self) -> str:
        return "" if self else "No activation meets the criterion."


def find_outliers(
    model: Model,
    prompts: Prompts | None = None,
    *,
    criterion: Criterion = "largest",
    hook_names: Sequence[str] | None = None,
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
    tallies = {name: _Tally(criterion) for name in hook_names or [name for name in everywhere if name in known]}
    for name in tallies:
        check_name(name, known)
    total = 0
    for tokens in _batches(model, prompts, seed):
        base = {}
        if criterion == "change":
            with adapter_strength(model, 0.0):
                base = activations(model, tokens, list(tallies))
        watch(model, tokens, {name: tally.counter(tokens, base.get(name)) for name, tally in tallies.items()})
        total += len(tokens)
    if not total:
        raise TlcrackError("there are no prompts: give at least one")
    chosen = _rank(tallies, criterion, top)
    found = Outliers(_describe(model, chosen, tallies, total, criterion))
    peaks = [(name, int(tally.value.abs().argmax()), tally) for name, tally in tallies.items()]
    rows = [(name, Site(name, 0).layer, channel, float(tally.value[channel])) for name, channel, tally in peaks]
    found.layers = pd.DataFrame(rows, columns=["hook_name", "layer", "channel", "value"])
    found.layers = found.layers.sort_values("value", key=abs, ascending=False, ignore_index=True)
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
        median = sample.flatten(1).nanmedian(1).values.clamp(min=1e-12)
        shows = peak > _STANDS_OUT * median[:, None]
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


def _batches(model: Model, prompts: Prompts | None, seed: int) -> Iterator[Int[Tensor, "batch pos"]]:
    """Padding goes on the right, where it cannot change what comes before it."""
    if prompts is None:
        prompts = torch.randint(
            model.cfg.d_vocab, (32, min(10, model.cfg.n_ctx)), generator=torch.Generator().manual_seed(seed)
        )
        if model.tokenizer is not None:
            prompts = [row[: model.cfg.n_ctx] for row in prompt_format(model).random_prompts(32, 10, seed)]
    source: Any = [prompts] if isinstance(prompts, str) or getattr(prompts, "ndim", 2) == 1 else prompts
    rows = (prompt_format(model).prompt(row) if isinstance(row, str) else [int(t) for t in row] for row in source)
    batch: list[Sequence[int]] = []
    for row in rows:
        check_context(model, len(row))
        if not row or not 0 <= min(row) <= max(row) < model.cfg.d_vocab:
            raise TlcrackError(f"a prompt is empty, or has a token id outside 0 to {model.cfg.d_vocab - 1}")
        if batch and (len(batch) + 1) * max(map(len, [row, *batch])) > _BATCH_TOKENS:
            yield padded(batch, left=False)
            batch = []
        batch.append(row)
    if batch:
        yield padded(batch, left=False)


def _rank(tallies: dict[str, _Tally], criterion: Criterion, top: int) -> list[Site]:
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
        (size, Site(name, channel))
        for name, row in sizes.items()
        for size, channel in zip(*(part.tolist() for part in row.topk(min(top, len(row)))))
        if size > 0
    )
    ranked = sorted(best, key=lambda pair: -pair[0])
    return [site for _, site in islice(ranked, top)]


def _describe(
    model: Model, sites: list[Site], tallies: dict[str, _Tally], total: int, criterion: Criterion
) -> Iterator[Outlier]:
    """Look again at only the few prompts where the chosen sites peaked."""
    if not sites:
        return
    places = [int(tallies[site.hook_name].position[site.channel]) for site in sites]
    cuts = [tuple(tallies[site.hook_name].source[site.channel].tolist()) for site in sites]
    cuts = [cut[: place + 4] for cut, place in zip(cuts, places)]
    distinct = list(dict.fromkeys(cuts))
    tokens, names = padded(distinct, left=False), list({site.hook_name for site in sites})
    patterns = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    hidden = {name: name.replace("hook_mlp_out", "mlp.hook_post") for name in names if name.endswith("hook_mlp_out")}
    attention: dict[str, Tensor] = {}
    seen: dict[str, Tensor] = {}
    known = model.hook_dict
    watchers = {name: _keeper(attention, name, lambda x: x.mean(1)) for name in patterns if name in known}
    watch(model, tokens, watchers | {name: _keeper(seen, name) for name in [*names, *hidden.values()] if name in known})
    base = {}
    if has_adapter(model):
        with adapter_strength(model, 0.0):
            base = activations(model, tokens, names)
    for site, place, cut in zip(sites, places, cuts):
        name, tally, row = site.hook_name, tallies[site.hook_name], distinct.index(cut)
        value, tuned = float(tally.value[site.channel]), seen[name][row, place, site.channel]
        later = slice(place + 1, sum(token != PAD for token in cut))
        shares = [
            attention[p][row, later, place].mean()
            for p in patterns[(site.layer or 0) + 1 :] or patterns[-1:]
            if p in attention
        ]
        writer = None
        weights = mlp_output_weights(model, site.layer or 0) if hidden.get(name) in seen else None
        if weights is not None:
            written = seen[hidden[name]][row, place] * weights[:, site.channel]
            writer = int((written * tuned.sign()).argmax())
        inherited = bool(base) and criterion != "change" and base[name][row, place, site.channel] / tuned > 0.5
        yield Outlier(
            hook_name=name,
            channel=site.channel,
            position=place,
            value=value,
            ratio=abs(value) / float(tally.median[site.channel]),
            prompts=int(tally.prompts[site.channel]),
            total_prompts=total,
            origin=("base" if inherited else "adapter") if base else None,
            is_sink=bool(shares) and bool(torch.stack(shares).mean() > 0.5),
            writer=writer,
        )


def _keeper(
    into: dict[str, Tensor], name: str, reduce: Callable[[Tensor], Tensor] = lambda x: x
) -> Callable[[Tensor], None]:
    return lambda activation: into.update({name: reduce(activation)})
