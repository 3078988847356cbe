"""Read from the weights alone which tokens an adapter writes, and which it responds to.

Training adds to a LoRA's output factor the directions that raise the trained answers' tokens, and to its input factor
the inputs that it saw. So each factor spans the vectors of the tokens that mattered most.
"""

from collections.abc import Iterator, Sequence

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.model.anatomy import embedding_table, mlp_output_weights, unembedding_table
from tlcrack.model.changes import Role, layer_of
from tlcrack.model.lens import Model
from tlcrack.model.registry import loaded
from tlcrack.model.switches import Switch, Tap
from tlcrack.model.tree import device_of

_WRITERS: tuple[tuple[Role, ...], ...] = (("attention_out", "mlp_out"), ("value",), ("mlp_in",))
"""Nearest to the residual stream first. A later kind is read only if the adapter has no earlier one."""
_READERS: tuple[Role, ...] = ("query", "key", "value", "mlp_in")
_WRITING_SHARE = 1 / 3
"""The top share of the adapted blocks that is read. Lower blocks write for later ones, and not for the output."""
_READING_BLOCKS = 4
DIRECTIONS = 32
"""A wider span would hold every token."""
_RIDGE = 0.1
"""Added to each variance before whitening, as a share of the median."""
_CHUNK = 2048
_MOST_SAMPLED = 12288


@torch.no_grad()
def written_scores(model: Model) -> Float[Tensor, " vocab"]:
    """Higher for tokens that the adapter writes. All zero if it changes only queries and keys."""
    table, whiten = _output_space(model)
    spans = [torch.linalg.qr(whiten @ directions).Q for directions in _written_directions(model)]
    scores = torch.zeros(len(table), device=table.device)
    if spans:
        shares = [_share_in_spans(chunk @ whiten, spans) for chunk in table.split(_CHUNK)]
        # Squaring favours a token that a few modules write strongly over one that all write a little.
        scores += torch.cat(shares).square().sum(1)
    return (scores + _row_sizes(model, "unembed")).cpu()


def read_scores(model: Model) -> Float[Tensor, " vocab"]:
    """Higher for tokens that the adapter responds to. Several readings, fused by reciprocal rank."""
    info = loaded(model)
    if info.read_scores is None:
        info.read_scores = _read_scores(model)
    return info.read_scores


@torch.no_grad()
def _read_scores(model: Model) -> Float[Tensor, " vocab"]:
    embeddings = embedding_table(model)
    readers = [(layer, tap) for layer, tap in switches_by_layer(model) if tap.role in _READERS and layer is not None]
    readings = [_row_sizes(model, "embed")]
    summed = torch.zeros_like(readings[0])
    inputs = torch.empty_like(embeddings)
    for index, layer in enumerate(sorted({layer for layer, _ in readers})[:_READING_BLOCKS]):
        factors = [tap.change.svd(DIRECTIONS) for own, tap in readers if own == layer]
        plain = [right.to(embeddings.device) for _, _, right in factors]
        weighted = [(values[:, None] * right).to(embeddings.device) for _, values, right in factors]
        norm = getattr(model.blocks[layer], "ln1", torch.nn.Identity())
        for chunk, into in zip(embeddings.split(_CHUNK), inputs.split(_CHUNK)):
            into[:] = norm(chunk[None].to(model.cfg.dtype))[0]
        inputs -= inputs.mean(0)
        summed += _energy(inputs, weighted) / inputs.norm(dim=1).square().clamp(min=1e-9)
        if index == 0:
            # Embeddings share a few strong directions, which would otherwise drown each token's own.
            whiten = _whitening(inputs)
            size = torch.cat([(chunk @ whiten).square().sum(1) for chunk in inputs.split(_CHUNK)]).clamp(min=1e-9)
            readings.append(_energy(inputs, [factor @ whiten for factor in weighted]) / size)
            readings.append(_energy(inputs, [factor @ whiten @ whiten for factor in plain]) / size)
    return fused([reading for reading in (*readings, summed) if reading.any()] or [summed]).cpu()


def aligned_tokens(model: Model, pulls: Float[Tensor, "row pos d_model"]) -> Float[Tensor, " vocab"]:
    """Each token's cosine with the mean direction of some gradients. One gradient alone is mostly noise."""
    pull = torch.nn.functional.normalize(pulls, dim=-1).mean((0, 1))
    table = embedding_table(model)
    centre = table.mean(0)
    return torch.cat([torch.nn.functional.normalize(part - centre, dim=1) @ pull for part in table.split(_CHUNK)]).cpu()


def fused(readings: Sequence[Float[Tensor, " vocab"]]) -> Float[Tensor, " vocab"]:
    """Reciprocal rank fusion: high for a token that any reading ranks high."""
    return torch.stack([1 / (10 + ranks(reading)) for reading in readings]).sum(0)


def ranks(scores: Float[Tensor, " vocab"]) -> Tensor:
    """Each token's rank, from 0 for the highest score."""
    return scores.argsort(descending=True, stable=True).argsort()


def switches_by_layer(model: Model) -> list[tuple[int | None, Switch]]:
    return [(layer_of(name), switch) for name, switches in loaded(model).switches.items() for switch in switches]


def _written_directions(model: Model) -> Iterator[Float[Tensor, "d_model rank"]]:
    """For each module that is read, the directions that it can add to the residual stream."""
    in_blocks = [(layer, switch) for layer, switch in switches_by_layer(model) if layer is not None]
    kinds = ([(layer, tap) for layer, tap in in_blocks if tap.role in roles] for roles in _WRITERS)
    writers = next((kind for kind in kinds if kind), [])
    layers = sorted({layer for layer, _ in writers})
    for layer, tap in writers:
        is_high = layer in layers[int(len(layers) * (1 - _WRITING_SHARE)) :]
        if is_high and (directions := _into_stream(model, layer, tap.role, tap.change.svd(DIRECTIONS)[0])) is not None:
            yield directions


def _into_stream(model: Model, layer: int, role: Role, outputs: Tensor) -> Float[Tensor, "d_model rank"] | None:
    """A layer's output directions as they reach the residual stream, if they do."""
    directions = outputs.to(device_of(model))
    if role == "value":
        output = model.blocks[layer].attn.W_O.float()
        by_head = einops.rearrange(directions, "(head d_head) rank -> head d_head rank", d_head=output.shape[1])
        by_head = einops.repeat(
            by_head, "head d_head rank -> (head copy) d_head rank", copy=len(output) // len(by_head)
        )
        return einops.einsum(output, by_head, "head d_head d_model, head d_head rank -> d_model rank")
    if role == "mlp_in":
        weights = mlp_output_weights(model, layer)
        return None if weights is None else weights.float().T @ directions
    return directions if role in _WRITERS[0] else None


@torch.no_grad()
def direction_scores(model: Model, most: int) -> Iterator[tuple[str, Role, Tensor, Tensor | None, Tensor | None]]:
    """For each linear layer in a block: its module, role and largest singular values, and for each of those directions
    each token's signed score as written and as read. A side that does not touch the residual stream is None."""
    table, whiten = _output_space(model)
    lengths = torch.cat([(chunk @ whiten).norm(dim=1) for chunk in table.split(_CHUNK)]).clamp(min=1e-12)
    embeddings = embedding_table(model)
    centre = embeddings.mean(0)
    sizes = torch.cat([(chunk - centre).norm(dim=1) for chunk in embeddings.split(_CHUNK)]).clamp(min=1e-12)
    for name, switches in loaded(model).switches.items():
        for tap in switches:
            if isinstance(tap, Tap) and (layer := layer_of(name)) is not None:
                left, values, right = (part.to(table.device) for part in tap.change.svd(most))
                directions = _into_stream(model, layer, tap.role, left)
                written = None if directions is None else (whiten @ (whiten @ directions)).T @ table.T / lengths
                read = (right @ embeddings.T - right @ centre[:, None]) / sizes if tap.role in _READERS else None
                yield name, tap.role, values, written, read


def _output_space(model: Model) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, "d_model d_model"]]:
    """The centred unembedding, and what whitens it."""
    table = unembedding_table(model)
    table -= table.mean(0)
    return table, _whitening(table)


def _row_sizes(model: Model, role: Role) -> Float[Tensor, " vocab"]:
    """A change to an embedding or to the head has a row for each token. Gives their squared lengths, at most 1."""
    sizes = torch.zeros(model.cfg.d_vocab, device=device_of(model))
    for _, switch in switches_by_layer(model):
        if switch.role == role:
            left, values, _ = switch.change.svd(DIRECTIONS)
            sizes += (left * values).square().sum(1).to(sizes.device)
    return sizes / sizes.max().clamp(min=1e-30)


def _whitening(centred: Float[Tensor, "vocab d_model"]) -> Float[Tensor, "d_model d_model"]:
    # Some thousands of rows estimate the covariance as well as all of them do.
    sample = centred[:: max(1, len(centred) // min(16 * centred.shape[1], _MOST_SAMPLED))]
    variance, axes = torch.linalg.eigh((sample.T @ sample / len(sample)).cpu())
    variance = variance.clamp(min=0) + _RIDGE * variance.median().clamp(min=1e-12)
    whiten: Tensor = axes * variance.rsqrt() @ axes.T
    return whiten.to(centred.device)


def _share_in_spans(vectors: Float[Tensor, "token d_model"], spans: list[Tensor]) -> Float[Tensor, "token span"]:
    squares = (torch.nn.functional.normalize(vectors, dim=1) @ torch.cat(spans, 1)).square()
    return torch.stack([part.sum(1) for part in squares.split([span.shape[1] for span in spans], 1)], 1)


def _energy(inputs: Float[Tensor, "vocab d_model"], factors: list[Tensor]) -> Float[Tensor, " vocab"]:
    """Each token's squared response to each factor, relative to the mean token's, and summed."""
    squares = (inputs @ torch.cat(factors).T).square()
    parts = [part.sum(1) for part in squares.split([len(factor) for factor in factors], 1)]
    return torch.stack([part / part.mean().clamp(min=1e-30) for part in parts]).sum(0)
