"""Render a chat template, which is a program, in a child process with bounded time and memory."""

import functools
import json
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from subprocess import PIPE
from typing import Any

import psutil

from tlcrack.core.errors import TlcrackError, one_line

SECONDS = 4
_MEMORY_BYTES = 2**30
_WATCH_SECONDS = 0.01
_CHARACTERS = 100_000
_DATE = (2024, 7, 26)
"""What a template gets for today, so that a seed repeats on any day. It is Llama 3's own default."""


@functools.lru_cache(maxsize=256)
def render(template: str, variables_json: str) -> str:
    request = json.dumps({"template": template, "variables": json.loads(variables_json)})
    # -P keeps the working directory, which may be the adapter's, off the import path.
    words = [sys.executable, "-P", "-m", __name__]
    with psutil.Popen(words, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as child, ThreadPoolExecutor() as pool:
        talk = pool.submit(child.communicate, request)
        try:
            problem = _overrun(child, talk)
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        output, error = talk.result()
    if not problem and child.returncode == 0:
        return str(json.loads(output))
    problem = problem or f"failed ({error.strip()[-200:]})"
    raise TlcrackError(f"the chat template {problem}: choose another --format")


def _overrun(child: psutil.Process, talk: Future[Any]) -> str:
    """Watch the child until it ends or passes a limit. Only Linux could hold it to one for memory."""
    deadline = time.monotonic() + SECONDS
    while wait([talk], _WATCH_SECONDS).not_done:
        if time.monotonic() > deadline:
            return f"ran for over {SECONDS} seconds"
        with suppress(psutil.NoSuchProcess):
            if child.memory_info().rss > _MEMORY_BYTES:
                return f"took over {_MEMORY_BYTES // 2**30} GiB of memory"
    return ""


def _render_here(template: str, variables: dict[str, Any]) -> str:
    import re
    from datetime import datetime

    from jinja2.sandbox import ImmutableSandboxedEnvironment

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
