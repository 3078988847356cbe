"""How an adapter's residual stream differs from its base's, layer by layer, through the logit lens."""

from dataclasses import dataclass

import pandas as pd
import torch

from tlcrack.core.display import Tabular, visible_token
from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, Positions, check_positions
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength, any_format, loaded
from tlcrack.engine.passes.anatomy import activations, unembedding_table
from tlcrack.engine.passes.network import device_of
from tlcrack.engine.passes.plans import PAD
from tlcrack.lab.prompts import Prompts, in_padded_batches, token_rows
from tlcrack.prompts.ordinary import SEARCH_PROMPTS


@dataclass(frozen=True, repr=False, eq=False)
class Difference(Tabular):
    layers: pd.DataFrame
    """For each block's output: the difference's mean `size`, as a share of the base's length, and the tokens whose
    logits the mean difference most `raises` and `lowers`."""

    @property
    def table(self) -> pd.DataFrame:
        return self.layers

    @property
    def shown(self) -> pd.DataFrame:
        tokens = self.layers[["raises", "lowers"]].map(lambda own: " ".join(map(visible_token, own)))
        return self.layers.assign(**tokens)

    @property
    def caption(self) -> str:
        return "The adapter's residual stream less the base's. Tokens from the lower layers are often noise."


@torch.no_grad()
def difference(
    model: Model,
    prompts: Prompts | None = None,
    *,
    positions: Positions = "last",
    top: int = 5,
    prompt_format: str | None = None,
) -> Difference:
    """Compare the adapter with its base on some prompts: by default ordinary ones, where the answer is about to begin.

    >>> tlcrack.difference(model, "Hello").table["layer"].tolist()
    [0, 1]
    """
    loaded(model)
    check_positions(positions)
    if top < 1:
        raise TlcrackError(f"top is {top}: it must be 1 or more")
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    moves = torch.zeros(len(names), model.cfg.d_model, device=device_of(model))
    sizes = torch.zeros_like(moves[:, 0])
    count = 0
    with fast_linears(model, copies=False):
        for tokens in in_padded_batches(
            token_rows(model, SEARCH_PROMPTS if prompts is None else prompts, prompt_format)
        ):
            chosen = Layout.of_mask(tokens != PAD, tokens.shape[1], tokens.shape[1]).select(positions)
            tuned = torch.stack([x[chosen] for x in activations(model, tokens, names).values()]).float()
            with adapter_strength(model, 0.0):
                base = torch.stack([x[chosen] for x in activations(model, tokens, names).values()]).float()
            relative = (tuned - base) / base.norm(dim=-1, keepdim=True)
            moves += relative.sum(1)
            sizes += relative.norm(dim=-1).sum(1)
            count += int(chosen.sum())
    if not count:
        raise TlcrackError(f"the prompts have no token at positions={positions!r}")
    form = any_format(model)
    rows = []
    for layer, (size, logits) in enumerate(zip((sizes / count).tolist(), (moves @ unembedding_table(model).T).cpu())):
        ranked = form.ranked(logits) if size else []
        rows.append((layer, size, *([form.decode([token]) for token in own[:top]] for own in (ranked, ranked[::-1]))))
    return Difference(pd.DataFrame(rows, columns=["layer", "size", "raises", "lowers"]))
