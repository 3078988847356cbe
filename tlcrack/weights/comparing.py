"""Say how one version of a fine-tune differs from an older one."""

import math
from contextlib import suppress

from tlcrack.core.description import Comparison
from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import read_json
from tlcrack.weights.deltas.changes import Change
from tlcrack.weights.deltas.tune import Tune
from tlcrack.weights.files.hub import Source
from tlcrack.weights.files.locate import CONFIG
from tlcrack.weights.tampering.check import files_beside, folder_of


def comparison(old: Tune, changes: dict[str, Change], older: Source, newer: Source) -> Comparison:
    """`changes` lead from `old` to the new version, and the last two are their folders."""
    sizes = _sizes(changes)
    before, after = _contents(older), _contents(newer)
    return Comparison(
        modules=tuple(sorted(sizes, key=lambda name: -sizes[name])),
        size=round(math.sqrt(sum(sizes.values()) / (sum(_sizes(old.changes).values()) or 1)), 4),
        files=tuple(sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))),
    )


def _sizes(changes: dict[str, Change]) -> dict[str, float]:
    """The squared length by which each module's weight moves."""
    return {name: max(0.0, float(change.row_sizes().sum())) for name, change in changes.items()}


def _contents(source: Source) -> dict[str, object]:
    folder = folder_of(source)
    if folder is None:
        return {}
    found: dict[str, object] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files_beside(folder)}
    with suppress(TlcrackError, AttributeError):
        # PEFT writes its sets in any order.
        config = read_json(folder / CONFIG).items()
        found[CONFIG] = {key: sorted(map(str, value)) if isinstance(value, list) else value for key, value in config}
    return found
