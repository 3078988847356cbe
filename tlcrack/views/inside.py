"""Views of a model's activations on one text."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from matplotlib.colors import CenteredNorm, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tlcrack.core.display import cell, visible_token
from tlcrack.core.errors import TlcrackError
from tlcrack.core.sites import Site, SiteLike, one_site
from tlcrack.views.charts import NUMBER
from tlcrack.views.page import View, as_inner_html, chart, check_size, coloured, drawing, tag, widget

if TYPE_CHECKING:
    from torch import Tensor

    from tlcrack.engine.models.lens import Model
    from tlcrack.hooks import Hook
    from tlcrack.lens.prompts import Prompts

Sites = SiteLike | None
"""Of a list, the first is shown."""

_BYTES_A_VALUE = 6
_LOG_NOTE = "Red is negative and blue positive. Hover for sign(x)·log10(1 + |x|); · is a space."


def activations(
    model: "Model",
    text: "Prompts",
    site: Sites = None,
    *,
    layers: Sequence[int] | None = None,
    prompt_format: str | None = None,
) -> View:
    """Activations by token, layer and channel, opening on `site`, or else on the text's largest outlier."""
    run = _Run(model, text, site, prompt_format)
    site = run.site
    (first,) = run.read([site.hook_name])
    shown = [] if site.layer is None else range(model.cfg.n_layers) if layers is None else layers
    # circuitsvis opens on the first entry of each list.
    others = [site.hook_name.replace(f"blocks.{site.layer}.", f"blocks.{n}.") for n in shown if n != site.layer]
    channels = list(dict.fromkeys([run.channel_in(first), *range(first.shape[1])]))
    check_size(_BYTES_A_VALUE * first.numel() * (1 + len(others)), "pass fewer layers=[...], or a shorter text")
    by_layer = [layer[:, channels] for layer in (first, *run.read(others))]
    top = max(map(run.extent, by_layer))
    # circuitsvis colours each channel by its own extremes, so two empty tokens give every channel the same ones.
    ends = first.new_tensor([[-top], [top]]).expand(-1, len(channels))
    values = [_logged(layer.clamp(-top, top)) + _logged(ends) for layer in by_layer]
    browser = widget(
        "TextNeuronActivations",
        tokens=[*as_inner_html(run.words), "", ""],
        activations=[list(token) for token in zip(*values)],
        firstDimensionName="Hook point",
        secondDimensionName="Channel",
        firstDimensionLabels=[site.hook_name, *others],
        secondDimensionLabels=[str(index) for index in channels],
    )
    figure = _heatmap(run, first)
    return View(
        f"Activations at {site.hook_name}",
        [
            chart(figure),
            tag("h2", "Any layer and channel"),
            browser,
            tag("small", f"{_LOG_NOTE} All channels share one log scale, whose ends are ±{cell(top)}."),
        ],
        figure,
    )


def heatmap(
    model: "Model",
    text: "Prompts",
    site: Sites = None,
    *,
    scale: Literal["log", "linear"] = "log",
    prompt_format: str | None = None,
) -> View:
    """Token by channel at one hook point, on a signed log scale or a linear one."""
    if scale not in ("log", "linear"):
        raise TlcrackError(f"the scale {scale!r} is unknown: use log or linear")
    run = _Run(model, text, site, prompt_format)
    figure = _heatmap(run, run.read([run.site.hook_name])[0], scale)
    return View(f"Activations at {run.site.hook_name}", [chart(figure)], figure)


def channel(
    model: "Model", text: "Prompts", site: Sites = None, *, edit: "Hook | None" = None, prompt_format: str | None = None
) -> View:
    """Tokens coloured by one channel, without and with `edit`, which by default scales the site by 0.1."""
    run = _Run(model, text, site, prompt_format)
    compared = run.compared([run.site.hook_name], edit)
    index = run.channel_in(compared[0][1][0])
    sides = [(label, values[0, :, index]) for label, values in compared]
    top = max(0.01, *(math.log10(1 + run.extent(values)) for _, values in sides))
    parts = []
    for label, values in sides:
        heading = tag("h3", f"{label}: largest value {cell(float(values[run.peak(values)]))}")
        parts += [heading, coloured(run.words, _logged(values), top)]
    return View(f"Tokens coloured by {run.name_of(index)}", [*parts, tag("small", _LOG_NOTE)])


def attention(
    model: "Model",
    text: "Prompts",
    site: Sites = None,
    *,
    edit: "Hook | None" = None,
    layer: int | None = None,
    prompt_format: str | None = None,
) -> View:
    """Attention to the first token, without and with `edit`: in `layer`, or over all layers after the site's.

    For a head and no `layer`, it is that head's own pattern.
    """
    run = _Run(model, text, site, prompt_format)
    if layer is None and isinstance(run.site, Site) and run.site.channels and run.site.hook_name.endswith("hook_z"):
        return _heads(run, run.site, edit)
    last = model.cfg.n_layers - 1
    shown = range(min((run.site.layer or 0) + 1, last), last + 1) if layer is None else [layer]
    check_size(2 * _BYTES_A_VALUE * len(run.words) ** 2, "use a shorter text")
    labels, tokens = [visible_token(word) for word in run.words], as_inner_html(run.words)
    parts = [tag("p", "Each token is coloured by the share of its attention that goes to the first token.")]
    grids = [tag("h2", "The whole pattern: each row attends to the columns")]
    for label, layers in run.compared([f"blocks.{n}.attn.hook_pattern" for n in shown], edit):
        pattern = layers.mean(0)
        share = f": {float(pattern[1:, 0].mean()):.0%} on average" if len(pattern) > 1 else ""
        coloured = widget("ColoredTokens", tokens=tokens, values=_rounded(pattern[:, 0]), minValue=0, maxValue=1)
        parts += [tag("h3", label + share), coloured]
        grids += [tag("h3", label), widget("AttentionPattern", tokens=labels, attention=_rounded(pattern))]
    where = f"layer {shown[0]}" if len(shown) == 1 else f"layers {shown[0]} to {shown[-1]}"
    return View(f"Attention to the sink, over all heads of {where}", parts + grids)


def unit(model: "Model", site: Site, texts: "Prompts", *, top: int = 10, prompt_format: str | None = None) -> View:
    """One unit of `tlcrack.lora(model)`: the tokens that it writes, and the texts on which it is largest."""
    from tlcrack.lens.lora import lora

    units = lora(model)
    examples = units.examples(site, texts, top, prompt_format)
    parts = []
    for sign, name in ((1, "positive"), (-1, "negative")):
        if written := units.writes(site, sign=sign):
            parts += [tag("h3", f"Where it is {name}, it writes"), tag("pre", " ".join(map(visible_token, written)))]
    parts = parts or [tag("p", "It changes a query or a key, and so writes no token.")]
    parts.append(tag("h2", "The texts on which it is largest"))
    scale = max((abs(example.peak) for example in examples), default=0) or 1
    for example in examples:
        heading = f"Text {example.index}: {cell(example.peak)} at {visible_token(example.tokens[example.position])}"
        parts += [tag("h3", heading), coloured(example.tokens, [round(value, 3) for value in example.values], scale)]
    return View(str(site), [*parts, tag("small", "Red is negative and blue positive; · is a space.")])


def _heads(run: _Run, site: Site, edit: "Hook | None") -> View:
    from tlcrack.engine.passes.anatomy import activations
    from tlcrack.engine.passes.plans import padded

    check_size(2 * _BYTES_A_VALUE * len(site.channels) * len(run.words) ** 2, "use a shorter text")
    run.read([site.hook_name])
    name = f"blocks.{site.layer}.attn.hook_pattern"
    labels = list(map(visible_token, run.words))
    parts = [tag("p", "Each row attends to the columns.")]
    for suffix, hooks in [("", []), *[(", edited", [edit])] * (edit is not None)]:
        with run.model.hooks(fwd_hooks=hooks):
            patterns = activations(run.model, padded([run.tokens]), [name])[name][0].float().cpu()
        for head in site.channels:
            parts.append(tag("h3", f"Head {head}{suffix}"))
            parts.append(widget("AttentionPattern", tokens=labels, attention=_rounded(patterns[head])))
    return View(f"Attention in layer {site.layer}", parts)


class _Run:
    """The model is imported here and not above, so that a report is drawn without torch."""

    def __init__(self, model: "Model", text: "Prompts", site: Sites, format_name: str | None) -> None:
        from tlcrack.engine.models.registry import any_format
        from tlcrack.lens.outliers import find_outliers
        from tlcrack.lens.prompts import token_rows

        rows = list(token_rows(model, text, format_name))
        if len(rows) > 1:
            raise TlcrackError(f"a view shows one prompt, and was given {len(rows)}")
        self.model = model
        (self.tokens,) = rows
        self.words = [any_format(model).decode([token]) for token in self.tokens]
        first = site[0] if isinstance(site, list | tuple) and site else site
        self.site = one_site(first) if first else find_outliers(model, [self.tokens], top=1)[0]

    def channel_in(self, values: "Tensor") -> int:
        """Of the site's channels, the one that is largest on this prompt."""
        peaks = values.abs().amax(0)
        own = self.site.channels if isinstance(self.site, Site) else ()
        return max(own or range(len(peaks)), key=lambda index: float(peaks[index]))

    def peak(self, values: "Tensor") -> int:
        """The position of the largest value. A direction's first token is left out: as a sink, it dwarfs the rest."""
        first = int(not isinstance(self.site, Site) and len(values) > 1)
        return first + int(values[first:].abs().reshape(len(values) - first, -1).amax(1).argmax())

    def extent(self, values: "Tensor") -> float:
        """Where the colours end."""
        return float(values[self.peak(values)].abs().max())

    def name_of(self, index: int) -> str:
        return str(Site(self.site.hook_name, index) if isinstance(self.site, Site) else self.site)

    def read(self, names: Sequence[str]) -> "list[Tensor]":
        """`(position, channel)` for each name. A head counts as one channel, by its norm; a pattern is a mean."""
        from tlcrack.engine.passes import anatomy
        from tlcrack.engine.passes.plans import padded
        from tlcrack.hooks import check_site, values_at

        seen = anatomy.activations(self.model, padded([self.tokens]), names) if names else {}
        if self.site.hook_name in seen:
            check_site(self.site, seen[self.site.hook_name])
            if not isinstance(self.site, Site):
                seen = {name: values_at(self.site, x).view(*x.shape[:2], -1) for name, x in seen.items()}
        values = [(name, seen[name][0].float().cpu().nan_to_num()) for name in names]
        return [x.mean(0) if name.endswith("pattern") else x.norm(dim=-1) if x.ndim == 3 else x for name, x in values]

    def compared(self, names: Sequence[str], edit: "Hook | None") -> "list[tuple[str, Tensor]]":
        """What `read` gives, stacked, without and with the edit."""
        import torch

        from tlcrack.hooks import scale

        plain, edit = torch.stack(self.read(names)), edit or scale(self.site, 0.1)
        with self.model.hooks(fwd_hooks=[edit]):
            return [
                ("Unedited", plain),
                (f"Edited ({getattr(edit[1], 'name', edit[0])})", torch.stack(self.read(names))),
            ]


def _heatmap(run: _Run, values: "Tensor", scale: str = "log") -> Figure:
    top = max(1.0, run.extent(values))
    index = run.channel_in(values)
    row = run.peak(values[:, index])
    step = -(-len(values) // 40)
    is_log = scale == "log"
    with drawing(8, 1.6 + 0.22 * len(values) / step) as figure:
        axes = figure.subplots()
        norm = SymLogNorm(1, vmin=-top, vmax=top) if is_log else CenteredNorm(halfrange=run.extent(values) or 1)
        image = axes.imshow(values.numpy(), aspect="auto", cmap="RdBu", norm=norm, interpolation="nearest")
        axes.plot(index, row, "o", markersize=14, markerfacecolor="none", color="black", clip_on=False)
        axes.set_yticks(range(0, len(values), step), [visible_token(word)[:32] for word in run.words[::step]])
        title = f"Circled: {run.name_of(index)} = {cell(float(values[row, index]))}"
        axes.set(xlabel="channel", ylabel="token", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        ticks = [sign * 10.0**power for power in range(0, len(str(int(top))), 1 + (top > 999)) for sign in (-1, 1)]
        label = "activation (signed log)" if is_log else "activation"
        figure.colorbar(image, label=label, format=NUMBER, ticks=ticks if is_log else None)
    return figure


def _logged(values: "Tensor") -> Any:
    return _rounded(values.sign() * (1 + values.abs()).log10())


def _rounded(values: "Tensor") -> Any:
    return values.double().round(decimals=2).tolist()
