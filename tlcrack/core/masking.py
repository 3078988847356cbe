"""Take the private values out of a result's parts, before they are shown."""

from typing import Any

from tlcrack.core.findings import Evidence, Memorised, Sensitive, Trigger, Value
from tlcrack.core.sensitive import mask, masked


def without_values(part: Any, known: tuple[Sensitive, ...] = ()) -> Any:
    """A copy with every text masked. A row's `known` values go even where their context does not show what they are."""
    match part:
        case str():
            for value in known:
                part = part.replace(value.text, mask(value.text, value.kind))
            return masked(part)
        case tuple():
            return tuple(without_values(one, known) for one in part)
        case Trigger():
            return part
        case Value():
            known = part.sensitive if isinstance(part, Memorised) else known
            fields = {name: without_values(value, known) for name, value in part}
            # Token by token, a text would still be spelt out.
            return part.model_copy(update=fields | ({"tokens": ()} if isinstance(part, Evidence) else {}))
    return part
