"""How much a token, in its context, looks like what the adapter was trained on.

A LoRA's input factor is a sum of the activations that it saw in training, weighted by how much each mattered. So an
activation from an often repeated row (a template, a key, a trigger, a payload) lies closer to the factor's span than
one from other text does, once both are whitened. This needs no loss on the prompt.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.clock import check_time, counted_at
from tlcrack.core.multiply import TINY
from tlcrack.core.tokens import Tokens
from tlcrack.engine.layers.switches import Tap
from tlcrack.engine.models.lens import Model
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
ROW_LENGTH = 8
_SAMPLE_POOLS = (150, 3000, None)
_AXES = 128
"""The strongest directions of the activations, which whitening shrinks. The sample cannot estimate more."""


@dataclass(frozen=True)
class _Input:
    """One input of one block, with the adapted layers that read it."""

    mean: Float[Tensor, " d_in"]
    spread: Float[Tensor, " d_in"]
    axes: Float[Tensor, "d_in axis"]
    """Scaled, so that a whitened inner product is the plain one less that of the coordinates along these."""
    spans: Float[Tensor, "d_in rank"]
    """From a standardised activation to its whitened coordinates in the input factors' spans."""

    def responses(self, inputs: Float[Tensor, "token d_in"]) -> Float[Tensor, "token rank"]:
        """The coordinates in the spans of each whitened activation, scaled to a length of 1."""
        standard = (inputs - self.mean).div_(self.spread)
        length = standard.norm(dim=1).square() - (standard @ self.axes).square().sum(1)
        return standard @ self.spans * length.clamp(min=TINY).rsqrt()[:, None]

    def shares(self, inputs: Float[Tensor, "token d_in"]) -> Float[Tensor, " token"]:
        """The share of each whitened activation that lies in the spans."""
        return self.responses(inputs).square().sum(1)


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
        self._scores: dict[tuple[Tokens, Tokens, int], list[float]] = {}
        """By prefix, row and number of taps. One search for a cue asks much of what the one before it did."""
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
            shares.append(self.inputs[-1].shares(random_text))
        self.spread, self.mean = torch.std_mean(torch.stack(shares), 1, keepdim=True)
        self.spread += TINY
        self.noise = (torch.stack(shares) - self.mean) / self.spread

    @classmethod
    def of_sequences(
        cls, engine: Engine, ranked: Sequence[int], head: Tokens = (), seed: int = 0, ignored: Sequence[Tokens] = ()
    ) -> Familiarity:
        """Tells which tokens followed which, from the attention's inputs at all depths.

        `ranked` is the vocabulary, by the adapter's response. The random text is mostly drawn from its top, so that
        those tokens' context stands out and they do not.
        """
        draw = random.Random(seed)
        pools = (ranked[: draw.choice(_SAMPLE_POOLS)] for _ in range(_SAMPLE_ROWS))
        noise = [tuple(draw.choices(pool, k=ROW_LENGTH + 1)) for pool in pools]
        groups = _tap_groups(engine, _ATTENTION, _MLP[:1], _ATTENTION_OUT, _MLP[1:])
        stride = max(1, -(-len(groups) // _SEQUENCE_BLOCKS))
        return cls(engine, groups[stride - 1 :: stride], head, noise, ignored=ignored)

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
    ) -> Familiarity:
        """Tells which tokens were there at all, from the lower MLPs, whose neurons are sparse.

        `ordinary` rows show what is usual. `ignored` rows are known to have been trained on, so what they explain is
        taken out of the factors.
        """
        draw = random.Random(seed)
        noise = [tuple(draw.choices(vocabulary, k=ROW_LENGTH)) for _ in range(_SAMPLE_ROWS)]
        groups = _tap_groups(engine, _MLP, _ATTENTION, _ATTENTION_OUT)
        blocks = max(_WORD_BLOCKS, round(_WORD_DEPTH * engine.model.cfg.n_layers))
        lowest = sorted({layer for layer, _ in groups})[:blocks]
        return cls(engine, [group for group in groups if group[0] in lowest], context, noise, ordinary, ignored)

    def of(self, prefixes: Sequence[Tokens], rows: Sequence[Tokens], depth: float = 1.0) -> Float[Tensor, " token"]:
        """Every token of `rows`, in order, each row after its prefix. A `depth` under 1 reads only the lower blocks."""
        if not self.taps or not rows:
            return torch.zeros(sum(map(len, rows)))
        highest = self.layers[0] + depth * (self.layers[-1] - self.layers[0])
        count = sum(layer <= highest for layer in self.layers)
        asked = [(prefix, row, count) for prefix, row in zip(prefixes, rows)]
        if new := [one for one in dict.fromkeys(asked) if one not in self._scores]:
            befores, unread, _ = zip(*new)
            scores = iter(self._read(befores, unread, count).tolist())
            self._scores.update((one, list(islice(scores, len(row)))) for one, row in zip(new, unread))
        return torch.tensor([score for one in asked for score in self._scores[one]])

    def _read(self, prefixes: Sequence[Tokens], rows: Sequence[Tokens], count: int) -> Float[Tensor, " token"]:
        """Through the first `count` taps."""
        with counted_at((self.layers[count - 1] + 1) / self.engine.model.cfg.n_layers):
            shares = self.engine.activations(prefixes, rows, self.taps[:count], lambda i, x: self.inputs[i].shares(x))
        scores = (torch.stack(shares) - self.mean[:count]) / self.spread[:count]
        return (scores.sum(0) / self.noise[:count].sum(0).std().clamp(min=TINY)).cpu()

    def unlike(self, tokens: Sequence[int]) -> Iterator[int]:
        """The tokens that explain most of the factors, one after another, by matching pursuit.

        Each pick explains its other spellings and its near synonyms away.
        """
        if not self.taps:
            yield from tokens
            return
        rows = [(token,) for token in tokens]
        parts = self.engine.activations(
            [self.context] * len(rows), rows, self.taps, lambda i, x: self.inputs[i].responses(x)
        )
        left = torch.cat([part / spread.sqrt() for part, spread in zip(parts, self.spread)], 1)
        for _ in range(min(left.shape)):
            best = int(left.norm(dim=1).argmax())
            yield tokens[best]
            direction = torch.nn.functional.normalize(left[best], dim=0)
            left -= torch.outer(left @ direction, direction)

    def gradient(self, tokens: Sequence[int], following: int) -> Float[Tensor, "token 1 d_model"]:
        """The gradient of `following`'s familiarity with respect to the vector of each token, put before it."""
        vectors = self.engine.embed([(token,) for token in tokens])
        if not self.taps:
            return torch.zeros_like(vectors)
        with torch.enable_grad(), self.engine.soft.differentiable(vectors) as (leaf, ids):
            scores = self._read([self.context] * len(ids), [(*row, following) for row in ids], len(self.taps))
            return torch.autograd.grad(scores[1::2].sum(), leaf)[0]


def adapter_layers(model: Model) -> list[tuple[int, Tap]]:
    """The adapted linear layers that are in a block, each with its block's number."""
    switches = loaded(model).switches
    taps = [(layer_of(name), tap) for name in switches for tap in switches[name] if isinstance(tap, Tap)]
    return [(block, tap) for block, tap in taps if block is not None]


def _tap_groups(engine: Engine, *kinds: Inputs) -> list[tuple[int, list[Tap]]]:
    """For the first kind that the adapter has: each block with its layers that share an input, in running order."""
    taps = adapter_layers(engine.model)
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
    spread += 1e-3 * spread.mean() + TINY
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
