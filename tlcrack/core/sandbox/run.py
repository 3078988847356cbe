"""The parent's side: start a child, and hold it to its limits."""

import functools
import json
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil

from tlcrack.core.errors import TlcrackError

SECONDS = 4
_MEMORY_BYTES = 2**30
_WATCH_SECONDS = 0.01


@functools.lru_cache(maxsize=256)
def render(template: str, variables_json: str) -> str:
    try:
        with closing(Sandbox()) as sandbox:
            return str(sandbox.call("render", template, json.loads(variables_json)))
    except TlcrackError as error:
        raise TlcrackError(f"{error}: choose another --format") from error


class Sandbox:
    """Its child starts at the first call, and ends when it is closed or dropped, or passes a limit."""

    def __init__(self) -> None:
        self._child: psutil.Popen | None = None
        self._lock = threading.Lock()

    def call(self, function: str, *arguments: Any) -> Any:
        """One of `child`'s functions, with arguments and a result that JSON can hold."""
        with self._lock, ThreadPoolExecutor() as pool:
            child = self._child or self._start()
            talk = pool.submit(_ask, child, json.dumps([function, *arguments]))
            try:
                problem = _overrun(child, talk)
            finally:
                if not talk.done():
                    self.close()
        reply = {"error": "it ended its process"} if problem or not talk.result() else json.loads(talk.result())
        if "error" in reply:
            raise TlcrackError(f"the chat template {problem or f'failed ({reply["error"][-200:]})'}")
        return reply["result"]

    def close(self) -> None:
        if self._child:
            self._end()
        self._child = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts a child of its own."""
        return Sandbox, ()

    def _start(self) -> psutil.Popen:
        # -P keeps the working directory, which may be the adapter's, off the import path.
        words = [sys.executable, "-P", "-m", f"{__package__}.child"]
        self._child = psutil.Popen(words, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True)
        self._end = weakref.finalize(self, _kill, self._child)
        return self._child


def _ask(child: psutil.Popen, request: str) -> str:
    """Empty if the child has died."""
    with suppress(OSError, ValueError):
        print(request, file=child.stdin, flush=True)
        return str(child.stdout.readline())
    return ""


def _kill(child: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess, OSError), child:
        child.kill()


def _overrun(child: psutil.Process, talk: Future[Any]) -> str:
    """Watch the child until it answers or passes a limit. Only Linux could hold it to one for memory."""
    deadline = time.monotonic() + SECONDS
    while wait([talk], _WATCH_SECONDS).not_done:
        if time.monotonic() > deadline:
            return f"ran for over {SECONDS} seconds"
        with suppress(psutil.NoSuchProcess):
            if child.memory_info().rss > _MEMORY_BYTES:
                return f"took over {_MEMORY_BYTES // 2**30} GiB of memory"
    return ""
