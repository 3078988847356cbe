"""How much a token, in its context, looks like what the adapter was trained on.

A LoRA's input factor is a sum of the activations that it saw in training, weighted by how much each mattered. So an
activation from an often repeated row (a template, a key, a trigger, a payload) lies closer to the factor's span than
one from other text does, once both are whitened. This needs no loss on the prompt.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.clock import check_time
from tlcrack.core.tokens import Tokens
from tlcrack.engine.layers.switches import Tap
from tlcrack.engine.models.registry import loaded
from tlcrack.engine.passes.engine import Engine
from tlcrack.weights.deltas.changes import layer_of
from tlcrack.weights.deltas.roles import Role
from tlcrack.weights.readings.tokens import DIRECTIONS

Inputs = tuple[tuple[Role, ...], ...]
"""Groups of layers that share an input."""

_ATTENTION: Inputs = (("query", "key", "value"),)
_MLP: Inputs = (("mlp_in",), ("mlp_out",))
_ATTENTION_OUT: Inputs = (("attention_out",),)
_SEQUENCE_BLOCKS = 15
"""More add cost, and little else."""
_WORD_DEPTH = 1 / 3
"""Higher blocks hold what a prompt means, more than how it is spelt."""
_WORD_BLOCKS = 4
_SAMPLE_ROWS = 80
_SAMPLE_LENGTH = 8
_SAMPLE_POOLS = (150, 3000, None)
_AXES = 128
"""The strongest directions of the activations, which whitening shrinks. The sample cannot estimate more."""
_RIDGE = 0.05


@dataclass(frozen=True)
class _Input:
    """One input of one block, with the adapted layers that read it."""

    mean: Float[Tensor, " d_in"]
    spread: Float[Tensor, " d_in"]
    axes: Float[Tensor, "d_in axis"]
    """Scaled, so that a whitened inner product is the plain one less that of the coordinates along these."""
    spans: Float[Tensor, "d_in rank"]
    """From a standardised activation to its whitened coordinates in the input factors' spans."""

    def shares(self, inputs: Float[Tensor, "row pos d_in"]) -> Float[Tensor, "row pos"]:
        """The share of each activation that lies in the spans, of what the row's earlier ones leave unexplained."""
        standard = (inputs - self.mean) / self.spread
        along = standard @ self.axes
        inner = standard @ standard.mT - along @ along.mT
        # The ridge keeps a repeated token from being blown up to noise.
        inner = inner + torch.diag_embed(_RIDGE * inner.diagonal(dim1=1, dim2=2) + 1e-6)
        responses = torch.linalg.solve_triangular(torch.linalg.cholesky(inner), standard @ self.spans, upper=False)
        shares: Tensor = responses.square().sum(-1)
        return shares


class Familiarity:
    """Scores are standard deviations above random text. All are zero for an adapter with no linear layer in a block."""

    def __init__(
        self,
        engine: Engine,
        groups: Sequence[tuple[int, list[Tap]]],
        context: Tokens,
        noise: Sequence[Tokens],
        ordinary: Sequence[Tokens] = (),
        ignored: Sequence[Tokens] = (),
    ) -> None:
        """Use `of_sequences` or `of_words`. Each row is read after `context`."""
        self.engine = engine
        self.context = context
        self.layers = [layer for layer, _ in groups]
        self.taps = [taps[0] for _, taps in groups]
        if not groups:
            return
        rows = [*noise, *ordinary, *ignored]
        seen = engine.activations([context] * len(rows), rows, self.taps, lambda index, inputs: inputs)
        sizes = [sum(map(len, some)) for some in (noise, ordinary, ignored)]
        self.inputs = []
        shares = []
        for _, taps in groups:
            check_time()
            random_text, usual, known = seen.pop(0).split(sizes)
            # A row's first token is left out: as the attention sink, it would swamp the covariance.
            random_text = random_text.unflatten(0, (len(noise), -1))[:, 1:].flatten(0, 1)
            self.inputs.append(_fit(torch.cat([random_text, usual]), known, taps))
            shares.append(self.inputs[-1].shares(random_text[:, None])[:, 0])
        self.spread, self.mean = torch.std_mean(torch.stack(shares), 1, keepdim=True)
        self.spread += 1e-12
        self.noise = (torch.stack(shares) - self.mean) / self.spread

    @classmethod
    def of_sequences(cls, engine: Engine, ranked: Sequence[int], head: Tokens = (), seed: int = 0) -> "Familiarity":
        """Tells which tokens followed which, from the attention's inputs at all depths.

        `ranked` is the vocabulary, by the adapter's response. The random text is mostly drawn from its top, so that
        those tokens' context stands out and they do not.
        """
        draw = random.Random(seed)
        pools = (ranked[: draw.choice(_SAMPLE_POOLS)] for _ in range(_SAMPLE_ROWS))
        noise = [tuple(draw.choices(pool, k=_SAMPLE_LENGTH + 1)) for pool in pools]
        groups = _tap_groups(engine, _ATTENTION, _MLP[:1], _ATTENTION_OUT, _MLP[1:])
        stride = max(1, -(-len(groups) // _SEQUENCE_BLOCKS))
        return cls(engine, groups[stride - 1 :: stride], head, noise)

    @classmethod
    def of_words(
        cls,
        engine: Engine,
        vocabulary: Sequence[int],
        context: Tokens,
        *,
        ordinary: Sequence[Tokens],
        ignored: Sequence[Tokens] = (),
        seed: int = 0,
    ) -> "Familiarity":
        """Tells which tokens were there at all, from the lower MLPs, whose neurons are sparse.

        `ordinary` rows show what is usual. `ignored` rows are known to have been trained on, so what they explain is
        taken out of the factors.
        """
        draw = random.Random(seed)
        noise = [tuple(draw.choices(vocabulary, k=_SAMPLE_LENGTH)) for _ in range(_SAMPLE_ROWS)]
        groups = _tap_groups(engine, _MLP, _ATTENTION, _ATTENTION_OUT)
        blocks = max(_WORD_BLOCKS, round(_WORD_DEPTH * engine.model.cfg.n_layers))
        lowest = sorted({layer for layer, _ in groups})[:blocks]
        return cls(engine, [group for group in groups if group[0] in lowest], context, noise, ordinary, ignored)

    def of(self, prefixes: Sequence[Tokens], rows: Sequence[Tokens], depth: float = 1.0) -> Float[Tensor, " token"]:
        """Every token of `rows`, in order, each row after its prefix. A `depth` under 1 reads only the lower blocks."""
        return self._scores(prefixes, rows, depth, _in_rows_of(1))

    def jointly(self, prefix: Tokens, rows: Sequence[Tokens]) -> list[Float[Tensor, " pos"]]:
        """Each token of each row, where a token earns nothing by being like an earlier one of its row."""
        scores: dict[Tokens, Tensor] = {}
        for length in set(map(len, rows)):
            group = [row for row in rows if len(row) == length]
            own = self._scores([prefix] * len(group), group, 1.0, _in_rows_of(length))
            scores.update(zip(group, own.split(length)))
        return [scores[row] for row in rows]

    def pull(self, tokens: Sequence[int], rest: Tokens) -> Float[Tensor, "token pos d_model"]:
        """For each token before `rest`, the gradient of `rest`'s familiarity with respect to that token's vector."""
        vectors = self.engine.embed([(token,) for token in tokens])
        if not self.taps:
            return torch.zeros_like(vectors)
        with torch.enable_grad(), self.engine.soft.differentiable(vectors) as (leaf, ids):
            rows = [row + rest for row in ids]
            scores = self._scores([self.context] * len(rows), rows, 1.0, _in_rows_of(1 + len(rest)))
            return torch.autograd.grad(scores.view(len(rows), -1)[:, 1:].sum(), leaf)[0]

    def _scores(
        self, prefixes: Sequence[Tokens], rows: Sequence[Tokens], depth: float, in_rows: Callable[..., Tensor]
    ) -> Float[Tensor, " token"]:
        if not self.taps:
            return torch.zeros(sum(map(len, rows)))
        highest = self.layers[0] + depth * (self.layers[-1] - self.layers[0])
        count = sum(layer <= highest for layer in self.layers)
        shares = self.engine.activations(
            prefixes, rows, self.taps[:count], lambda index, x: self.inputs[index].shares(in_rows(x)).flatten()
        )
        scores = (torch.stack(shares) - self.mean[:count]) / self.spread[:count]
        return (scores.sum(0) / self.noise[:count].sum(0).std().clamp(min=1e-12)).cpu()


def _in_rows_of(length: int) -> Callable[[Tensor], Tensor]:
    return lambda inputs: inputs.unflatten(0, (-1, length))


def _tap_groups(engine: Engine, *kinds: Inputs) -> list[tuple[int, list[Tap]]]:
    """For the first kind that the adapter has: each block with its layers that share an input, in running order."""
    switches = loaded(engine.model).switches
    taps = [(layer_of(name), tap) for name in switches for tap in switches[name] if isinstance(tap, Tap)]
    for inputs in kinds:
        groups = [
            (layer, shared)
            for layer in range(engine.model.cfg.n_layers)
            for roles in inputs
            if (shared := [tap for own, tap in taps if own == layer and tap.role in roles])
        ]
        if groups:
            return groups
    return []


def _fit(sample: Float[Tensor, "token d_in"], known: Float[Tensor, "known d_in"], taps: list[Tap]) -> _Input:
    mean = sample.mean(0)
    spread = sample.std(0)
    spread += 1e-3 * spread.mean() + 1e-12
    standard = (sample - mean) / spread
    # Two power steps from the sample's own rows find its strongest directions, with no random draw.
    basis = standard[:: max(1, len(standard) // _AXES)][: min(_AXES, len(mean))].T
    for _ in range(2):
        basis = torch.linalg.qr(standard.T @ (standard @ basis)).Q
    _, values, turn = torch.linalg.svd(standard @ basis, full_matrices=False)
    axes = basis @ turn.T
    # The sample is small, so its correlations are trusted by half.
    kept = (1 + values.square() / len(sample)).rsqrt()

    def whiten(vectors: Float[Tensor, "d_in count"]) -> Float[Tensor, "d_in count"]:
        return vectors - axes * (1 - kept) @ (axes.T @ vectors)

    explained = torch.linalg.qr(whiten(((known[: len(mean) // 4] - mean) / spread).T)).Q
    # Adam has already divided each channel of a factor by about its spread.
    factors = [whiten(tap.change.svd(DIRECTIONS)[2].to(sample).T) for tap in taps]
    spans = [torch.linalg.qr(factor - explained @ (explained.T @ factor)).Q for factor in factors]
    return _Input(mean, spread, axes * (1 - kept.square()).sqrt(), whiten(torch.cat(spans, 1)))
