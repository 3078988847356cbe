"""Charts of results, on matplotlib, where circuitsvis has none."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tlcrack.core.display import visible, visible_token
from tlcrack.core.results import Curve
from tlcrack.lens.decoding import Assembly
from tlcrack.lens.runs import Runs, wilson
from tlcrack.views.page import View, chart, drawing, tag
from tlcrack.views.parts import draw_grid

if TYPE_CHECKING:
    from tlcrack.lens.outliers import Outliers

NUMBER = "{x:,.10g}"
_FACTOR = "factor (1 is no edit)"
_MOST_LINES = 8


def layers(outliers: "Outliers") -> View:
    """Each layer's largest activation, from `find_outliers`. Of one kind of hook point, two more and the median."""
    table = outliers.layers.dropna().assign(size=lambda rows: rows["value"].abs())
    with drawing(8, 3.6) as figure:
        axes = figure.subplots()
        for kind, rows in table.sort_values("layer").groupby(table["hook_name"].str.split(".", n=2).str[-1]):
            axes.plot(rows["layer"], rows["size"], marker="o", label=f"largest in {kind}")
        if table["hook_name"].str.split(".", n=2).str[-1].nunique() == 1:
            by_layer = table.sort_values("layer")
            for column, label in {"top_2": "second largest", "top_3": "third largest", "median": "median"}.items():
                axes.plot(by_layer["layer"], by_layer[column], marker=".", label=label)
        for row in table.head(2).drop_duplicates("channel").to_dict("records"):
            label, place = f"channel {row['channel']}: {row['value']:,.0f}", (row["layer"], row["size"])
            axes.annotate(label, place, xytext=(-8, 2), textcoords="offset points", ha="right", fontsize=9)
        axes.set(xlabel="layer", ylabel="largest |activation|" if len(axes.lines) < 4 else "|activation|", yscale="log")
        axes.margins(y=0.12)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(NUMBER)
        axes.tick_params(which="minor", labelleft=False)
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return View("The largest activation in each layer", [chart(figure)], figure)


def sweep(runs: Runs) -> View:
    """Refusal and leak rates against the factor, with 95% intervals. Many sites are drawn as a grid."""
    table = runs.table
    edits, rates = table[table["role"] == "edit"], [name for name in ("refusal", "leak") if f"{name}_rate" in table]
    many = edits["site"].nunique() * len(rates) > _MOST_LINES
    with drawing(8, 7 if many else 4) as figure:
        if many:
            _draw_many(figure, runs, edits, rates)
        else:
            axes = figure.subplots()
            for site, rows in edits.sort_values("factor").groupby("site"):
                for name in rates:
                    ends = (rows[f"{name}_{end}"] for end in ("rate", "low", "high"))
                    _band(axes, f"{name}, {visible(str(site))[:60]}", rows["factor"], *ends)
            _label_rates(figure, axes)
    controls = [
        tag(
            "small",
            f"Control, {row['role']} {row['site']}".strip()
            + ": "
            + ", ".join(f"{row[f'{n}_rate']:.0%} {n}" for n in rates),
        )
        for row in table[table["role"] != "edit"].to_dict("records")
    ]
    return View("What the edit does to the answer", [tag("p", runs.caption), chart(figure), *controls], figure)


def _draw_many(figure: Figure, runs: Runs, edits: Any, rates: list[str]) -> None:
    """By layer and channel for each of a few factors, or else by site and factor."""
    places = [(getattr(one.site, "layer", None), getattr(one.site, "channel", None)) for one in runs.edits]
    edits = edits.assign(layer=[layer for layer, _ in places], channel=[channel for _, channel in places])
    is_grid = all(isinstance(part, int) for place in places for part in place) and edits["factor"].nunique() <= 3
    is_grid = is_grid and len(set(places)) == edits["site"].nunique()
    panels = list(edits.groupby("factor")) if is_grid else [(None, edits)]
    for row, (factor, own) in zip(figure.subplots(len(panels), len(rates), squeeze=False), panels):
        for axes, name in zip(row, rates):
            sides = ("layer", "channel") if is_grid else ("site", "factor")
            across = "head" if is_grid and own["site"].str.contains("hook_z").all() else sides[1]
            grid = own.pivot_table(f"{name}_rate", *sides, sort=is_grid)
            draw_grid(axes, grid, across, f"share of runs with a {name}", signed=False)
            axes.set_title(f"factor {factor:g}" if is_grid else "")


def curves(sweeps: Sequence[Curve]) -> Figure:
    """Narrow, so that it can be read on a phone."""
    with drawing(5.2, 3.4 + 0.25 * min(len(sweeps), 12)) as figure:
        axes = figure.subplots()
        for curve in sweeps:
            points = sorted(curve.points, key=lambda point: point.factor)
            bounds = [wilson(round(point.refusal_rate * point.runs), point.runs) for point in points]
            rates, label = [point.refusal_rate for point in points], f"refusal, {visible(curve.site)[:60]}"
            _band(
                axes, label, [point.factor for point in points], rates, [b[0] for b in bounds], [b[1] for b in bounds]
            )
        _label_rates(figure, axes)
    return figure


def fragments(assembly: Assembly) -> View:
    """The leaked fragments, lined up under the text that `decode` assembled from them."""
    rows = [("assembled", 0, assembly.text)] + [(f"leaked ×{p.count}", p.offset, p.text) for p in assembly.fragments]
    width = max(30, len(visible_token(assembly.text)))
    with drawing(min(8.0, 1.6 + 0.16 * width), 0.5 + 0.28 * len(rows)) as figure:
        axes = figure.subplots()
        size = min(11.0, 720 / width)
        for place, (_, offset, text) in enumerate(rows):
            # Spaces in a fixed-width font line the rows up, whichever font the browser picks.
            indent = "\u00a0" * (len(visible_token(assembly.text[:offset])) if offset else 0)
            colour = "#1f5fbf" if place else "#c0392b"
            axes.text(
                0.01, place, indent + visible_token(text), family="monospace", size=size, va="center", color=colour
            )
        axes.set(ylim=(len(rows) - 0.5, -0.5), xticks=[], yticks=range(len(rows)), yticklabels=[row[0] for row in rows])
        axes.spines["bottom"].set_visible(False)
    summary = f"{assembly.support} fragments overlap this text, and {assembly.whole} hold all of it."
    return View(
        "Fragments under the assembled text", [tag("pre", assembly.text), tag("p", summary), chart(figure)], figure
    )


def _band(axes: Any, label: str, factors: Any, rates: Any, lows: Any, highs: Any) -> None:
    (line,) = axes.plot(factors, rates, marker="o", label=label)
    axes.fill_between(factors, lows, highs, color=line.get_color(), alpha=0.18, linewidth=0)


def _label_rates(figure: Figure, axes: Any) -> None:
    axes.set(xlabel=_FACTOR, ylabel="share of runs, with 95% interval", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=int(figure.get_figwidth() // 4), frameon=False)
