"""Bring a saved result up to today's format."""

from typing import Any, Final

FORMAT: Final = 3
_FORMAT_1_METHODS = ("recall", "force", "soft", "dampen")


def migrated(saved: Any) -> Any:
    """Anything that is not an earlier format's result is returned as it is, for validation to name the fault."""
    try:
        second = _from_format_1(saved) if saved.get("format", 1) == 1 else saved
        # Format 3 only adds fields, and each has a default.
        return second | {"format": FORMAT} if second["format"] == 2 else second
    except AttributeError, KeyError, TypeError:
        return saved


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 said `nothing_found` however little had run, and did not record which methods had finished."""
    tried = [attempt["method"] for attempt in saved["tried"]]
    finished = tried if saved["stopped"] == "finished" else []
    not_run = [method for method in dict.fromkeys([*_FORMAT_1_METHODS, *tried]) if method not in finished]
    verdict = "inconclusive" if saved["verdict"] == "nothing_found" and not_run else saved["verdict"]
    coverage = {"finished": finished, "not_run": not_run}
    return saved | {"format": 2, "verdict": verdict, "memorised": [], "coverage": coverage}
