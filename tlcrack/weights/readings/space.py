"""Every token's vector at one place of a base, read a piece at a time from a table that is never copied."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.clock import check_time
from tlcrack.core.multiply import TINY, product
from tlcrack.weights.files.cache import cached

_METHOD = 1
"""Raise it when anything that is cached is worked out in another way."""
_RIDGE = 0.1
"""Added to each variance before whitening, as a share of the median."""
_PIECE = 2**20
_LEAST_ROWS = 512
_MOST_SAMPLED = 12288


@dataclass(frozen=True, eq=False)
class Space:
    """The vectors are centred. All that depends on the base alone is cached on disk under `key`."""

    table: Callable[[], Float[Tensor, "vocab d_model"]]
    through: Callable[[Tensor], Tensor]
    """From rows of the table to their vectors, before they are centred."""
    key: str | None
    device: torch.device
    dtype: torch.dtype
    """The type in which `responses` multiplies."""

    @cached_property
    def whitening(self) -> Float[Tensor, "d_model d_model"]:
        """Symmetric. Embeddings share a few strong directions, which would otherwise drown each token's own."""
        return self._cached("whitening", self._whitening)

    @cached_property
    def lengths(self) -> Float[Tensor, " vocab"]:
        return self._cached("lengths", lambda: _lengths(self._pieces()))

    @cached_property
    def white_lengths(self) -> Float[Tensor, " vocab"]:
        return self._cached("white lengths", lambda: _lengths(product(own, self.whitening) for own in self._pieces()))

    def whitened(self, directions: Float[Tensor, "direction d_model"]) -> Float[Tensor, "direction d_model"]:
        return product(directions.to(self.device).contiguous(), self.whitening)

    def vectors(self, tokens: list[int]) -> Float[Tensor, "token d_model"]:
        return torch.cat(list(self._uncentred(self.table()[tokens]))) - self._mean

    def responses(self, directions: Float[Tensor, "direction d_model"]) -> Iterator[Float[Tensor, "token direction"]]:
        """The vectors' inner products with the directions, for one piece of the vocabulary after another."""
        directions = directions.to(self.device).contiguous()
        sizes = directions.norm(dim=1).clamp(min=TINY)
        units = (directions / sizes[:, None]).to(self.dtype)
        return (product(piece.to(self.dtype), units).float().mul_(sizes) for piece in self._pieces())

    def energies(self, groups: Sequence[Float[Tensor, "direction d_model"]]) -> Float[Tensor, "vocab group"]:
        """Each token's squared responses, summed over each group of directions."""
        members = torch.block_diag(*(torch.ones(len(group), 1) for group in groups)).to(self.device)
        return torch.cat([piece.square_() @ members for piece in self.responses(torch.cat(list(groups)))])

    @cached_property
    def _mean(self) -> Float[Tensor, " d_model"]:
        def mean() -> Tensor:
            table = self.table()
            return torch.stack([piece.sum(0) for piece in self._uncentred(table)]).sum(0) / len(table)

        return self._cached("mean", mean)

    def _whitening(self) -> Tensor:
        table = self.table()
        # Some thousands of rows estimate the covariance as well as all of them do.
        sample = table[:: max(1, len(table) // min(16 * table.shape[1], _MOST_SAMPLED))]
        covariance = torch.zeros(len(self._mean), len(self._mean), device=self.device)
        for piece in self._uncentred(sample):
            columns = (piece - self._mean).T.contiguous()
            covariance += product(columns, columns)
        variance, axes = torch.linalg.eigh(covariance.div_(len(sample)))
        variance = variance.clamp(min=0) + _RIDGE * variance.median().clamp(min=1e-12)
        half = axes.mul_(variance**-0.25).contiguous()
        return product(half, half)

    def _pieces(self) -> Iterator[Float[Tensor, "token d_model"]]:
        return (piece - self._mean for piece in self._uncentred(self.table()))

    def _uncentred(self, table: Tensor) -> Iterator[Float[Tensor, "token d_model"]]:
        for rows in table.split(max(_LEAST_ROWS, _PIECE // table.shape[1])):
            check_time()
            yield self.through(rows.to(self.device).float())

    def _cached(self, name: str, work_out: Callable[[], Tensor]) -> Tensor:
        return cached(self.key and f"{_METHOD} {self.key} {name}", work_out).to(self.device)


def _lengths(pieces: Iterator[Tensor]) -> Tensor:
    return torch.cat([piece.norm(dim=1) for piece in pieces]).clamp(min=1e-6)
