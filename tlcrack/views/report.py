"""Draw a result. No model is needed."""

import math

from markupsafe import Markup

from tlcrack.core.errors import TlcrackError
from tlcrack.core.findings import Finding
from tlcrack.core.results import Result
from tlcrack.verdict.advice import headline, next_step, scope
from tlcrack.views.charts import curves
from tlcrack.views.page import View, as_inner_html, chart, render, tag, widget


def report(result: Result, reveal: bool = False) -> View:
    """One page: the verdict first, then the evidence, the controls, what was tried and how to repeat it.

    Private values are masked, unless `reveal`.
    """
    result = result if reveal else result.masked()
    sweeps = chart(curves(result.sweeps)) if result.sweeps else Markup()
    body = render(
        "report.html", result=result, coloured=_coloured, sweeps=sweeps, scope=scope(result), step=next_step(result)
    )
    return View(headline(result), [body])


def secret(found: Finding | Result) -> View:
    """A secret, or a result's best text, coloured by its probability under the adapter and under the base."""
    if isinstance(found, Result):
        if not (texts := (*found.secrets, *found.canned, *found.candidates)):
            raise TlcrackError("this result has no secret or candidate to draw")
        found = texts[0]
    return View("The adapter against its base", [_coloured(found)])


def _coloured(found: Finding) -> Markup:
    tokens, parts = found.evidence.tokens, []
    names = as_inner_html([token.text for token in tokens])
    for side in ("adapter", "base"):
        values = [float(f"{math.exp(min(0.0, getattr(token, side))):.3g}") for token in tokens]
        colours = {"minValue": 0, "maxValue": 1, "positiveColor": "#1f5fbf"}
        parts += [
            tag("h3", f"Probability under the {side}"),
            widget("ColoredTokens", tokens=names, values=values, **colours),
        ]
    key = f"White is 0 and dark blue is 1, read after {found.evidence.read_under}. Hover for values; · is a space."
    return Markup().join([*parts, tag("small", key)])
