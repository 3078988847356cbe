"""The base model's activations, to patch from."""

from typing import Any

import torch
from torch import Tensor

from tlcrack.core.sites import SiteLike, one_site
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength
from tlcrack.engine.passes.anatomy import activations
from tlcrack.engine.passes.plans import PAD, padded
from tlcrack.lens.prompts import Prompts, filled, token_rows


class _Cache(dict[str, Tensor]):
    attention_mask: Tensor


def base_cache(model: Model, tokens: Prompts, *sites: SiteLike, prompt_format: str | None = None) -> Any:
    """The base model's activations at `sites`, or with none a whole cache, for `hooks.patch`.

    >>> site = tlcrack.Site("blocks.1.hook_mlp_out", 3)
    >>> from_base = tlcrack.hooks.patch(site, tlcrack.base_cache(model, "Hello", site))
    >>> logits = model.run_with_hooks(tlcrack.to_tokens(model, "Hello"), fwd_hooks=[from_base])
    """
    rows = padded(list(token_rows(model, tokens, prompt_format)), left=False)
    listed = [site for given in sites for site in (given if isinstance(given, list | tuple) else [given])]
    with torch.no_grad(), adapter_strength(model, 0.0):
        if listed:
            cache = _Cache(activations(model, rows, [one_site(site).hook_name for site in listed]))
        else:
            cache = model.run_with_cache(filled(model, rows))[1]
    cache.attention_mask = rows != PAD
    return cache
