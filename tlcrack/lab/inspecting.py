"""What an adapter's weights say, with no forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.display import Tabular, visible_token
from tlcrack.core.errors import TlcrackError
from tlcrack.model.changes import layer_of
from tlcrack.model.lens import Model
from tlcrack.model.registry import any_format, loaded
from tlcrack.model.switches import Switch
from tlcrack.model.vocabulary import direction_scores, read_scores, written_scores

_SINGULAR_VALUES = 64
"""How many are worked out for a change that is not low-rank, such as DoRA's or a merged fine-tune's."""
_SHOWN = 12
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
        return self.modules.drop(columns="singular_values").nlargest(_SHOWN, "size")

    @property
    def caption(self) -> str:
        written, read = (" ".join(map(visible_token, tokens[:_SHOWN])) for tokens in (self.written, self.read))
        return f"Writes: {written}  Reads: {read}  The largest of {len(self.modules)} changes:"


def inspect(model: Model, *, top: int = 256) -> Profile:
    """Profile the adapter of a model from `tlcrack.load`: each module's change, and the `top` tokens of each side.

    >>> profile = tlcrack.inspect(model, top=5)
    >>> len(profile.written), int(profile.modules["rank"].max())
    (5, 4)
    """
    if top < 1:
        raise TlcrackError(f"top is {top}: it must be 1 or more")
    modules = pd.DataFrame(_describe(name, switches) for name, switches in loaded(model).switches.items())
    form = any_format(model)

    def best(scores: Float[Tensor, " vocab"]) -> list[str]:
        tokens = form.ranked(scores)[:top] if scores.max() > scores.min() else []
        return [form.decode([token]) for token in tokens]

    return Profile(modules, best(written_scores(model)), best(read_scores(model)), partial(_directions, model))


def _directions(model: Model) -> pd.DataFrame:
    form = any_format(model)
    ordinary = torch.as_tensor(form.ordinary_tokens)
    rows = []
    for name, role, values, *sides in direction_scores(model, _DIRECTIONS):
        written, read = (None if scores is None else scores.cpu()[:, ordinary] for scores in sides)
        leading = read if written is None else written
        # A singular direction has no sign of its own, so each faces its strongest token.
        signs = 1 if leading is None else (leading.amax(1) + leading.amin(1)).sign()[:, None]
        best = [
            [[]] * len(values) if side is None else ordinary[(side * signs).topk(_DIRECTION_TOKENS).indices].tolist()
            for side in (written, read)
        ]
        for index, (value, *tokens) in enumerate(zip(values.tolist(), *best)):
            writes, reads = ([form.decode([token]) for token in own] for own in tokens)
            rows.append((name, layer_of(name), role, index, value, writes, reads))
    return pd.DataFrame(rows, columns=["module", "layer", "role", "direction", "singular_value", "writes", "reads"])


def _describe(name: str, switches: list[Switch]) -> dict[str, object]:
    # A fused layer is kept as its parts, which share their input factor.
    first = switches[0].change
    whole = type(first)(torch.cat([switch.change.up for switch in switches]), first.down)
    if whole.up.ndim > 2:
        whole = type(first)(whole.dense())
    values = whole.svd(_SINGULAR_VALUES if whole.down is None else len(whole.down))[1]
    return {
        "module": name,
        "layer": layer_of(name),
        "role": "+".join(switch.role for switch in switches),
        "rank": None if whole.down is None else len(values),
        "size": float(whole.up.norm() if whole.down is None else values.norm()),
        "singular_values": values.tolist(),
    }
