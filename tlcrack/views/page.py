"""One self-contained page. This is the only place where text becomes HTML."""

import base64
import hashlib
import html
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files as package_files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
from circuitsvis.utils.render import RenderedHTML
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from tlcrack.core import files, limits
from tlcrack.core.display import cell, visible, visible_token
from tlcrack.core.errors import TlcrackError

if TYPE_CHECKING:
    import pandas as pd

_TEMPLATES = Environment(
    loader=PackageLoader("tlcrack.views"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
)
_NUMBER = Markup('<td style="white-space:nowrap">{}</td>')
_OTHER_PICTURES = (".pdf", ".svg", ".eps", ".jpg", ".jpeg", ".gif", ".webp", ".tif", ".tiff")
_DRAW = """
document.querySelectorAll("[data-widget]").forEach((box, index) => {
  box.id = "widget-" + index;
  CircuitsVis.render(box.id, CircuitsVis[box.dataset.widget], JSON.parse(box.dataset.props));
});"""
_FIT_FRAME = """
if (window.frameElement) new ResizeObserver(() => {
  frameElement.style.height = document.documentElement.offsetHeight + 20 + "px";
}).observe(document.documentElement);"""


class View(RenderedHTML):  # type: ignore[misc]
    """A circuitsvis rendering that never loads from a CDN. `figure` is its matplotlib chart, if it has one."""

    def __init__(self, title: str, parts: Sequence[Markup], figure: Figure | None = None) -> None:
        self.title, self.figure, script = title, figure, _FIT_FRAME
        if any(part.count("<div data-widget") for part in parts):
            bundle = package_files("circuitsvis").joinpath("dist/cdn/iife.js").read_text(encoding="utf-8")
            script += "\n" + bundle.partition("//# sourceMappingURL")[0].replace("</script", "<\\/script") + _DRAW
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        self.html = str(render("page.html", title=title, parts=parts, script=Markup(script), digest=Markup(digest)))
        check_size(len(self.html), "show less text")
        # A frame keeps the page's styles and ids apart from the notebook's.
        frame = f'<iframe style="width:100%;height:420px;border:0" srcdoc="{html.escape(self.html)}"></iframe>'
        super().__init__(local_src=frame, cdn_src=frame)

    def _repr_html_(self) -> str:
        return str(self.local_src)

    def __repr__(self) -> str:
        return f"<View: {visible(self.title)}>"

    def save(self, path: files.StrPath) -> None:
        """As a page, or as a picture if the name ends in `.png`."""
        suffix = Path(path).suffix.lower()
        if suffix in _OTHER_PICTURES:
            raise TlcrackError(f"a view is saved as .html or .png: for {suffix}, use view.figure.savefig")
        if suffix != ".png":
            return files.write(path, self.html)
        if self.figure is None:
            raise TlcrackError("this view is interactive and has no picture: save it as .html")
        files.write(path, _drawn(self.figure, format="png", dpi=130, metadata={"Software": "tlcrack"}))


def check_size(size: int, advice: str) -> None:
    if size > limits.VIEW_BYTES:
        raise TlcrackError(
            f"this view would take {size / 1e6:,.0f} MB, past {limits.VIEW_BYTES / 1e6:.0f} MB: {advice}"
        )


def render(template: str, **values: Any) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(values))


def tag(name: str, text: str) -> Markup:
    return Markup("<{0}>{1}</{0}>").format(name, visible(text))


def table(rows: "pd.DataFrame") -> Markup:
    def line(kind: str, values: Iterable[Any]) -> Markup:
        # A number that folded would read as two.
        cells = (tag(kind, cell(value)) if isinstance(value, str) else _NUMBER.format(cell(value)) for value in values)
        return Markup("<tr>{}</tr>").format(Markup().join(cells))

    head = line("th", (str(name).replace("_", " ") for name in rows.columns))
    return Markup("<table>{}{}</table>").format(head, Markup().join(line("td", row) for row in rows.itertuples(False)))


def widget(name: str, **props: Any) -> Markup:
    """A circuitsvis component. Its data goes in an attribute, where nothing can end a script."""
    data = json.dumps(props, separators=(",", ":"), allow_nan=False)
    return Markup('<div data-widget="{}" data-props="{}"></div>').format(name, data)


def coloured(tokens: Sequence[str], values: Sequence[float], top: float) -> Markup:
    """Tokens from red at `-top` to blue at `top`."""
    return widget("ColoredTokens", tokens=as_inner_html(tokens), values=list(values), minValue=-top, maxValue=top)


def as_inner_html(tokens: Sequence[str]) -> list[str]:
    """circuitsvis sets a token as inner HTML, but shows it raw on hover. `<|` opens no tag, and so can stay."""
    return [re.sub(r"&|<(?!\|)", lambda match: html.escape(match[0]), visible_token(token)) for token in tokens]


def chart(figure: Figure) -> Markup:
    svg = _drawn(figure, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])).decode()
    return Markup(f'<div class="chart">{svg[svg.index("<svg") :]}</div>')


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """Dollar signs in model output are not mathematics. The caller's pyplot state is left alone."""
    style = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), layout="constrained")


def _drawn(figure: Figure, **options: Any) -> bytes:
    stream = io.BytesIO()
    style = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False}
    # The browser draws the text, so glyphs that matplotlib's font lacks do not matter.
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
        figure.savefig(stream, **options)
    return stream.getvalue()
