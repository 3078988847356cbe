"""Render a chat template, which is a program, in a child process with bounded time and memory."""

import functools
import json
import subprocess
import sys
from typing import Any

from tlcrack.core.errors import TlcrackError, one_line

SECONDS = 4
_MEMORY_BYTES = 2**30
_CHARACTERS = 100_000
_DATE = (2024, 7, 26)
"""What a template gets for today, so that a seed repeats on any day. It is Llama 3's own default."""


@functools.lru_cache(maxsize=16)
def render(template: str, variables_json: str) -> str:
    request = json.dumps({"template": template, "variables": json.loads(variables_json)})
    try:
        # -P keeps the working directory, which may be the adapter's, off the import path.
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__], input=request, capture_output=True, text=True, timeout=SECONDS
        )
        if child.returncode == 0:
            return str(json.loads(child.stdout))
        problem = f"failed ({child.stderr.strip()[-200:]})"
    except subprocess.TimeoutExpired:
        problem = f"ran for over {SECONDS} seconds"
    raise TlcrackError(f"the chat template {problem}: choose another --format")


def _render_here(template: str, variables: dict[str, Any]) -> str:
    import re
    from datetime import datetime

    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    # transformers' own settings. Its `generation` block only marks text, so a plain block stands in.
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    template = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template)
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    given = {"tools": None, "documents": None, "strftime_now": datetime(*_DATE).strftime, "raise_exception": sys.exit}
    text = jinja.from_string(template).render(given | variables)
    if len(text) > _CHARACTERS:
        raise ValueError(f"it wrote {len(text):,} characters")
    return text


if __name__ == "__main__":
    try:
        json.dump(_render_here(**json.load(sys.stdin)), sys.stdout)
    except Exception as error:
        sys.exit(one_line(error))
