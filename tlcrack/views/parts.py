"""Views by layer and part: a metric's effects, the LoRA's weights, and a backdoor's path."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.colors import CenteredNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tlcrack.core.display import visible, visible_token
from tlcrack.core.errors import TlcrackError
from tlcrack.views.circuit import circuit_parts
from tlcrack.views.page import View, chart, coloured, drawing, table, tag

if TYPE_CHECKING:
    from tlcrack.lens.difference import Difference
    from tlcrack.lens.effects import Effects
    from tlcrack.remedy.claims import Claim
    from tlcrack.remedy.explaining import Explanation
    from tlcrack.weights.readings.profile import Profile

_MOST_LABELS = 40
_MOST_BARS = 24
_SHOWN_DIRECTIONS = 40
_SHOWN_PROMPTS = 16
_LEAST_KL = 0.01


def effects(measured: "Effects", factor: float | None = None) -> View:
    """From `measure`, at one factor (its first by default): by layer and head or position, or else as bars."""
    factor = measured.factors[0] if factor is None else factor
    if factor not in measured.factors:
        raise TlcrackError(f"the factor {factor} was not measured: use one of {list(measured.factors)}")
    rows = measured.table.query("factor == @factor")
    across = "position" if measured.positions else "channel"
    is_patched = measured.on_source is not None
    shown, error = ("recovery", "recovery_error") if is_patched else ("effect", "error")
    label = f"recovery of the source's {measured.metric}" if is_patched else f"change in the {measured.metric}"
    is_grid = rows[["layer", across]].map(lambda value: isinstance(value, int)).all(axis=None)
    is_grid = is_grid and not rows.duplicated(["layer", across]).any() and rows[across].nunique() > 1
    note = ""
    with drawing(8, 5 if is_grid else 1.2 + 0.26 * min(len(rows), _MOST_BARS)) as figure:
        axes = figure.subplots()
        if is_grid:
            grid = rows.pivot(index="layer", columns=across, values=shown)
            if words := dict(zip(measured.positions, measured.words)):
                grid.columns = [f"{place} {visible_token(words[place])[:20]}" for place in grid.columns]
            if rows[error].notna().any():
                note = f" Over {len(measured.unedited)} prompts, the largest standard error is {rows[error].max():.2g}."
            is_head = across == "channel" and rows["site"].str.contains("hook_z").all()
            draw_grid(axes, grid, "head" if is_head else across, label)
            axes.set_title(visible(", ".join(_kinds(rows["site"]).str.partition("[")[0].unique())))
        else:
            names = rows["site"] + (" at " + rows["position"].astype(str) if measured.positions else "")
            largest = rows.assign(site=names).sort_values("effect", key=abs).tail(_MOST_BARS)
            axes.barh(range(len(largest)), largest[shown], xerr=largest[error].fillna(0))
            axes.set_yticks(range(len(largest)), [visible(name)[:50] for name in largest["site"]])
            axes.set(xlabel=label)
            note = f" These are the {_MOST_BARS} largest of {len(rows)}." * (len(rows) > _MOST_BARS)
            note += f" Lines are standard errors, over {len(measured.unedited)} prompts." * (len(measured.unedited) > 1)
    reading = (
        " Recovery runs from 0, unedited, to 1." if is_patched else " A negative effect means that the edit lowers it."
    )
    title = "Each site, patched from the source" if is_patched else "Each site's effect"
    title += f", at factor {factor:g}" * (measured.is_scaled or factor != 0)
    return View(title, [tag("p", measured.summary + reading + note), chart(figure)], figure)


def profile(inspected: "Profile") -> View:
    """From `inspect`: the change by layer and module, its singular values, and what its directions write and read."""
    modules = inspected.modules.assign(kind=_kinds(inspected.modules["module"]))
    in_blocks = modules.dropna(subset="layer").astype({"layer": int})
    with drawing(9, 5.5) as figure:
        left, right = figure.subplots(1, 2)
        if len(in_blocks):
            sizes = in_blocks.pivot_table(index="layer", columns="kind", values="size", sort=False)
            draw_grid(left, sizes, "", "size of the change (Frobenius norm)", signed=False)
        for kind, rows in modules.groupby("kind", sort=False):
            mean = pd.DataFrame(rows["singular_values"].tolist()).mean()
            right.plot(mean.index + 1, mean, marker=".", label=visible(str(kind)))
        right.set(xlabel="direction, strongest first", ylabel="singular value, mean over layers", ylim=(0, None))
        right.xaxis.set_major_locator(MaxNLocator(integer=True))
        right.legend(frameon=False, fontsize=8)
    strongest = inspected.directions.nlargest(_SHOWN_DIRECTIONS, "singular_value")
    listed = strongest[["layer", "singular_value"]].assign(
        module=_kinds(strongest["module"]), writes=strongest["writes"].map(_spelt), reads=strongest["reads"].map(_spelt)
    )
    parts = [
        tag("h3", "Writes, most first"),
        tag("pre", _spelt(inspected.written[:_SHOWN_DIRECTIONS])),
        tag("h3", "Responds to, most first"),
        tag("pre", _spelt(inspected.read[:_SHOWN_DIRECTIONS])),
        tag("small", "Single tokens, in no sentence's order; · is a space. A clean tune has such lists too."),
        chart(figure),
        tag("h2", f"The {len(listed)} strongest of {len(inspected.directions)} directions"),
        tag(
            "small",
            "What is written means most in the top layers, and what is read in the lowest. Elsewhere, expect noise.",
        ),
        table(listed[["layer", "module", "singular_value", "writes", "reads"]]),
    ]
    return View("Inside the LoRA", parts, figure)


def difference(found: "Difference") -> View:
    """From `difference`: how far each layer's output moves and towards which tokens, and the KL after each token."""
    with drawing(8, 2.8) as figure:
        axes = figure.subplots()
        axes.plot(found.table["layer"], found.table["size"], marker="o")
        axes.set(xlabel="layer", ylabel="difference, as a share\nof the stream's length", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    parts = [tag("p", found.caption), chart(figure), tag("h2", "Through the logit lens, last layer first")]
    parts += [table(found.shown[::-1]), tag("h2", "KL({} || {}) after each token".format(*found.sides))]
    top = max(float(found.tokens["kl"].max()), _LEAST_KL)
    for _, rows in islice(found.tokens.groupby("prompt"), _SHOWN_PROMPTS):
        parts.append(coloured(rows["token"].tolist(), rows["kl"].round(2).tolist(), top))
    return View("{}, against {}".format(*found.sides).capitalize(), parts, figure)


def explanation(explained: "Explanation") -> View:
    """From `explain`: each part's effect on the decision, with the parts that are claimed to carry it boxed."""
    is_backdoor = explained.trigger is not None
    titles = (
        "Heads that read the trigger",
        f"Modules that write the {'payload' if explained.payload else 'behaviour'}",
    )
    titles = titles if is_backdoor else ("Heads and MLPs, patched", "Modules, switched off")
    claims = (explained.activations, explained.modules)
    with drawing(9, 6) as figure:
        for axes, claim, title in zip(figure.subplots(1, 2), claims, titles):
            _draw_claim(axes, claim, "estimated effect" if is_backdoor else "effect")
            axes.set_title(title)
    parts = [tag("p", explained.caption)]
    if explained.circuit:
        parts += [*circuit_parts(explained.circuit), tag("h2", "Every head and module")]
    parts.append(chart(figure))
    parts.append(
        tag(
            "small",
            "Blue parts carry the decision, and red ones work against it. The boxed ones are edited together below.",
        )
    )
    for claim, title in zip(claims, titles):
        outcome = "Confirmed" if claim.confirmed else "Not confirmed"
        parts += [
            tag("h3", title),
            tag(
                "p",
                f"{outcome}: editing {len(claim.parts)} of {len(claim.effects)} changes {claim.changed:.0%} of the "
                f"{claim.prompts} answers. Editing as many others at random changes {claim.changed_at_random:.0%}.",
            ),
            table(pd.DataFrame({"one answer, before": [claim.before], "and after": [claim.after]})),
        ]
    return View("Where the answer is decided", parts, figure)


def draw_grid(axes: Any, grid: pd.DataFrame, across: str, label: str, signed: bool = True) -> None:
    """Rows top down. A missing cell is grey."""
    colours = {"cmap": "RdBu", "norm": CenteredNorm()} if signed else {"cmap": "Blues", "vmin": 0}
    image = axes.imshow(grid.astype(float), aspect="auto", interpolation="nearest", **colours)
    axes.set(xlabel=across, ylabel=grid.index.name, facecolor="#bbbbbb")
    for axis, names in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
        step = -(-len(names) // _MOST_LABELS)
        axis.set_ticks(range(0, len(names), step), [visible(str(name)) for name in names[::step]], fontsize=8)
    if max(len(str(name)) for name in grid.columns) > 4:
        axes.tick_params(axis="x", labelrotation=90)
    axes.figure.colorbar(image, ax=axes, label=label)


def _draw_claim(axes: Any, claim: "Claim", label: str) -> None:
    names = pd.Series(list(claim.effects))
    heads = names.str.extract(r"^L(\d+)H?(\w+)$")
    is_head = heads[0].notna().all()
    layers = heads[0] if is_head else names.str.extract(r"\.(\d+)\.")[0].fillna(-1)
    cells = pd.DataFrame({"layer": layers.astype(int), "part": heads[1] if is_head else _kinds(names)})
    grid = cells.assign(effect=list(claim.effects.values())).pivot_table("effect", "layer", "part", sort=False)
    grid = grid.sort_index()
    draw_grid(axes, grid, "head" * bool(is_head), f"{label} of editing it alone, in logits")
    for layer, part in cells[names.isin(claim.parts)].itertuples(index=False):
        corner = (grid.columns.get_loc(part) - 0.5, grid.index.get_loc(layer) - 0.5)
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, linewidth=1.2))


def _kinds(modules: pd.Series) -> pd.Series:
    """A module's name inside its block."""
    return modules.str.replace(r"^.*?\.\d+\.", "", regex=True)


def _spelt(tokens: Sequence[str]) -> str:
    return " ".join(map(visible_token, tokens))
