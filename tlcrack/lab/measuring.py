"""Any metric, under each of many interventions, in few passes."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tlcrack.core import limits
from tlcrack.core.display import SHOWN_ROWS, Tabular
from tlcrack.core.errors import TlcrackError
from tlcrack.core.memory import FLOAT_BYTES, GIB
from tlcrack.core.positions import Positions
from tlcrack.core.sites import Site
from tlcrack.core.tokens import Tokens
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.exclusive import exclusive
from tlcrack.engine.models.lens import Model
from tlcrack.engine.passes.generate import in_batches
from tlcrack.engine.passes.network import device_of
from tlcrack.engine.passes.plans import padded
from tlcrack.engine.passes.shortcuts import fused_activations, last_mlp_only_at
from tlcrack.engine.passes.tree import Tree
from tlcrack.lab.interventions import Arm, Edit, Intervention, applied, interventions, make_arm, row_number
from tlcrack.lab.prompts import Prompts, token_rows
from tlcrack.lab.sweeping import Progress
from tlcrack.metrics import Metric

_LOGIT_BYTES = GIB
_PASS_TOKENS = 640


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Tabular):
    """A metric under each intervention. With `by_position`, each site has a row for each position."""

    sites: tuple[Intervention, ...]
    factors: tuple[float, ...]
    by_prompt: Float[Tensor, "site factor prompt"]
    baseline: float
    """The unedited model's mean."""
    metric: str
    positions: tuple[int, ...] = ()
    """With `by_position`, each row's."""
    words: tuple[str, ...] = ()
    """The first prompt's tokens, for a view's labels."""

    @property
    def values(self) -> Float[Tensor, "site factor"]:
        """The mean over prompts."""
        return self.by_prompt.mean(-1)

    @property
    def table(self) -> pd.DataFrame:
        """`effect` is the value less the baseline."""
        rows = [
            {"site": str(site), "layer": getattr(site, "layer", None)}
            | {"channel": site.channel if isinstance(site, Site) else None}
            | ({"position": self.positions[index]} if self.positions else {})
            | {"factor": factor, "value": value, "effect": value - self.baseline}
            for index, (site, values) in enumerate(zip(self.sites, self.values.tolist()))
            for factor, value in zip(self.factors, values)
        ]
        return pd.DataFrame(rows)

    @property
    def shown(self) -> pd.DataFrame:
        table = self.table.drop(columns=["layer", "channel"])
        return (
            table.sort_values("effect", key=abs, ascending=False).head(SHOWN_ROWS) if len(table) > SHOWN_ROWS else table
        )

    @property
    def caption(self) -> str:
        count = self.values.numel()
        return f"Unedited, the mean {self.metric} is {self.baseline:.4g}." + f" The largest of {count} effects:" * (
            count > SHOWN_ROWS
        )


def measure(
    model: Model,
    sites: Any,
    *,
    prompts: Prompts,
    metric: Metric,
    factors: Sequence[float] = (0.0,),
    positions: Positions | None = None,
    by_position: bool = False,
    edit: Edit | None = None,
    prompt_format: str | None = None,
    batch_size: int | None = None,
    progress: Progress | None = None,
) -> Effects:
    """`metric(logits, tokens)` with each site scaled by each factor, at every position unless told otherwise.

    `sites` and `edit` are as in `sweep`. `by_position` edits each position in turn, in prompts of one length. Prompts
    are padded on the left, so `logits[:, -1]` is each one's next token. The metric gets them all at once, unless
    their logits pass 1 GiB or `batch_size` rows. See `tlcrack.metrics`.

    >>> heads = tlcrack.Site.heads(model)
    >>> tlcrack.measure(model, heads, prompts=["Hello", "Hi"], metric=tlcrack.metrics.kl).values.shape
    torch.Size([8, 1])
    """
    chosen = interventions(sites)
    rows = list(token_rows(model, prompts, prompt_format))
    width = max(map(len, rows))
    limits.check_count("the number of prompts", len(rows), limits.RUNS)
    limits.check_count("the number of factors", len(factors), limits.RUNS)
    limits.check_count("batch_size", 1 if batch_size is None else batch_size, limits.RUNS)
    if by_position and (positions is not None or min(map(len, rows)) < width):
        raise TlcrackError("by_position takes no positions, and needs prompts with the same number of tokens")
    placed = [(site, place) for site in chosen for place in (range(width) if by_position else [positions])]
    arms = [make_arm(site, float(factor), place, edit) for site, place in placed for factor in factors]
    size = batch_size or max(1, _LOGIT_BYTES // (FLOAT_BYTES * width * model.cfg.d_vocab))

    def run(batch: range) -> Float[Tensor, "arm batch"]:
        job = _Job(model, [rows[index] for index in batch], torch.tensor(batch), metric)
        values = {-1: job.baseline}
        for number, value in job.run(arms):
            values[number] = value
            if progress:
                progress("measure", (batch.start + len(batch) * (len(values) - 1) / len(arms)) / len(rows))
        return torch.stack([values[number] for number in sorted(values)])

    with exclusive(model), torch.no_grad(), fast_linears(model), fused_activations(model):
        baseline, *values = torch.cat(list(in_batches(run, len(rows), size)), 1)
    return Effects(
        sites=tuple(site for site, _ in placed),
        factors=tuple(map(float, factors)),
        by_prompt=torch.stack(values).view(len(placed), len(factors), -1),
        baseline=float(baseline.mean()),
        metric=getattr(metric, "__name__", "metric").replace("<lambda>", "metric").replace("_", " "),
        positions=tuple(range(width)) * len(chosen) * by_position,
        words=tuple(model.tokenizer.decode([token]) for token in rows[0]) if by_position and model.tokenizer else (),
    )


class _Job:
    """One batch of prompts. An arm skips the blocks below its edit, and the logits that the metric does not read."""

    def __init__(self, model: Model, prompts: list[Tokens], rows: Int[Tensor, " batch"], metric: Metric) -> None:
        self.model = model
        self.rows = rows
        self.metric = metric
        self.extras = set(inspect.signature(metric).parameters)
        self.tokens = padded(prompts).to(device_of(model))
        self.tree = Tree(model, max(_PASS_TOKENS, self.tokens.numel()))
        with self.tree.scratch(), self.tree.recording() as self.outputs:
            self.unedited, _ = self.tree.extend(None, self.tokens, keep=self.tokens.shape[1], row=rows)
        self.baseline, self.wanted = self._score(self.unedited.clone())
        self.wanted[:, -1] = True
        self.logits = torch.zeros_like(self.unedited)

    def run(self, arms: list[Arm]) -> Iterator[tuple[int, Tensor]]:
        numbered = sorted(enumerate(arms), key=lambda pair: (pair[1].strengths, pair[1].lowest_layer))
        size = max(1, _PASS_TOKENS // self.tokens.numel())
        for _, alike in groupby(numbered, key=lambda pair: pair[1].strengths):
            for values in in_batches(partial(self._pass, dict(group := list(alike))), len(group), size):
                yield from values.items()

    def _pass(self, group: dict[int, Arm], batch: range) -> dict[int, Tensor]:
        arms = dict(islice(group.items(), batch.start, batch.stop))
        count = len(arms)
        numbers = torch.cat([row_number(number, 0) + self.rows for number in arms])
        layer = min(arm.lowest_layer for arm in arms.values())
        copies = torch.arange(len(self.rows)).repeat(count)
        wanted = self.wanted[copies]
        with (
            applied(self.model, arms),
            self.tree.scratch(),
            self.tree.starting_at(layer, self.outputs, copies),
            last_mlp_only_at(self.model, wanted),
        ):
            logits = self.tree.read(None, self.tokens[copies], wanted, row=numbers)[0].logits()
        values = {}
        for number, own in zip(arms, logits.chunk(count)):
            self.logits[self.wanted] = own
            values[number], read = self._score(self.logits)
            if (read & ~self.wanted).any():
                self.wanted = torch.ones_like(self.wanted)
                return self._pass(group, batch)
        return values

    def _score(self, logits: Float[Tensor, "batch pos vocab"]) -> tuple[Tensor, Bool[Tensor, "batch pos"]]:
        """Each row's value, and the places whose logits the metric read."""
        watched = logits.as_subclass(_Watched)
        watched.read = torch.zeros_like(self.tokens, dtype=torch.bool)
        extras = {"baseline": self.unedited, "rows": self.rows}
        value = self.metric(watched, self.tokens, **{name: extras[name] for name in extras.keys() & self.extras})
        value = torch.as_tensor(value)
        if value.shape != self.rows.shape:
            raise TlcrackError(
                f"the metric gave {list(value.shape)}: it must give one number for each of {len(logits)} rows"
            )
        return value.float().cpu().clone(), watched.read


class _Watched(Tensor):
    """Logits that note which rows and positions are read from them."""

    read: Bool[Tensor, "batch pos"]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if function is Tensor.__getitem__ and isinstance(args[0], cls) and _is_by_place(args[1]):
                args[0].read[args[1][:2]] = True
            elif not isinstance(result, torch.Size | torch.device | torch.dtype | int):
                for logits in tree_leaves((args, kwargs)):
                    if isinstance(logits, cls):
                        logits.read[:] = True
        return result


def _is_by_place(index: Any) -> bool:
    """Whether an index begins with the row and then the position."""
    return isinstance(index, tuple) and all(
        isinstance(part, int | slice | range | list) or (isinstance(part, Tensor) and part.dtype == torch.long)
        for part in index[:2]
    )
