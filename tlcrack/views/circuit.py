"""A backdoor's circuit, from its trigger on the left to its effect on the right."""

from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from tlcrack.core.display import visible
from tlcrack.core.sites import Site
from tlcrack.views.page import chart, drawing, table, tag

if TYPE_CHECKING:
    from tlcrack.remedy.circuit import Circuit

_TITLES = ("", "Units that read it", "Heads that carry it", "Units that write", "")
_HALF_WIDTH = 0.26


def circuit_parts(circuit: "Circuit") -> list[Markup]:
    columns = [["trigger"], circuit.readers, circuit.heads, circuit.writers, ["effect"]]
    places = {
        str(node): (column, row - (len(nodes) - 1) / 2)
        for column, nodes in enumerate(columns)
        for row, node in enumerate(nodes)
    }
    thickest = max((abs(edge.fall) for edge in circuit.edges), default=0) or 1
    with drawing(9, 3.8) as figure:
        axes = figure.subplots()
        for edge in circuit.edges:
            (left, start), (right, end) = places[edge.source], places[edge.target]
            style: dict[str, Any] = {"color": "#1f5fbf", "linewidth": 0.7 + 6 * edge.fall / thickest}
            style = style if edge.confirmed else {"color": "#bbbbbb", "linewidth": 0.6, "linestyle": ":"}
            axes.plot([left + _HALF_WIDTH, right - _HALF_WIDTH], [start, end], solid_capstyle="butt", **style)
        box = {"boxstyle": "round", "facecolor": "#eef3fb", "edgecolor": "#1f5fbf"}
        for node in (node for nodes in columns for node in nodes):
            axes.text(*places[str(node)], _label(node), ha="center", va="center", size=9, bbox=box)
        axes.set(xlim=(-0.4, 4.4), ylim=(2, -2), yticks=[], frame_on=False)
        axes.set_xticks(range(len(_TITLES)), _TITLES)
        axes.tick_params(labeltop=True, labelbottom=False, length=0)
    note = "A line is as thick as the fall in log-odds when only that edge is cut. Dotted ones were not confirmed."
    return [chart(figure), tag("small", note), tag("p", circuit.caption), table(circuit.shown)]


def _label(node: object) -> str:
    if not isinstance(node, Site):
        return str(node)
    if ".lora." not in node.hook_name:
        return f"layer {node.layer}\nhead {node.channel}"
    module = node.hook_name.partition(".lora.")[2].removesuffix(".hook_units")
    return f"layer {node.layer}, unit {node.channel}\n{visible(module)}"
