"""Results go to standard output, and all else to standard error. No text can steer the terminal."""

import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tlcrack.core.display import Tabular, visible
from tlcrack.core.errors import AdapterWarning, TlcrackError, is_out_of_memory, one_line

_SETTLING_SECONDS = 2
_NOTE_SECONDS = 30


def say(text: str) -> None:
    print(visible(text))


def note(text: str) -> None:
    print(visible(text), file=sys.stderr)


def show(result: Tabular) -> None:
    if result.caption:
        say(result.caption)
    if len(result.table):
        Console(width=None if sys.stdout.isatty() else 240).print(result)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """A bar with the time left. Where standard error is no terminal, a line says the same now and then."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading", total=None)
        began = None
        noted = 0.0

        def update(stage: str, done: float) -> None:
            nonlocal began, noted
            began = began or time.monotonic()
            spent = time.monotonic() - began
            if done > 0 and spent > _SETTLING_SECONDS:
                stage += f", about {timedelta(seconds=round(spent * (1 - done) / done))} left"
            bar.update(task, description=visible(stage), total=1, completed=min(done, 0.999))
            if not console.is_terminal and spent > noted + _NOTE_SECONDS:
                noted = spent
                note(stage)

        yield update


@contextmanager
def guarded() -> Iterator[None]:
    """Bad input is one line and exit status 2. The libraries' own chatter, which may quote an adapter, is dropped."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # A scheduler's request to stop saves what has been found, as Ctrl-C does.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("always", AdapterWarning)
            warnings.showwarning = lambda message, *where: note(f"note: {message}")  # type: ignore[assignment]
            try:
                yield
            finally:
                sys.stdout.flush()
    except (TlcrackError, OSError) as error:
        note(f"error: {error}")
        _drop_unwritten()
        sys.exit(2)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        note(f"error: memory ran out ({one_line(error)}): free some, or choose another --device")
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, on_terminate)


def _drop_unwritten() -> None:
    """Python would try again as it exits, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
