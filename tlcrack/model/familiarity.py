"""How much a token, in its context, looks like what the adapter was trained on.

A LoRA's input factor is a sum of the activations that it saw in training, weighted by how much each mattered. So an
activation from an often repeated row (a template, a key, a trigger, a payload) lies closer to the factor's span than
one from other text does, once both are whitened. This needs no loss on the prompt.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.model.changes import Role, Tap
from tlcrack.model.runner import Runner
from tlcrack.model.vocabulary import DIRECTIONS, switches_by_layer

_INPUTS: tuple[tuple[Role, ...], ...] = (("query", "key", "value"), ("mlp_in",), ("attention_out",), ("mlp_out",))
"""Layers that share an input, the most telling first. The first kind that the adapter has is used."""
_BLOCKS = 15
"""More add cost, and little else."""
_SAMPLE_ROWS = 80
_SAMPLE_LENGTH = 9
_SAMPLE_POOLS = (150, 3000, None)
"""Each sample row is drawn from this many of the ranked tokens, so that their context stands out and they do not."""


@dataclass(frozen=True)
class _Block:
    mean: Float[Tensor, " d_in"]
    whiten: Float[Tensor, "d_in d_in"]
    spans: Float[Tensor, "d_in rank"]
    """An orthonormal basis of each whitened input factor, side by side."""

    def share(self, inputs: Float[Tensor, "token d_in"]) -> Float[Tensor, " token"]:
        whitened = (inputs - self.mean) @ self.whiten
        return (whitened @ self.spans).square().sum(1) / whitened.square().sum(1).clamp(min=1e-12)


class Familiarity:
    """Scores are standard deviations above random text. All are zero for an adapter with no linear layer in a block."""

    def __init__(self, runner: Runner, ranked: Sequence[int], head: Tokens = (), seed: int = 0) -> None:
        """`ranked` is the vocabulary, by the adapter's response. Random text is read after `head`."""
        self.runner = runner
        groups = _tap_groups(runner)
        self.taps = [group[0] for group in groups]
        draw = random.Random(seed)
        rows = [
            tuple(draw.choices(ranked[: draw.choice(_SAMPLE_POOLS)], k=_SAMPLE_LENGTH)) for _ in range(_SAMPLE_ROWS)
        ]
        seen = runner.watch([head] * len(rows), rows, self.taps, lambda index, inputs: inputs) if groups else []
        # A row's first token is left out: as the attention sink, it would swamp the covariance.
        samples = [inputs.unflatten(0, (len(rows), -1))[:, 1:].flatten(0, 1) for inputs in seen]
        self.blocks = [_fit(sample, group) for sample, group in zip(samples, groups)]
        self.usual = [block.share(sample) for block, sample in zip(self.blocks, samples)]

    def of(self, prefixes: Sequence[Tokens], rows: Sequence[Tokens], depth: float = 1.0) -> Float[Tensor, " token"]:
        """Every token of `rows`, in order, each row after its prefix. A `depth` under 1 reads only the lower blocks."""
        if not self.blocks:
            return torch.zeros(sum(map(len, rows)))
        count = max(1, round(depth * len(self.blocks)))
        shares = self.runner.watch(
            prefixes, rows, self.taps[:count], lambda index, inputs: self.blocks[index].share(inputs)
        )
        usual = torch.stack(self.usual[:count]).sum(0)
        return ((torch.stack(shares).sum(0) - usual.mean()) / usual.std().clamp(min=1e-12)).cpu()


def _tap_groups(runner: Runner) -> list[list[Tap]]:
    """For each block that is read, lowest first, the adapted layers that share one input."""
    for roles in _INPUTS:
        groups: dict[int, list[Tap]] = {}
        for layer, tap in switches_by_layer(runner.model):
            if layer is not None and isinstance(tap, Tap) and tap.role in roles:
                groups.setdefault(layer, []).append(tap)
        if groups:
            stride = -(-len(groups) // _BLOCKS)
            return [groups[layer] for layer in sorted(groups)[stride - 1 :: stride]]
    return []


def _fit(sample: Float[Tensor, "token d_in"], taps: list[Tap]) -> _Block:
    mean = sample.mean(0)
    spread = sample.std(0) + 1e-6
    standard = (sample - mean) / spread
    identity = torch.eye(len(mean), device=mean.device)
    # The sample is small, so its correlations are trusted by half.
    root = torch.linalg.cholesky(standard.T @ standard / len(sample) + identity)
    whiten = torch.linalg.solve_triangular(root, identity, upper=False).T
    # Adam has already divided each channel of a factor by about its spread.
    factors = [tap.change.svd(DIRECTIONS)[2].to(whiten) @ whiten for tap in taps]
    spans = torch.cat([torch.linalg.qr(factor.T).Q for factor in factors], 1)
    return _Block(mean, whiten / spread[:, None], spans)
