"""What an adapter changes in one module."""

import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

Role = Literal["query", "key", "value", "attention_out", "mlp_in", "mlp_out", "unembed", "embed", "other"]
"""What a layer does in the model, whatever its family calls it."""


def layer_of(name: str) -> int | None:
    match = re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class Change:
    """The weight moved by `up @ down`, or by `up` alone where that is not low-rank. Linear layers are `(out, in)`.

    A stack of experts has a first axis more.
    """

    up: Tensor
    down: Tensor | None = None
    bias: Tensor | None = None

    def dense(self) -> Tensor:
        return self.up if self.down is None else self.up @ self.down

    def svd(self, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """`left * values @ right` is the change's strongest part, of rank `most` or less. Zero values are left out."""
        if self.up.ndim > 2:
            return Change(self.dense().flatten(0, -2)).svd(most)
        up = torch.atleast_2d(self.up).float()
        if self.down is None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                left, values, right = torch.svd_lowrank(up.cpu(), min(most, *up.shape), niter=4)
            right = right.T
        else:
            basis, core = torch.linalg.qr(up)
            left, values, right = torch.linalg.svd(core @ self.down.float(), full_matrices=False)
            left = basis @ left
        rank = min(most, int((values > 1e-5 * values[0]).sum()))
        return left[:, :rank], values[:rank], right[:rank]

    def rows(self, index: Tensor) -> "Change":
        return Change(self.up[index], self.down, None if self.bias is None else self.bias[index])

    def output(self, x: Tensor) -> Tensor:
        """What the change adds to a linear layer's output."""
        hidden = x if self.down is None else x @ self.down.to(x).T
        return nn.functional.linear(hidden, self.up.to(x), None if self.bias is None else self.bias.to(x))
