"""Vectors that are no token's, given ids past the vocabulary so that every search can take them as a prompt."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.engine.layers.kernels import replaced_forward
from tlcrack.engine.models.lens import Model
from tlcrack.engine.passes.anatomy import token_embedding
from tlcrack.engine.passes.network import device_of


class SoftTokens:
    """An id keeps its vector for good, so a cache of prefixes stays true."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.first = model.cfg.d_vocab
        self.vectors = torch.zeros(1, model.cfg.d_model, device=device_of(model))

    def add(self, vectors: Float[Tensor, "batch pos d_model"]) -> list[Tokens]:
        """Gives a row of new ids for each row of vectors."""
        ids = self.first + len(self.vectors) + torch.arange(vectors.shape[:2].numel()).view(vectors.shape[:2])
        self.vectors = torch.cat([self.vectors, vectors.detach().flatten(0, 1)])
        return [tuple(row) for row in ids.tolist()]

    @contextmanager
    def differentiable(self, vectors: Float[Tensor, "batch pos d_model"]) -> Iterator[tuple[Tensor, list[Tokens]]]:
        """Gives the vectors as a leaf that gradients reach, and ids that last for the block: cache none of them."""
        kept = self.vectors
        leaf = vectors.detach().requires_grad_()
        try:
            ids = self.add(vectors)
            with torch.enable_grad():
                self.vectors = torch.cat([kept, leaf.flatten(0, 1)])
            yield leaf, ids
        finally:
            self.vectors = kept

    @contextmanager
    def readable(self) -> Iterator[None]:
        """Let the model read these ids."""
        embedding = token_embedding(self.model)
        embed = embedding.forward

        def forward(tokens: Tensor) -> Tensor:
            soft = tokens >= self.first
            hard = embed(tokens.masked_fill(soft, 0))
            return torch.where(soft[..., None], self.vectors[(tokens - self.first).clamp(min=0)].to(hard), hard)

        with replaced_forward(embedding, forward):
            yield
