"""What a fine-tune changes in one module. A linear layer's weight is `(out, in)`, and experts add a first axis."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tlcrack.core.clock import check_time
from tlcrack.core.memory import PIECE_ROWS
from tlcrack.core.multiply import product

KEPT_RANK = 64
"""The directions that are worked out for a change that is not low-rank."""


def layer_of(name: str) -> int | None:
    match = re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else None


@dataclass(frozen=True, eq=False)
class Change(ABC):
    bias: Tensor | None = field(default=None, kw_only=True)
    """What is added to the module's bias."""

    def svd(self, most: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """`left * values @ right` is the change's strongest part, of rank `most` or less. Zero values are left out."""
        left, values, right = self._svd
        rank = int((values[:most] > 1e-5 * values[0]).sum())
        return left[:, :rank], values[:rank], right[:rank]

    def output(self, x: Tensor) -> Tensor:
        """What the change adds to a linear layer's output."""
        return self._times(x) if self.bias is None else self._times(x) + self.bias.to(x)

    def rows(self, index: Tensor) -> Change:
        """The change to some of a linear layer's outputs."""
        return self._rows(index, None if self.bias is None else self.bias[index])

    @abstractmethod
    def applied(self, weight: Tensor) -> Tensor:
        """From the base's weight to the tuned one."""

    @abstractmethod
    def row_sizes(self) -> Float[Tensor, " row"]:
        """The squared length by which each row of the weight moves."""

    @abstractmethod
    def _decompose(self) -> tuple[Tensor, Tensor, Tensor]: ...

    @abstractmethod
    def _times(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _rows(self, index: Tensor, bias: Tensor | None) -> Change: ...

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        check_time()
        return self._decompose()


@dataclass(frozen=True, eq=False)
class LowRank(Change):
    """The weight moves by `up @ down`."""

    up: Float[Tensor, "*expert d_out rank"]
    down: Float[Tensor, "*expert rank d_in"]

    def applied(self, weight: Tensor) -> Tensor:
        return (self.up @ self.down).add_(weight)

    def row_sizes(self) -> Float[Tensor, " row"]:
        return (self.up @ (self.down @ self.down.mT) * self.up).sum(-1).flatten()

    def _decompose(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.up.ndim > 2:
            return _strongest(self.up @ self.down)
        outputs, up = torch.linalg.qr(self.up)
        inputs, down = torch.linalg.qr(self.down.T)
        left, values, right = torch.linalg.svd(up @ down.T, full_matrices=False)
        return outputs @ left, values, right @ inputs.T

    def _times(self, x: Tensor) -> Tensor:
        return x @ self.down.to(x).T @ self.up.to(x).T

    def _rows(self, index: Tensor, bias: Tensor | None) -> Change:
        return LowRank(self.up[index], self.down, bias=bias)


@dataclass(frozen=True, eq=False)
class Replaced(Change):
    """The weight is another. Both are read when they are needed, and their difference is never kept."""

    before: Callable[[], Tensor]
    after: Callable[[], Tensor]

    def applied(self, weight: Tensor) -> Tensor:
        return self.after()

    def row_sizes(self) -> Float[Tensor, " row"]:
        before, after = (_as_matrix(weight).split(PIECE_ROWS) for weight in (self.before(), self.after()))
        return torch.cat([(new.float() - old).square().sum(1) for old, new in zip(before, after)])

    def _decompose(self) -> tuple[Tensor, Tensor, Tensor]:
        return _strongest(self.after().to(torch.float32, copy=True).sub_(self.before()))

    def _times(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.after().to(x) - self.before().to(x))

    def _rows(self, index: Tensor, bias: Tensor | None) -> Change:
        return Replaced(lambda: self.before()[index], lambda: self.after()[index], bias=bias)


def _as_matrix(weight: Tensor) -> Tensor:
    return torch.atleast_2d(weight).flatten(0, -2)


def _strongest(move: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A truncated SVD, by power steps from a fixed random start."""
    matrix = _as_matrix(move).contiguous()
    inputs = torch.randn(min(KEPT_RANK, *matrix.shape), matrix.shape[1], generator=torch.Generator().manual_seed(0))
    for _ in range(4):
        outputs = torch.linalg.qr(product(inputs, matrix).T).Q
        inputs = outputs.T @ matrix
    left, values, right = torch.linalg.svd(inputs, full_matrices=False)
    return outputs @ left, values, right
