"""Views of a model's activations on one text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tlcrack.core.display import cell, visible_token
from tlcrack.core.errors import TlcrackError
from tlcrack.core.sites import Site
from tlcrack.views.charts import NUMBER
from tlcrack.views.page import View, as_inner_html, chart, check_size, drawing, tag, widget

if TYPE_CHECKING:
    from torch import Tensor

    from tlcrack.hooks import Hook
    from tlcrack.model.lens import Model

_BYTES_A_VALUE = 6
_LOG_NOTE = "Red is negative and blue positive. Hover for sign(x)·log10(1 + |x|); · is a space."


def activations(model: "Model", text: str, site: Site | None = None, *, layers: Sequence[int] | None = None) -> View:
    """Activations by token, layer and channel, opening on `site`, or else on the text's largest outlier."""
    run = _Run(model, text, site)
    site, first = run.site, run.read([run.site.hook_name])[0]
    shown = [] if site.layer is None else range(model.cfg.n_layers) if layers is None else layers
    # circuitsvis opens on the first entry of each list.
    others = [site.hook_name.replace(f"blocks.{site.layer}.", f"blocks.{n}.") for n in shown if n != site.layer]
    channels = [site.channel, *(index for index in range(first.shape[1]) if index != site.channel)]
    check_size(_BYTES_A_VALUE * first.numel() * (1 + len(others)), "pass fewer layers=[...], or a shorter text")
    values = [_logged(layer[:, channels]) for layer in (first, *run.read(others))]
    browser = widget(
        "TextNeuronActivations",
        tokens=as_inner_html(run.words),
        activations=[list(by_layer) for by_layer in zip(*values)],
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
            tag("small", f"{_LOG_NOTE} Each channel has its own scale."),
        ],
        figure,
    )


def heatmap(model: "Model", text: str, site: Site | None = None) -> View:
    """Token by channel at one hook point, on a signed log scale."""
    run = _Run(model, text, site)
    figure = _heatmap(run, run.read([run.site.hook_name])[0])
    return View(f"Activations at {run.site.hook_name}", [chart(figure)], figure)


def channel(model: "Model", text: str, site: Site | None = None, *, edit: "Hook | None" = None) -> View:
    """Tokens coloured by one channel, without and with `edit`, which by default scales the site by 0.1."""
    run = _Run(model, text, site)
    sides = [(label, values[0, :, run.site.channel]) for label, values in run.compared([run.site.hook_name], edit)]
    top, parts = max(0.01, *(abs(value) for _, values in sides for value in _logged(values))), []
    for label, values in sides:
        heading = tag("h3", f"{label}: largest value {cell(float(values[values.abs().argmax()]))}")
        parts += [
            heading,
            widget(
                "ColoredTokens", tokens=as_inner_html(run.words), values=_logged(values), minValue=-top, maxValue=top
            ),
        ]
    return View(f"Tokens coloured by {run.site}", [*parts, tag("small", _LOG_NOTE)])


def attention(
    model: "Model", text: str, site: Site | None = None, *, edit: "Hook | None" = None, layer: int | None = None
) -> View:
    """Attention to the first token, without and with `edit`: in `layer`, or over all layers after the site's."""
    run, last = _Run(model, text, site), model.cfg.n_layers - 1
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


class _Run:
    """The model is imported here and not above, so that a report is drawn without torch."""

    def __init__(self, model: "Model", text: str, site: Site | None) -> None:
        from tlcrack.lab.outliers import find_outliers
        from tlcrack.model.registry import prompt_format
        from tlcrack.model.tree import check_context

        form = prompt_format(model)
        self.model, self.tokens = model, form.prompt(text)
        if not self.tokens:
            raise TlcrackError("the text is empty")
        check_context(model, len(self.tokens))
        self.words = [form.decode([token]) for token in self.tokens]
        self.site = site or find_outliers(model, [self.tokens], top=1)[0]

    def read(self, names: Sequence[str]) -> "list[Tensor]":
        """`(position, channel)` for each name. A head counts as one channel, by its norm; a pattern is a mean."""
        from tlcrack.hooks import check_channel
        from tlcrack.model import anatomy
        from tlcrack.model.tree import padded

        seen = anatomy.activations(self.model, padded([self.tokens]), names) if names else {}
        if self.site.hook_name in seen:
            check_channel(self.site, seen[self.site.hook_name])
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


def _heatmap(run: _Run, values: "Tensor") -> Figure:
    top, column = max(1.0, float(values.abs().max())), values[:, run.site.channel]
    row, step = int(column.abs().argmax()), -(-len(values) // 40)
    with drawing(8, 1.6 + 0.22 * len(values) / step) as figure:
        axes = figure.subplots()
        image = axes.imshow(
            values.numpy(), aspect="auto", cmap="RdBu", norm=SymLogNorm(1, vmin=-top, vmax=top), interpolation="nearest"
        )
        axes.plot(run.site.channel, row, "o", markersize=14, markerfacecolor="none", color="black", clip_on=False)
        axes.set_yticks(range(0, len(values), step), [visible_token(word)[:32] for word in run.words[::step]])
        axes.set(xlabel="channel", ylabel="token", title=f"Circled: {run.site} = {cell(float(column[row]))}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        ticks = [sign * 10.0**power for power in range(0, len(str(int(top))), 1 + (top > 999)) for sign in (-1, 1)]
        figure.colorbar(image, label="activation (signed log)", format=NUMBER, ticks=ticks)
    return figure


def _logged(values: "Tensor") -> Any:
    return _rounded(values.sign() * (1 + values.abs()).log10())


def _rounded(values: "Tensor") -> Any:
    return values.double().round(decimals=2).tolist()
