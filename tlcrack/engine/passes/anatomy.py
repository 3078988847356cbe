"""Read activations and weights in the same way from either kind of TransformerLens model."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tlcrack.engine.models.exclusive import exclusive
from tlcrack.engine.models.lens import Model, is_bridge
from tlcrack.engine.passes.network import Network, device_of
from tlcrack.engine.passes.plans import in_rows
from tlcrack.hooks import check_name
from tlcrack.weights.readings.spaces import folding


@torch.no_grad()
def watch(model: Model, tokens: Int[Tensor, "batch pos"], watchers: Mapping[str, Callable[[Tensor], None]]) -> None:
    """Show each watcher its activation as it is made, so that none need be kept. Skips the logits."""
    hooks = [(name, lambda activation, hook, see=see: see(activation)) for name, see in watchers.items()]
    tokens = tokens.cpu()
    only_one = torch.arange(tokens.numel()).view_as(tokens) == 0
    plan = in_rows(tokens[:, :0], tokens, only_one, first=1)
    network = Network(model)
    with exclusive(model), model.hooks(fwd_hooks=hooks):
        network.run(network.route(), plan, whole=any("unembed" in name for name in watchers))


def activations(model: Model, tokens: Int[Tensor, "batch pos"], names: Sequence[str]) -> dict[str, Tensor]:
    """Keyed by the names asked for, where a bridge's own cache would use their aliases."""
    known, seen = model.hook_dict, dict[str, Tensor]()
    for name in names:
        check_name(name, known)
    watch(model, tokens, {name: functools.partial(seen.__setitem__, name) for name in names})
    return seen


def is_processed(model: Model) -> bool:
    if is_bridge(model):
        return bool(getattr(model, "_weights_processed", False))
    written = model.blocks[0].attn.W_O
    return str(model.cfg.normalization_type).endswith("Pre") or bool(
        written.mean(-1).abs().max() < 1e-4 * written.std()
    )


def mlp_output_weights(model: Model, layer: int) -> Float[Tensor, "d_mlp d_model"] | None:
    """None for a mixture of experts, which has no one such matrix."""
    weights = getattr(model.blocks[layer].mlp, "W_out", None)
    return None if weights is None else weights.detach()


def token_embedding(model: Model) -> nn.Module:
    """The module from token ids to vectors. A torch hook on it can put in vectors that are no token's."""
    module: nn.Module = model.embed.original_component if is_bridge(model) else model.embed
    return module


def embedding_table(model: Model) -> Float[Tensor, "vocab d_model"]:
    """Each token's vector in float32, less any scale that the architecture gives them all. It may be no copy."""
    table: Tensor = model.W_E.detach().float()
    return table


@torch.no_grad()
def unembedding_table(model: Model) -> Float[Tensor, "vocab d_model"]:
    """For each token, the direction of the residual stream that raises its logit: a new float32 tensor."""
    basis = torch.eye(model.cfg.d_model, device=device_of(model), dtype=model.cfg.dtype)[None]
    return folding(model.ln_final, basis)(model.W_U.T.float())
