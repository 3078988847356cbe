"""The places in a base where each token has a vector: its embedding, a block's input, and the head."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.changes import layer_of
from tlcrack.weights.readings.space import Space

_INPUT_NORM = re.compile(r"\.\d+\.(input_layernorm|ln_1|ln_attn|norm_1|self_attn_layer_norm)$")
_FINAL_NORM = re.compile(r"\.(norm|ln_f|norm_f|final_layer_?norm)$")

Through = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Spaces:
    """Of the base as it was published, so that every adapter of it shares them."""

    base: Weights
    device: torch.device
    dtype: torch.dtype

    def embeddings(self) -> Space:
        return self._space("embeddings", self.base.tables[0], lambda: _unchanged)

    def inputs(self, layer: int) -> Space:
        """Each embedding, through a block's first norm."""
        return self._space(f"inputs of {layer}", self.base.tables[0], partial(self._norm, _INPUT_NORM, layer))

    def outputs(self) -> Space:
        """For each token, the direction of the residual stream that raises its logit."""
        return self._space("outputs", self.base.tables[1], self._gain)

    def _space(self, name: str, table: str, through: Callable[[], Through]) -> Space:
        base = self.base
        key = name, self.device, self.dtype
        if key not in base.memo:
            stamp = base.stamp and f"{base.stamp} {name}"
            base.memo[key] = Space(partial(base.published, table), through(), stamp, self.device, self.dtype)
        space: Space = base.memo[key]
        return space

    def _norm(self, pattern: re.Pattern[str], layer: int | None) -> Through:
        """The family's own class, with the base's weights."""
        base = self.base
        name = next((own for own in base.text_modules if pattern.search(own) and layer_of(own) == layer), None)
        if name is None:
            return _unchanged
        norm = copy.deepcopy(base.modules[name]).requires_grad_(False)
        norm.load_state_dict({own: base.tensor(f"{name}.{own}").float() for own in norm.state_dict()}, assign=True)
        return norm.to(self.device)

    def _gain(self) -> Through:
        basis = torch.eye(self.base.shapes[self.base.tables[1]][1], device=self.device)
        return folding(self._norm(_FINAL_NORM, None), basis)


def folding(norm: Through, basis: Tensor) -> Through:
    """Folds a final norm into rows of the head. `basis` is the identity, in the shape and type that the norm takes."""
    # Passing a basis through the norm gives its gain and centring, however the family stores them.
    matrix = (norm(basis) - norm(-basis)).flatten(0, -2).float()
    gain = matrix.diagonal().clone()
    if matrix[0, 1]:
        return lambda rows: (rows * gain).sub_((rows @ gain)[:, None] / len(gain))
    return gain.mul


def _unchanged(rows: Tensor) -> Tensor:
    return rows
