"""tlcrack's own error and warning types."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TlcrackError(ValueError):
    """Bad input. The message gives the problem, the values and the next step."""


class AdapterWarning(UserWarning):
    """An adapter loaded correctly, but does something that its auditor should know."""


def warn_of(notes: Iterable[str]) -> None:
    """Each note as an `AdapterWarning`, escaped, at the line that called the public function."""
    for note in notes:
        warnings.warn(ascii(note)[1:-1], AdapterWarning, stacklevel=4)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "CPUAllocator" in str(error)


@contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Report any failure of a library that reads untrusted input as bad input."""
    try:
        yield
    except TlcrackError:
        raise
    except Exception as error:
        raise TlcrackError(f"{what}: {one_line(error)}") from error
