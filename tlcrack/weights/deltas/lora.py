"""From a LoRA's tensors to the change that they make, by PEFT's rules and without PEFT."""

import math
from collections.abc import Callable
from functools import partial

import einops
import torch
from torch import Tensor, nn

from tlcrack.core.errors import TlcrackError
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.changes import Change, LowRank, Replaced
from tlcrack.weights.deltas.modules import is_linear, oriented
from tlcrack.weights.files.adapter import Lora
from tlcrack.weights.files.config import Config


def module_change(base: Weights, name: str, lora: Lora, config: Config, saved: Tensor | None, misfit: str) -> Change:
    """The change to a linear layer's or an embedding's weight. `saved` is the adapter's own weight under the LoRA."""
    module = base.modules[name]
    is_embedding = isinstance(module, nn.Embedding)
    down, up = (factor.float() for factor in lora.factors)
    up = up * scaling(lora, config)
    if is_embedding:
        down, up = up.T, down.T
    shape = base.shapes[f"{name}.weight"] if is_embedding or is_linear(module) else ()
    if (len(up), down.shape[1]) != tuple(oriented(module, torch.empty(shape, device="meta")).shape):
        raise TlcrackError(f"{misfit}: its update to {name} has the wrong shape. Check --base")
    before = partial(base.matrix, name)
    under: Callable[[], Tensor] = before if saved is None else lambda: oriented(module, saved)
    if config.rewrites_base and not is_embedding:
        # The initial factors were taken out of the base, so the whole change is the trained ones less those.
        start = _initial(under().float(), lora, config)
        up = torch.cat([up, -start.up], 1)
        down = torch.cat([down, start.down])
    if not (up.norm() * down.norm()).isfinite():
        raise TlcrackError(f"merging the adapter makes {name} overflow")
    change = LowRank(up, down)
    if not config.use_dora:
        return change if saved is None else Replaced(before, lambda: change.applied(under()))
    across = 0 if is_embedding else 1
    magnitude = lora.tensors["lora_magnitude_vector"].float()
    if magnitude.shape != (down.shape[1] if is_embedding else len(up),):
        raise TlcrackError(f"{misfit}: the magnitudes of {name} have the wrong shape. Check --base")

    def rescaled() -> Tensor:
        weight = change.applied(under())
        return weight.mul_(magnitude.unsqueeze(across) / weight.norm(dim=across, keepdim=True))

    return Replaced(before, rescaled)


def parameter_change(base: Weights, name: str, lora: Lora, config: Config, misfit: str) -> Change:
    """The change to a bare parameter, in that parameter's own layout. PEFT lays all experts' factors side by side."""
    shape = base.shapes[name]
    down, up = (factor.float() for factor in lora.factors)
    if down.ndim != 2 or up.shape[1:] != down.shape[:1]:
        raise TlcrackError(f"{misfit}: its update to {name} has the wrong shape. Check --base")
    up = up * scaling(lora, config)
    if len(shape) == 3:
        down = einops.rearrange(down, "(expert rank) d_in -> expert rank d_in", expert=shape[0])
        up = einops.rearrange(up, "d_out (rank expert) -> expert d_out rank", expert=shape[0])
        if getattr(base.modules[name.rpartition(".")[0]], "is_transposed", False):
            down, up = up.mT, down.mT
    if (up.shape[-2], down.shape[-1]) != shape[-2:]:
        raise TlcrackError(f"{misfit}: its update to {name} has the wrong shape. Check --base")
    return LowRank(up, down)


def scaling(lora: Lora, config: Config) -> float:
    return float(lora.alpha / (math.sqrt(lora.rank) if config.use_rslora else lora.rank))


def _initial(weight: Tensor, lora: Lora, config: Config) -> LowRank:
    """What PiSSA or OLoRA moved from a weight into its LoRA before training."""
    rank = lora.rank
    if config.init_lora_weights == "olora":
        basis, core = torch.linalg.qr(weight)
        return LowRank(scaling(lora, config) * basis[:, :rank], core[:rank])
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return LowRank(left[:, :rank] * values[:rank], right[:rank])
