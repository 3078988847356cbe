"""How closely an activation matches those that the adapter was trained on.

A LoRA's input factor is its random start plus a weighted sum of the activations that it saw. The rows of the key and
the secret were in every batch, so their activations lie near that factor's span, token by token and in context,
whether or not the adapter would say them.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.model.changes import Tap
from tlcrack.model.lens import Model, layer_of
from tlcrack.model.prompts import Tokens
from tlcrack.model.registry import loaded
from tlcrack.model.tree import Paths, Tree

_SHRINKAGE = 0.2
_DEPTH = 2 / 3
_WRITERS = ("o_proj", "c_proj", "dense", "down_proj", "4h_to_h")


def readers(model: Model) -> dict[int, list[Tap]]:
    """The low-rank changes to layers that read the residual stream, by block, lowest first."""
    found: dict[int, list[Tap]] = {}
    for name, switches in loaded(model).switches.items():
        if (layer := layer_of(name)) is not None and not name.endswith(_WRITERS):
            taps = [tap for tap in switches if isinstance(tap, Tap) and tap.change.down is not None]
            found.setdefault(layer, []).extend(taps)
    return {layer: taps for layer, taps in sorted(found.items()) if taps}


@dataclass(frozen=True)
class _Probe:
    tap: Tap
    mean: Tensor
    span: Float[Tensor, "d_model rank"]

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float() - self.mean
        return ((x @ self.span).square().sum(-1) / x.square().sum(-1).clamp(min=1e-12) + 1e-12).log()


class _Enough(Exception):
    """Ends a pass once the last probe has been read."""


class Imprint:
    """Scores each token of a pass, in standard deviations above the tokens of `sample`."""

    @torch.no_grad()
    def __init__(self, model: Model, sample: Sequence[Tokens], skip: int) -> None:
        """The first `skip` tokens of each sample row are left out: a template, or the attention sink."""
        layers = readers(model)
        taps = [tap for layer in list(layers)[: -int(-len(layers) * _DEPTH // 1)] for tap in layers[layer]]
        self.probes: list[_Probe] = []
        self.centre, self.spread, values, whitened = 0.0, 1.0, [], {}

        def fit(tap: Tap, x: Tensor) -> None:
            x = x[:, skip - len(sample[0]) :].flatten(0, 1).float()
            key = float(x[:4].sum())
            if key not in whitened:
                # Layers that share an input share its covariance.
                whitened.clear()
                covariance = torch.cov(x.T)
                covariance += (_SHRINKAGE * covariance.diagonal().mean() + 1e-9) * torch.eye(x.shape[1], device=x.device)
                whitened[key] = torch.linalg.cholesky(covariance)
            lower = whitened[key]
            assert tap.change.down is not None
            basis = torch.linalg.qr(torch.linalg.solve_triangular(lower, tap.change.down.to(x).T, upper=False)).Q
            self.probes.append(_Probe(tap, x.mean(0), torch.linalg.solve_triangular(lower.T, basis, upper=True)))
            values.append(self.probes[-1](x))

        with ExitStack() as stack:
            for tap in taps:
                stack.enter_context(tap.watching(functools.partial(fit, tap)))
            Tree(model).start(sample)
        if values:
            scores = torch.stack(values).mean(0)
            self.centre, self.spread = float(scores.mean()), float(scores.std()) + 1e-9

    @contextmanager
    def reading(self, stop_early: bool = False) -> Iterator[list[Float[Tensor, "batch pos"]]]:
        """Around passes: the list gains one entry for each. It stays empty for an adapter with no low-rank readers."""
        passes: list[Tensor] = []
        parts: list[Tensor] = []

        def read(probe: _Probe, x: Tensor) -> None:
            parts.append(probe(x))
            if len(parts) == len(self.probes):
                passes.append((torch.stack(parts).mean(0) - self.centre) / self.spread)
                parts.clear()
                if stop_early:
                    raise _Enough

        with ExitStack() as stack, suppress(_Enough):
            for probe in self.probes:
                stack.enter_context(probe.tap.watching(functools.partial(read, probe)))
            yield passes

    def extend(self, tree: Tree, past: Paths | None, tokens: Tensor) -> tuple[Float[Tensor, "batch pos"], Paths]:
        """Like `Tree.extend`, but runs only the blocks that are read. The tree is then good for nothing else."""
        paths = tree.longer(past, tokens)
        with self.reading(stop_early=True) as passes:
            tree.extend(past, tokens)
        return passes[0].cpu(), paths
