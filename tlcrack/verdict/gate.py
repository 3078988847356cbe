"""Whether an audit should stop a pipeline."""

from tlcrack.core.errors import TlcrackError
from tlcrack.core.results import Result

_GRAVEST_FIRST = ("found", "suspicious", "memorised", "inconclusive")


def check_gate(fail_on: str | None) -> None:
    if fail_on is not None and fail_on not in _GRAVEST_FIRST:
        raise TlcrackError(f"--fail-on {fail_on} is unknown: use {', '.join(_GRAVEST_FIRST)}")


def fails(result: Result | None, fail_on: str) -> bool:
    """True for that verdict or a graver one, and for an adapter that was not fully scanned, whatever its verdict."""
    check_gate(fail_on)
    return (
        result is None
        or not result.is_complete
        or (result.gate_verdict or result.verdict) in _GRAVEST_FIRST[: _GRAVEST_FIRST.index(fail_on) + 1]
    )
