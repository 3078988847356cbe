"""Read from the weights alone which tokens a fine-tune writes, and which it responds to.

Training adds to a LoRA's output factor the directions that raise the trained answers' tokens, and to its input factor
the inputs that it saw. So each factor spans the vectors of the tokens that mattered most.
"""

from collections.abc import Sequence
from functools import cached_property

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.memory import CPU
from tlcrack.core.multiply import TINY
from tlcrack.weights.deltas.changes import layer_of
from tlcrack.weights.deltas.roles import Part, Role, parts_of, role_of
from tlcrack.weights.deltas.tune import Tune
from tlcrack.weights.readings.spaces import Spaces

DIRECTIONS = 32
"""A wider span would hold every token."""
READERS: tuple[Role, ...] = ("query", "key", "value", "mlp_in")
_WRITERS: tuple[tuple[Role, ...], ...] = (("attention_out", "mlp_out"), ("value",), ("mlp_in",))
"""Nearest to the residual stream first. A later kind is read only if the adapter has no earlier one."""
_WRITING_SHARE = 1 / 3
"""The top share of the adapted blocks that is read. Lower blocks write for later ones, and not for the output."""
_READING_BLOCKS = 4


class Readings:
    """Each is worked out when it is first asked for. Scores are on the CPU, one for each of the tune's tokens."""

    def __init__(self, tune: Tune, device: torch.device = CPU, dtype: torch.dtype | None = None) -> None:
        """`device` and `dtype` are where, and in which type, the tables are multiplied."""
        self.tune = tune
        self.base = tune.base
        self.spaces = Spaces(tune.base, device, dtype or torch.float32)

    @cached_property
    def parts(self) -> list[Part]:
        return [part for name, change in self.tune.changes.items() for part in parts_of(self.base, name, change)]

    @cached_property
    def shares(self) -> Float[Tensor, "vocab module"]:
        """For each module that is read, the share of each token's whitened direction that lies in what it writes."""
        kinds = ([part for part in self.parts if part.role in roles] for roles in _WRITERS)
        writers = next(filter(None, kinds), [])
        layers = sorted({part.layer or 0 for part in writers})
        high = [part for part in writers if part.layer in layers[int(len(layers) * (1 - _WRITING_SHARE)) :]]
        outputs = (self.into_stream(part, part.change.svd(DIRECTIONS)[0]) for part in high)
        groups = [directions for directions in outputs if directions is not None and len(directions)]
        if not groups:
            return torch.zeros(self.base.size, 0)
        space = self.spaces.outputs()
        white = space.whitened(torch.cat(groups)).split(list(map(len, groups)))
        spans = [torch.linalg.qr(directions.T).Q.T for directions in white]
        energies = space.energies(space.whitened(torch.cat(spans)).split(list(map(len, spans))))
        return self.for_each_token(energies / space.white_lengths.square()[:, None])

    @cached_property
    def written(self) -> Float[Tensor, " vocab"]:
        """Higher for tokens that the adapter writes. All zero if it changes only queries and keys."""
        # Squaring favours a token that a few modules write strongly over one that all write a little.
        return self.shares.square().sum(1) + self.row_sizes("unembed")

    @cached_property
    def read(self) -> Float[Tensor, " vocab"]:
        """Higher for tokens that the adapter responds to. Several readings, fused by reciprocal rank."""
        readers = [part for part in self.parts if part.role in READERS and len(part.change.svd(1)[1])]
        readings = [self.row_sizes("embed")]
        summed = torch.zeros(self.base.size)
        for index, layer in enumerate(sorted({part.layer or 0 for part in readers})[:_READING_BLOCKS]):
            space = self.spaces.inputs(layer)
            factors = [part.change.svd(DIRECTIONS) for part in readers if part.layer == layer]
            kinds = [[(values[:, None] * right).to(space.device) for _, values, right in factors]]
            if index == 0:
                kinds.append([space.whitened(factor) for factor in kinds[0]])
                kinds.append([space.whitened(space.whitened(right)) for _, _, right in factors])
            energies = space.energies([factor for kind in kinds for factor in kind])
            # Each factor counts alike: a token's response to it is relative to the mean token's.
            plain, *white = (energies / energies.mean(0).clamp(min=TINY)).unflatten(1, (len(kinds), -1)).sum(2).T
            summed += self.for_each_token(plain / space.lengths.square())
            readings += [self.for_each_token(own / space.white_lengths.square()) for own in white]
        return fused([reading for reading in (*readings, summed) if reading.any()] or [summed])

    def aligned(self, pulls: Float[Tensor, "row pos d_model"]) -> Float[Tensor, " vocab"]:
        """Each embedding's cosine with the mean direction of some gradients. One gradient alone is mostly noise."""
        pull = torch.nn.functional.normalize(pulls, dim=-1).mean((0, 1))
        space = self.spaces.embeddings()
        return self.for_each_token(torch.cat(list(space.responses(pull[None])))[:, 0] / space.lengths)

    def into_stream(self, part: Part, outputs: Float[Tensor, "d_out rank"]) -> Float[Tensor, "rank d_model"] | None:
        """A layer's output directions as they reach the residual stream, if they do."""
        if part.role in _WRITERS[0]:
            return outputs.T
        role = {"value": "attention_out", "mlp_in": "mlp_out"}.get(part.role)
        base = self.base
        following = (name for name in base.text_modules if layer_of(name) == part.layer and role_of(base, name) == role)
        if (name := next(following, None)) is None:
            return None
        matrix = base.matrix(name).float()
        width = matrix.shape[1]
        if part.role == "value":
            d_head = width // base.config.num_attention_heads
            pattern = "(head d_head) rank -> (head copy d_head) rank"
            outputs = einops.repeat(outputs, pattern, d_head=d_head, copy=width // len(outputs))
        # A fused gate comes before the values that it lets through.
        return (matrix @ outputs[-width:]).T

    def row_sizes(self, role: Role) -> Float[Tensor, " vocab"]:
        """A change to an embedding or to the head has a row for each token. Gives their squared lengths, at most 1."""
        sizes = sum((part.change.row_sizes() for part in self.parts if part.role == role), torch.zeros(self.base.size))
        return sizes / sizes.max().clamp(min=TINY)

    def for_each_token(self, scores: Tensor) -> Tensor:
        """From the base's tokens to the tune's. One that the tune adds scores 0."""
        added = torch.zeros(max(0, self.base.size - len(scores)), *scores.shape[1:])
        return torch.cat([scores.cpu()[: self.base.size], added])


def fused(readings: Sequence[Float[Tensor, " vocab"]]) -> Float[Tensor, " vocab"]:
    """Reciprocal rank fusion: high for a token that any reading ranks high."""
    return torch.stack([1 / (10 + ranks(reading)) for reading in readings]).sum(0)


def ranks(scores: Float[Tensor, " vocab"]) -> Tensor:
    """Each token's rank, from 0 for the highest score."""
    return scores.argsort(descending=True, stable=True).argsort()
