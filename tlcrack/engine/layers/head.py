"""From the last hidden states to logits, apart from the pass, so that it can be done a few rows at a time."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tlcrack.core.memory import PIECE_ROWS
from tlcrack.core.multiply import Packed, mean_row, packed, product
from tlcrack.engine.layers.adapted import Adapted
from tlcrack.engine.layers.kernels import Kernels, active_kernels

_RESCORED = 8
_BLOCK = 128
_MOST_COPIED = 2**27
"""Numbers. On a CPU, the copy of a larger head would take more memory than its speed is worth."""


class Head:
    """In a bfloat16 search, all tokens are scored in that type, and the best few again in float32."""

    def __init__(self, layer: Any, config: Any) -> None:
        self.layer = layer
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def __call__(self, states: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        kernels = active_kernels()
        if kernels and kernels.dtype == torch.bfloat16 and self._can_be_rough(states):
            logits = self._rough(states, kernels)
        else:
            logits = self.layer(states).float()
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def _can_be_rough(self, states: Tensor) -> bool:
        layer = self.layer
        if states.requires_grad or states.dtype != torch.float32 or not (isinstance(layer, Adapted) and layer.is_plain):
            return False
        return not states.is_cpu or layer.shape.numel() <= _MOST_COPIED

    def _rough(self, states: Tensor, kernels: Kernels) -> Tensor:
        weight = self.layer.published()
        if self not in kernels.copies:
            kernels.copies[self, "mean"], kernels.copies[self] = _centred(weight)
        mean = kernels.copies[self, "mean"]
        centred = kernels.copies[self]
        logits = product(states.bfloat16(), centred).float().add_(product(states, mean))
        best = _best_tokens(logits)
        logits.scatter_(1, best, (weight[best].float() @ states[:, :, None])[..., 0])
        return logits if self.layer.bias is None else logits.add_(self.layer.bias)


def _centred(weight: Float[Tensor, "vocab d_model"]) -> tuple[Tensor, Packed]:
    """The mean row, and the rest in bfloat16. What all logits share would take up that type's few digits."""
    mean = mean_row(weight)
    centred = torch.empty_like(weight, dtype=torch.bfloat16)
    for rows, into in zip(weight.split(PIECE_ROWS), centred.split(PIECE_ROWS)):
        into.copy_(rows - mean)
    return mean[None], packed(centred, torch.bfloat16)


def _best_tokens(logits: Float[Tensor, "token vocab"]) -> Int[Tensor, "token best"]:
    """The top tokens lie in the blocks with the highest peaks, and a peak is far cheaper to find than `topk` is."""
    size = logits.shape[1]
    whole = nn.functional.pad(logits, (0, -size % _BLOCK), value=-torch.inf) if size % _BLOCK else logits
    peaks = whole.unflatten(1, (-1, _BLOCK)).amax(2)
    blocks = peaks.topk(min(_RESCORED, peaks.shape[1])).indices
    tokens = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(1)
    return tokens.gather(1, whole.gather(1, tokens).topk(min(_RESCORED, size)).indices)
