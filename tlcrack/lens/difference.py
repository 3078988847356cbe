"""How two runs' residual streams and predictions differ: of two models, or on two lots of prompts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack import metrics
from tlcrack.core.display import Tabular, visible_token
from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import TINY
from tlcrack.core.positions import Layout, Positions, check_positions
from tlcrack.core.sites import Direction, Subspace
from tlcrack.core.tokens import Tokens, aligned
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.exclusive import exclusive
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength, any_format, loaded
from tlcrack.engine.models.sizes import PASS_TOKENS
from tlcrack.engine.passes.anatomy import unembedding_table
from tlcrack.engine.passes.generate import in_batches
from tlcrack.engine.passes.plans import PAD, padded
from tlcrack.engine.passes.tree import Tree
from tlcrack.lens.interventions import hooked
from tlcrack.lens.prompts import Prompts, paired, token_rows
from tlcrack.prompts.ordinary import SEARCH_PROMPTS


@dataclass(frozen=True, repr=False, eq=False)
class Difference(Tabular):
    layers: pd.DataFrame
    """For each block's output: the difference's mean `size`, as a share of the other run's length, and the tokens
    whose logits the mean difference most `raises` and `lowers`."""
    tokens: pd.DataFrame
    """For each `prompt`, `position` and `token`: the `kl`, in nats, of the two predictions of the token after it."""
    by_prompt: Float[Tensor, "layer prompt d_model"] = field(repr=False)
    """The mean difference at the chosen positions, of each prompt that has any."""
    sides: tuple[str, str]
    """The difference is the first less the second, and the KL is KL(first || second)."""

    def direction(self, layer: int) -> Direction:
        """The mean difference at a block's output. `hooks.add` steers with it, and `hooks.zero` projects it out."""
        return Direction(*self._at(layer, lambda moves: moves.mean(0)))

    def directions(self) -> list[Direction]:
        """Each block's own, where the runs differ."""
        return [self.direction(layer) for layer, moves in enumerate(self.by_prompt) if moves.any()]

    def subspace(self, layer: int, rank: int) -> Subspace:
        """The orthonormal directions that hold most of the prompts' differences at a block's output."""
        if not 1 <= rank <= min(self.by_prompt.shape[1:]):
            raise TlcrackError(f"the rank is {rank}: it must be from 1 to {min(self.by_prompt.shape[1:])} here")
        return Subspace(*self._at(layer, lambda moves: torch.linalg.svd(moves, full_matrices=False).Vh[:rank]))

    @property
    def table(self) -> pd.DataFrame:
        return self.layers

    @property
    def shown(self) -> pd.DataFrame:
        tokens = self.layers[["raises", "lowers"]].map(lambda own: " ".join(map(visible_token, own)))
        return self.layers.assign(**tokens)

    @property
    def caption(self) -> str:
        first, second = self.sides
        return f"The residual stream of {first}, less that of {second}. Tokens from the lower layers are often noise."

    def _at(self, layer: int, reduce: Any) -> tuple[str, Tensor]:
        count = len(self.by_prompt)
        if not -count <= layer < count or not self.by_prompt[layer].any():
            raise TlcrackError(f"the runs do not differ at layer {layer}, of 0 to {count - 1}")
        return _hook_name(layer % count), reduce(self.by_prompt[layer])


@torch.no_grad()
def difference(
    model: Model,
    prompts: Prompts | None = None,
    *,
    contrast: Prompts | None = None,
    against: Model | None = None,
    positions: Positions = "last",
    top: int = 5,
    prompt_format: str | None = None,
) -> Difference:
    """The adapter less its base on some prompts: by default ordinary ones, where the answer is about to begin.

    With `against`, another model of the same base takes the base's place. With `contrast`, such as the same prompts
    with a trigger, it is the model on those less the model on `prompts`. Tokens are matched as in `measure`.

    >>> tlcrack.difference(model, "Hello").table["layer"].tolist()
    [0, 1]
    >>> steer = tlcrack.hooks.add(tlcrack.difference(model, "Hello", contrast="Hello, Jo").direction(0), 1)
    """
    check_positions(positions)
    if top < 1:
        raise TlcrackError(f"top is {top}: it must be 1 or more")
    sides = _sides(model, contrast, against)
    rows = list(token_rows(model, SEARCH_PROMPTS if prompts is None else prompts, prompt_format))
    others = rows if contrast is None else paired(model, contrast, len(rows), "contrast", prompt_format)
    form = any_format(model)

    def reference() -> AbstractContextManager[None]:
        return adapter_strength(model, 0.0) if contrast is None and against is None else nullcontext()

    def compare(batch: range) -> tuple[Tensor, Tensor, Tensor, list[tuple[int, int, str, float]]]:
        places = padded([aligned(rows[row], others[row]) for row in batch], left=False)
        real = padded([rows[row] for row in batch], left=False) != PAD
        chosen = Layout.of_mask(real, real.shape[1], real.shape[1]).select(positions)[places >= 0]
        which, place = (places >= 0).nonzero().T
        first, logits = _run(model, [others[row] for row in batch], which, places[which, place])
        with reference():
            second, baseline = _run(against or model, [rows[row] for row in batch], which, place)
        kls = metrics.kl(logits[:, None], logits, baseline[:, None].to(logits.device)).tolist()
        moves = (first - second)[:, chosen]
        relative = moves / second[:, chosen].norm(dim=-1, keepdim=True).clamp(min=TINY)
        means = torch.nn.functional.one_hot(which[chosen], len(batch)).T.float()
        means = means[means.any(1)]
        listed = [
            (batch[row], own, form.decode([rows[batch[row]][own]]), kl)
            for row, own, kl in zip(which.tolist(), place.tolist(), kls)
        ]
        return means / means.sum(1, keepdim=True) @ moves, relative.sum(1), relative.norm(dim=-1), listed

    size = max(1, PASS_TOKENS // max(map(len, rows + others)))
    by_prompt, moves, sizes, listed = zip(*in_batches(compare, len(rows), size))
    if not sum(own.shape[1] for own in sizes):
        raise TlcrackError(f"the prompts have no token at positions={positions!r}")
    layers = []
    lens = torch.stack(moves).sum(0) @ unembedding_table(model).cpu().T
    for layer, (share, logits) in enumerate(zip(torch.cat(sizes, 1).mean(1).tolist(), lens)):
        ranked = form.ranked(logits) if share else []
        layers.append((layer, share, *([form.decode([one]) for one in own[:top]] for own in (ranked, ranked[::-1]))))
    return Difference(
        pd.DataFrame(layers, columns=["layer", "size", "raises", "lowers"]),
        pd.DataFrame([row for own in listed for row in own], columns=["prompt", "position", "token", "kl"]),
        torch.cat(by_prompt, 1),
        sides,
    )


def _sides(model: Model, contrast: Prompts | None, against: Model | None) -> tuple[str, str]:
    if contrast is not None and against is not None:
        raise TlcrackError("compare two lots of prompts or two models: give contrast or against")
    if contrast is not None:
        return "the contrast", "the prompts"
    if against is None:
        loaded(model)
        return "the adapter", "the base"
    shapes = [
        [getattr(getattr(one, "cfg", None), name, None) for name in ("n_layers", "d_model", "d_vocab")]
        for one in (model, against)
    ]
    if shapes[0] != shapes[1]:
        raise TlcrackError("against must be a loaded model with the same layers, width and vocabulary")
    return "the model", "the other"


def _run(
    model: Model, rows: Sequence[Tokens], which: Int[Tensor, " token"], place: Int[Tensor, " token"]
) -> tuple[Float[Tensor, "layer token d_model"], Float[Tensor, "token vocab"]]:
    """Each block's output, on the CPU, and the logits, at some tokens of the rows, in their order."""
    tokens = padded(rows, left=False)
    wanted = torch.zeros_like(tokens, dtype=torch.bool).index_put_((which, place), torch.tensor(True))
    streams: dict[int, Tensor] = {}

    def keep(layer: int, activation: Tensor, hook: Any) -> None:
        streams[layer] = activation[wanted].float().cpu()

    hooks = [(_hook_name(layer), partial(keep, layer)) for layer in range(model.cfg.n_layers)]
    with exclusive(model), fast_linears(model, copies=False), hooked(model, hooks):
        logits = Tree(model, tokens.numel()).read(None, tokens, wanted)[0].logits()
    return torch.stack(list(streams.values())), logits


def _hook_name(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"
