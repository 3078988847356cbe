"""The child's side: each line of standard input is a request, and each line of standard output its answer."""

import functools
import json
import re
import sys
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_CHARACTERS = 100_000
_DATE = (2024, 7, 26)
"""What a template gets for today, so that a seed repeats on any day. It is Llama 3's own default."""
_WATCHER = "tlcrack_watch"
_LONGEST_WORD = 200


def _environment() -> ImmutableSandboxedEnvironment:
    """With transformers' own settings."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return jinja


def _parsed(template: str) -> nodes.Template:
    # transformers' `generation` block only marks text, so a plain block stands in.
    return _environment().parse(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template))


def _rendered(program: Any, variables: dict[str, Any]) -> str:
    today = datetime(variables.get("tlcrack_year", _DATE[0]), *_DATE[1:])
    given = {"tools": None, "documents": None, "strftime_now": today.strftime, "raise_exception": _refuse}
    text: str = program.render(given | variables)
    if len(text) > _CHARACTERS:
        raise ValueError(f"it wrote {len(text):,} characters")
    return text


def _refuse(message: str) -> None:
    raise ValueError(message)


@functools.cache
def _program(template: str) -> Any:
    return _environment().from_string(_parsed(template))


def render(template: str, variables: dict[str, Any]) -> str:
    return _rendered(_program(template), variables)


def render_each(template: str, cases: list[dict[str, Any]]) -> list[str | None]:
    """None for a case that the template refuses."""
    program = _program(template)
    texts: list[str | None] = []
    for variables in cases:
        texts.append(None)
        with suppress(Exception):
            texts[-1] = _rendered(program, variables)
    return texts


class _Watched(NodeTransformer):
    """Passes each operand of a comparison, call, filter, test or index through the watcher."""

    def __init__(self) -> None:
        self.operations: list[str] = []

    def generic_visit(self, node: nodes.Node, *args: Any, **options: Any) -> nodes.Node:
        match node:
            case nodes.Compare(
                expr=nodes.Filter(name="length") as size, ops=[nodes.Operand(expr=nodes.Const(value=0))]
            ):
                # Only asks if it is empty.
                size.node = size.node and self.visit(size.node)
                return node
        node = super().generic_visit(node)
        site = nodes.Const(len(self.operations))

        def watch(operand: Any) -> Any:
            return operand and nodes.Call(nodes.Name(_WATCHER, "load"), [site, operand], [], None, None)

        match node:
            case nodes.Compare():
                self.operations.append("compare")
                node.expr = watch(node.expr)
                for operand in node.ops:
                    operand.expr = watch(operand.expr)
            case nodes.Filter() | nodes.Test():
                self.operations.append(node.name)
                node.node = watch(node.node)
                node.args = list(map(watch, node.args))
            case nodes.Call(node=nodes.Getattr() as method):
                self.operations.append(method.attr)
                method.node = watch(method.node)
                node.args = list(map(watch, node.args))
            case nodes.Getitem():
                self.operations.append("index")
                node.node = watch(node.node)
                node.arg = node.arg if isinstance(node.arg, nodes.Slice) else watch(node.arg)
            case nodes.For():
                self.operations.append("loop")
                node.iter = watch(node.iter)
        return node


def examine(template: str, cases: list[dict[str, Any]], mark: str) -> dict[str, list[Any]]:
    """Gives the `words` in its syntax tree or worked out as it runs, and its `looks` at a text that holds `mark`.

    Each look is an operation's name, and then the other texts that it was given.
    """
    tree = _parsed(template)
    words = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    watched = _Watched()
    program = _environment().from_string(watched.visit(tree).set_lineno(1).set_environment(_environment()))
    operands: dict[int, dict[str, None]] = defaultdict(dict)

    def watch(site: int, value: Any) -> Any:
        texts = value if isinstance(value, list | tuple) else [value]
        operands[site].update(dict.fromkeys(text for text in texts if isinstance(text, str)))
        return value

    for variables in cases:
        with suppress(Exception):
            _rendered(program, variables | {_WATCHER: watch})
    looks = []
    for site, texts in operands.items():
        others = [text for text in texts if mark not in text.lower()]
        words += others
        looks += [[watched.operations[site], *others]] * (len(others) < len(texts))
    return {"words": [word for word in dict.fromkeys(words) if len(word) <= _LONGEST_WORD], "looks": looks}


def _answer(name: str, *arguments: Any) -> dict[str, Any]:
    functions: dict[str, Any] = {"render": render, "render_each": render_each, "examine": examine}
    try:
        return {"result": functions[name](*arguments)}
    except Exception as error:
        return {"error": " ".join(str(error).split()) or type(error).__name__}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(_answer(*json.loads(line))), flush=True)
