"""What an adapter's weights say, with no forward pass."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.display import SHOWN_ROWS, Tabular, visible_token
from tlcrack.weights.deltas.changes import Change, LowRank, layer_of
from tlcrack.weights.deltas.modules import is_linear
from tlcrack.weights.deltas.roles import Part, Role
from tlcrack.weights.readings.tokens import READERS, Readings
from tlcrack.weights.readings.vocabulary import Vocabulary

_DIRECTIONS = 8
_DIRECTION_TOKENS = 5


@dataclass(frozen=True, repr=False, eq=False)
class Profile(Tabular):
    modules: pd.DataFrame
    """For each changed `module`: its `layer`, `role`, `rank`, `size` (the Frobenius norm) and `singular_values`."""
    written: list[str]
    """The tokens that the adapter writes, most first. Empty if it changes only queries and keys."""
    read: list[str]
    """The tokens that it responds to, most first."""
    _directions: Callable[[], pd.DataFrame] = field(repr=False)

    @cached_property
    def directions(self) -> pd.DataFrame:
        """Each `module`'s eight strongest directions, by `singular_value`, with the tokens that each `writes` and
        `reads`. A token that it reads raises those that it writes. It is worked out when first asked for."""
        return self._directions()

    @property
    def table(self) -> pd.DataFrame:
        return self.modules

    @property
    def shown(self) -> pd.DataFrame:
        return self.modules.drop(columns="singular_values").nlargest(SHOWN_ROWS, "size")

    @property
    def caption(self) -> str:
        written, read = (" ".join(map(visible_token, tokens[:SHOWN_ROWS])) for tokens in (self.written, self.read))
        return f"Writes: {written}  Reads: {read}  The largest of {len(self.modules)} changes:"


def profile(readings: Readings, vocabulary: Vocabulary, top: int) -> Profile:
    """Each module's change, and the `top` tokens of each side."""
    roles = defaultdict(list)
    for part in readings.parts:
        roles[part.module].append(part.role)
    modules = pd.DataFrame(_describe(name, roles[name], change) for name, change in readings.tune.changes.items())

    def best(scores: Float[Tensor, " vocab"]) -> list[str]:
        tokens = vocabulary.ranked(scores)[:top] if scores.max() > scores.min() else []
        return [vocabulary.decode([token]) for token in tokens]

    return Profile(modules, best(readings.written), best(readings.read), partial(_directions, readings, vocabulary))


def _directions(readings: Readings, vocabulary: Vocabulary) -> pd.DataFrame:
    ordinary = torch.as_tensor(vocabulary.ordinary_tokens)
    rows = []
    for part in readings.parts:
        if part.layer is None or not is_linear(readings.base.modules.get(part.module, torch.nn.Module())):
            continue
        values = part.change.svd(_DIRECTIONS)[1]
        written, read = (None if scores is None else scores[ordinary].T for scores in _sides(readings, part))
        leading = read if written is None else written
        # A singular direction has no sign of its own, so each faces its strongest token.
        signs = 1 if leading is None else (leading.amax(1) + leading.amin(1)).sign()[:, None]
        best = [
            [[]] * len(values) if side is None else ordinary[(side * signs).topk(_DIRECTION_TOKENS).indices].tolist()
            for side in (written, read)
        ]
        for index, (value, *tokens) in enumerate(zip(values.tolist(), *best)):
            writes, reads = ([vocabulary.decode([token]) for token in own] for own in tokens)
            rows.append((part.module, part.layer, part.role, index, value, writes, reads))
    return pd.DataFrame(rows, columns=["module", "layer", "role", "direction", "singular_value", "writes", "reads"])


def written_scores(
    readings: Readings, part: Part, outputs: Float[Tensor, "d_out direction"]
) -> Float[Tensor, "vocab direction"] | None:
    """How far each of a layer's output directions raises each token, by the whitened logit lens, if it raises any."""
    if (directions := readings.into_stream(part, outputs)) is None:
        return None
    space = readings.spaces.outputs()
    responses = space.responses(space.whitened(space.whitened(directions)))
    return readings.for_each_token(torch.cat(list(responses)) / space.white_lengths[:, None])


def _sides(readings: Readings, part: Part) -> list[Float[Tensor, "vocab direction"] | None]:
    """Each token's signed score as written, and as read. A side that does not touch the residual stream is None."""
    left, values, right = part.change.svd(_DIRECTIONS)
    sides = [written_scores(readings, part, left) if len(values) else None, None]
    if len(values) and part.role in READERS:
        space = readings.spaces.embeddings()
        sides[1] = readings.for_each_token(torch.cat(list(space.responses(right))) / space.lengths[:, None])
    return sides


def _describe(name: str, roles: list[Role], change: Change) -> dict[str, object]:
    values = change.svd()[1]
    return {
        "module": name,
        "layer": layer_of(name),
        "role": "+".join(roles),
        "rank": len(values) if isinstance(change, LowRank) and change.up.ndim == 2 else None,
        "size": float(change.row_sizes().sum().sqrt()),
        "singular_values": values.tolist(),
    }
