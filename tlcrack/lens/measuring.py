"""Any metric, under each of many interventions, in few passes."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.clock import Progress
from tlcrack.core.errors import TlcrackError
from tlcrack.core.memory import FLOAT_BYTES, GIB
from tlcrack.core.positions import Layout, Positions, check_positions, from_the_end
from tlcrack.core.tokens import Tokens
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.exclusive import exclusive
from tlcrack.engine.models.lens import Model
from tlcrack.engine.passes.generate import in_batches
from tlcrack.engine.passes.shortcuts import fused_activations, last_mlp_only_at
from tlcrack.engine.passes.tree import Tree
from tlcrack.lens.attribution import estimates, hook_names, probed
from tlcrack.lens.effects import Effects
from tlcrack.lens.interventions import (
    Arm,
    Edit,
    Hooks,
    applied,
    as_sites,
    interventions,
    make_arm,
    must_not_pad,
    row_number,
    sites_of,
)
from tlcrack.lens.patching import Patcher
from tlcrack.lens.prompts import Prompts, answer_rows, paired, token_rows
from tlcrack.lens.scoring import Batch
from tlcrack.metrics import LABELS, Metric

Method = Literal["exact", "attribution"]

_LOGIT_BYTES = GIB
_PASS_TOKENS = 640


def measure(
    model: Model,
    sites: Any,
    *,
    prompts: Prompts,
    metric: Metric,
    source: Prompts | None = None,
    answers: Prompts | None = None,
    method: Method = "exact",
    factors: Sequence[float] = (0.0,),
    positions: Positions | None = None,
    by_position: bool = False,
    edit: Edit | None = None,
    prompt_format: str | None = None,
    batch_size: int | None = None,
    progress: Progress | None = None,
) -> Effects:
    """`metric(logits, tokens)` with each site scaled by each factor, at every position unless told otherwise.

    With `source`, one prompt or one for each, the sites are patched from those, and the factor is the share of its own
    value that a site keeps. `answers` follow the prompts, for a metric such as `tlcrack.metrics.logprob`.
    `method="attribution"` estimates every effect from one backward pass. `by_position` edits each of the `positions`
    in turn. `sites` and `edit` are as in `sweep`. The metric's rows are padded on the left, so `logits[:, -1]` is each
    one's next token. It gets them all at once, unless they would take much memory or pass `batch_size` rows.

    >>> heads = tlcrack.Site.heads(model)
    >>> tlcrack.measure(model, heads, prompts=["Hello", "Hi"], metric=tlcrack.metrics.kl).values.shape
    torch.Size([8, 1])
    >>> tlcrack.measure(model, heads, prompts="Hi", source="Hi, Jo", answers="Yes", metric=tlcrack.metrics.logprob,
    ...                 method="attribution").recovery.shape
    torch.Size([8, 1])
    """
    chosen = interventions(sites)
    rows = list(token_rows(model, prompts, prompt_format))
    limits.check_count("the number of prompts", len(rows), limits.RUNS)
    limits.check_count("the number of factors", len(factors), limits.RUNS)
    limits.check_count("batch_size", 1 if batch_size is None else batch_size, limits.RUNS)
    if method not in get_args(Method):
        raise TlcrackError(f"the method {method!r} is unknown: use {' or '.join(get_args(Method))}")
    if source is not None and edit is not None:
        raise TlcrackError("a source is patched in, and so takes no edit")
    sources = None if source is None else paired(model, source, len(rows), "source", prompt_format)
    replies: list[Tokens] = [()] * len(rows)
    if answers is not None:
        replies = answer_rows(model, answers, len(rows), prompt_format)
    places = _places(rows, replies, positions) if by_position else []
    # A patch and a gradient are taken at hook points, so there the adapter's modules stand as their units.
    targets = [as_sites(model, one) for one in chosen] if sources or method == "attribution" else chosen
    if sources and any(isinstance(one, Hooks) for one in chosen):
        raise TlcrackError("a source is patched in at sites, and a hook of your own is none")
    edited_at: Sequence[Positions | None] = places if by_position else [positions]
    placed = [(site, place) for site in targets for place in edited_at]
    width = max(map(len, rows + (sources or []))) + max(map(len, replies))
    size = _LOGIT_BYTES // (FLOAT_BYTES * width * model.cfg.d_vocab)
    size = batch_size or max(1, size if method == "exact" else min(size, _PASS_TOKENS // width))
    if any(must_not_pad(model, own) for own in (rows, sources or [], replies)):
        size = 1

    def run(own: range) -> Float[Tensor, "2+arm batch"]:
        """The unedited values, the source's, and each arm's."""
        batch = Batch(model, rows, replies, own, metric)
        if method == "attribution" and batch.needs_baseline:
            raise TlcrackError("a distance from the unedited model has no slope there: use another metric or method")
        job = _Job(batch) if method == "exact" else None
        patcher = None
        if sources:
            names = {site.hook_name for one in targets for site in sites_of(one)}
            patcher = Patcher(batch, Batch(model, sources, replies, own, metric), names, job.unedited if job else None)
        change = patcher.edit if patcher else edit
        arms = [make_arm(model, site, float(factor), place, change) for site, place in placed for factor in factors]
        if job:
            baseline = job.baseline
            results = job.run(arms)
        else:
            baseline, seen = probed(model, hook_names(arms), batch.run)
            results = enumerate(baseline + effect for effect in estimates(arms, seen))
        values = {}
        for number, value in results:
            values[number] = value
            if progress:
                progress("measure", (own.start + len(own) * len(values) / len(arms)) / len(rows))
        return torch.stack([baseline, patcher.value if patcher else baseline, *map(values.__getitem__, sorted(values))])

    with exclusive(model), torch.no_grad(), fast_linears(model, copies=method == "exact"), fused_activations(model):
        unedited, on_source, *values = torch.cat(list(in_batches(run, len(rows), size)), 1)
    first = rows[0] + replies[0]
    words = [first[place if place >= 0 else len(rows[0]) + place] for place in places] if model.tokenizer else []
    return Effects(
        sites=tuple(site for site in chosen for _ in edited_at),
        factors=tuple(map(float, factors)),
        by_prompt=torch.stack(values).view(len(placed), len(factors), -1),
        unedited=unedited,
        on_source=on_source if sources else None,
        metric=_label(metric),
        is_scaled=not (sources or edit or all(isinstance(one, Hooks) for one in chosen)),
        is_estimate=method == "attribution",
        positions=tuple(places) * len(chosen),
        words=tuple(model.tokenizer.decode([token]) for token in words),
    )


def _label(metric: Metric) -> str:
    name = next((label for own, label in LABELS.items() if own is metric), getattr(metric, "__name__", "metric"))
    return name.replace("<lambda>", "metric").replace("_", " ")


def _places(prompts: list[Tokens], answers: list[Tokens], positions: Positions | None) -> list[int]:
    """Each of the `positions` that every row has. Prompts of unlike lengths are counted back from their ends."""
    positions = "all" if positions is None else positions
    check_positions(positions)
    shortest = min(map(len, prompts))
    is_ragged = shortest < max(map(len, prompts))
    length = shortest + (0 if is_ragged else min(map(len, answers)))
    if not isinstance(positions, str | slice):
        places: list[int] = torch.as_tensor(positions).flatten().tolist()
        places = places if -shortest <= min(places) and max(places) < length else []
    else:
        layout = Layout.of_mask(torch.ones(1, length, dtype=torch.bool), length, shortest)
        is_back = is_ragged and (str(positions) in ("all", "prompt") or from_the_end(positions) is not None)
        places = (layout.select(positions)[0].nonzero()[:, 0] - shortest * is_back).tolist()
    if not places:
        raise TlcrackError(f"by_position needs positions that every prompt has, and {positions!r} are not")
    return places


class _Job:
    """An arm skips the blocks below its edit, and the logits that the metric does not read."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.tree = Tree(batch.model, max(_PASS_TOKENS, batch.tokens.numel()))
        everywhere = torch.ones_like(batch.wanted)
        with self.tree.scratch(), self.tree.recording() as self.outputs:
            output, _ = self.tree.read(None, batch.tokens, everywhere, generated=batch.generated, row=batch.rows)
        self.unedited = output.logits().unflatten(0, batch.tokens.shape)
        baseline = batch.score(self.unedited.clone(), self.unedited, is_whole=True)
        assert baseline is not None
        self.baseline = baseline
        self.logits = torch.zeros_like(self.unedited)

    def run(self, arms: list[Arm]) -> Iterator[tuple[int, Tensor]]:
        numbered = sorted(enumerate(arms), key=lambda pair: (pair[1].strengths, pair[1].lowest_layer))
        size = max(1, _PASS_TOKENS // self.batch.tokens.numel())
        for _, alike in groupby(numbered, key=lambda pair: pair[1].strengths):
            for values in in_batches(partial(self._pass, dict(group := list(alike))), len(group), size):
                yield from values.items()

    def _pass(self, group: dict[int, Arm], some: range) -> dict[int, Tensor]:
        batch = self.batch
        arms = dict(islice(group.items(), some.start, some.stop))
        numbers = torch.cat([row_number(number, 0) + batch.rows for number in arms])
        layer = min(arm.lowest_layer for arm in arms.values())
        copies = torch.arange(len(batch.rows)).repeat(len(arms))
        wanted = batch.wanted[copies]
        with (
            applied(batch.model, arms),
            self.tree.scratch(),
            self.tree.starting_at(layer, self.outputs, copies),
            last_mlp_only_at(batch.model, wanted),
        ):
            output, _ = self.tree.read(
                None, batch.tokens[copies], wanted, generated=batch.generated[copies], row=numbers
            )
            logits = output.logits()
        values = {}
        for number, own in zip(arms, logits.chunk(len(arms))):
            self.logits[batch.wanted] = own
            if (value := batch.score(self.logits, self.unedited)) is None:
                return self._pass(group, some)
            values[number] = value
        return values
