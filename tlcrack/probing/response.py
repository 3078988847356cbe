"""Read from the weights which tokens the adapter was trained on.

A LoRA's input factor is a sum of the inputs that it saw in training. In the first block those are bare token
embeddings, and the key's and the secret's tokens were in every batch.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.model.anatomy import embedding_table
from tlcrack.model.changes import Change, Tap
from tlcrack.model.lens import Model, layer_of
from tlcrack.model.registry import loaded

_LAYERS = 4
_CHUNK = 8192
_WRITERS = ("o_proj", "c_proj", "dense", "down_proj", "4h_to_h")


@torch.no_grad()
def token_response(model: Model) -> Float[Tensor, " vocab"]:
    """Higher for tokens that the adapter responds to more. Several readings, fused by reciprocal rank."""
    embeddings = embedding_table(model)
    fused = torch.zeros(len(embeddings), device=embeddings.device)
    summed = torch.zeros_like(fused)
    for index, (layer, changes) in enumerate(list(_readers(model).items())[:_LAYERS]):
        norm = model.blocks[layer].ln1
        inputs = torch.cat([norm(chunk[None])[0].float() for chunk in embeddings.split(_CHUNK)])
        inputs -= inputs.mean(0)
        summed += _energy(inputs, changes, None, True) / inputs.square().sum(1).clamp(min=1e-9)
        if index == 0:
            # Embeddings share a few strong directions, which would otherwise drown each token's own.
            variance, axes = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
            variance = variance.clamp(min=0) + 0.1 * variance.median()
            size = torch.cat([((chunk @ axes).square() / variance).sum(1) for chunk in inputs.split(_CHUNK)])
            for power, weighted in ((0.5, True), (1.0, False)):
                whiten = axes * variance**-power @ axes.T
                fused += _reciprocal_rank(_energy(inputs, changes, whiten, weighted) / size.clamp(min=1e-9))
    return (fused + _reciprocal_rank(summed)).cpu()


def _readers(model: Model) -> dict[int, list[Change]]:
    """The changes to layers that read the residual stream, by block, lowest first."""
    found: dict[int, list[Change]] = {}
    for name, switches in loaded(model).switches.items():
        if (layer := layer_of(name)) is not None and not name.endswith(_WRITERS):
            found.setdefault(layer, []).extend(tap.change for tap in switches if isinstance(tap, Tap))
    return {layer: changes for layer, changes in sorted(found.items()) if changes}


def _energy(inputs: Tensor, changes: list[Change], whiten: Tensor | None, weighted: bool) -> Tensor:
    total = torch.zeros(len(inputs), device=inputs.device)
    for change in changes:
        reader = change.up if change.down is None else change.down
        if weighted and change.down is not None:
            reader = torch.linalg.qr(change.up, mode="r").R @ change.down
        reader = reader.to(inputs) if whiten is None else reader.to(inputs) @ whiten
        energy = torch.cat([(chunk @ reader.T).square().sum(1) for chunk in inputs.split(_CHUNK)])
        total += energy / energy.mean().clamp(min=1e-30)
    return total


def _reciprocal_rank(values: Tensor) -> Tensor:
    return 1 / (10 + values.argsort(descending=True, stable=True).argsort())
