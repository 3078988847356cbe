"""Pictures that show themselves in Jupyter and can be saved. All draw offline, and all text in them is inert.

>>> view = tlcrack.views.activations(model, "some text", tlcrack.find_outliers(model)[0])
>>> view.save(tmp_path / "activations.html")
"""

from tlcrack.views.charts import fragments, layers, sweep
from tlcrack.views.inside import activations, attention, channel, heatmap, unit
from tlcrack.views.page import View
from tlcrack.views.parts import difference, effects, explanation, profile
from tlcrack.views.report import report, secret

__all__ = [
    "View",
    "activations",
    "attention",
    "channel",
    "difference",
    "effects",
    "explanation",
    "fragments",
    "heatmap",
    "layers",
    "profile",
    "report",
    "secret",
    "sweep",
    "unit",
]
