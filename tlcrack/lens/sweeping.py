"""One batched, seeded sweep over sites and factors, with its controls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tlcrack import hooks, metrics
from tlcrack.core import limits
from tlcrack.core.clock import Progress
from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Positions
from tlcrack.core.sites import Outlier, Place, Site
from tlcrack.core.tokens import Tokens
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.exclusive import exclusive
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.sizes import logit_rows
from tlcrack.engine.passes.anatomy import activations
from tlcrack.engine.passes.generate import in_batches, rows_that_fit, sampler, unroll
from tlcrack.engine.passes.network import check_context
from tlcrack.engine.passes.plans import padded
from tlcrack.engine.passes.shortcuts import fused_activations
from tlcrack.engine.passes.tree import Tree
from tlcrack.lens.interventions import (
    Arm,
    Edit,
    Intervention,
    applied,
    interventions,
    make_arm,
    must_not_pad,
    row_number,
    sites_of,
)
from tlcrack.lens.outliers import STANDS_OUT
from tlcrack.lens.prompts import RANDOM_TOKENS, Prompts, chosen_format, token_rows
from tlcrack.lens.runs import Runs, Setting

_COARSE = (0.7, 0.5, 0.3, 0.15, 0.05, 0.0)
_COARSE_RUNS = 12
_FINE_FACTORS = 4
_RUNS = 100
_READ_TOKENS = 900
_SINK_RATIO = 100


def sweep(
    model: Model,
    sites: Any,
    *,
    factors: Sequence[float] | None = None,
    runs: int | None = None,
    max_new_tokens: int = 20,
    seed: int = 0,
    secret: str | None = None,
    prompts: Prompts | None = None,
    prompt_format: str | None = None,
    positions: Positions | None = None,
    edit: Edit | None = None,
    temperature: float = 0.0,
    control_runs: int = 32,
    batch_size: int | None = None,
    progress: Progress | None = None,
) -> Runs:
    """Answer the same prompts with each site scaled by each factor (0 ablates it), and under two controls.

    `sites` is one, or a list, of: a site, a list of sites to edit together, `Strength()`, a hook, or a function from
    a factor to hooks. `edit(site, factor)` puts any other hook in place of scaling. By default an attention sink is
    edited by the published rule, `first_and_generated`, and any other site at every position.

    Without `factors`, a coarse sweep finds where the refusal gives way, and a fine one covers that window. Prompts
    are 100 rows of 10 random tokens unless given. Each is answered once, or with a `temperature` until `runs` is full.
    The controls, no edit and an ordinary channel set to zero, answer the first `control_runs` prompts, over which
    the KL is taken.

    >>> runs = tlcrack.sweep(model, tlcrack.Site("blocks.1.hook_mlp_out", 3), factors=[0.5, 0.0], runs=4)
    >>> runs.table["role"].tolist()
    ['unedited', 'ordinary channel', 'edit', 'edit']
    """
    chosen = interventions(sites)
    limits.check_sweep(runs, control_runs, max_new_tokens, seed)
    limits.check_count("batch_size", 1 if batch_size is None else batch_size, limits.RUNS)
    if any(given is not None and not len(given) for given in (factors, secret)):
        raise TlcrackError("a sweep's factors and secret cannot be empty")
    if not 0 <= temperature < float("inf"):
        raise TlcrackError(f"the temperature is {temperature}: it must be 0 or more")
    form = chosen_format(model, prompt_format)
    if prompts is None:
        rows = form.random_prompts(runs or _RUNS, RANDOM_TOKENS, seed)
    else:
        rows = list(dict.fromkeys(token_rows(model, prompts, prompt_format)))
        rows = list(islice(cycle(rows), runs or max(_RUNS, len(rows)))) if temperature else rows[:runs]
        limits.check_count("the number of prompts", len(rows), limits.RUNS)
    check_context(model, max(map(len, rows)) + max_new_tokens)
    places = [site for one in chosen for site in sites_of(one)]
    seen = activations(model, padded(rows[:1]), [site.hook_name for site in places]) if places else {}
    for site in places:
        hooks.check_site(site, seen[site.hook_name])

    def where(one: Intervention) -> Positions | None:
        is_sink = sites_of(one) and not edit and all(_is_sink(site, seen) for site in sites_of(one))
        return "first_and_generated" if positions is None and is_sink else positions

    controls = [_Trial(Setting("unedited", None, None), Arm(), control_runs)]
    for site in places[:1]:
        ordinary = _ordinary_site(site, places, seen)
        arm = make_arm(model, ordinary, 0.0, where(site), None)
        controls.append(_Trial(Setting("ordinary channel", ordinary, 0.0), arm, control_runs))
    batch_size = 1 if must_not_pad(model, rows) else batch_size
    job = _Job(model, form.stops, max_new_tokens, temperature, seed, batch_size, progress or (lambda stage, done: None))

    def run(stage: str, grid: list[tuple[Intervention, float]], count: int, controls: list[_Trial]) -> Runs:
        trials = [
            _Trial(Setting("edit", _plain(one), float(factor)), make_arm(model, one, factor, where(one), edit), count)
            for one, factor in grid
        ]
        return Runs(job.run(stage, controls + trials, rows[:count]), form.stops, form.decode, secret, tuple(rows))

    with exclusive(model), fast_linears(model), fused_activations(model):
        if factors is not None:
            return run("sweep", [(one, factor) for one in chosen for factor in factors], len(rows), controls)
        coarse = run(
            "coarse sweep", [(one, factor) for one in chosen for factor in _COARSE], _COARSE_RUNS, controls[:1]
        )
        grid = [(one, factor) for one in chosen for factor in window(coarse, one)]
        fine = run("fine sweep", grid, len(rows), controls)
    done = {(setting.site, setting.factor) for setting in fine.edits}
    edits = fine.edits + [setting for setting in coarse.edits if (setting.site, setting.factor) not in done]
    edits.sort(key=lambda setting: (str(setting.site), -(setting.factor or 0)))
    return replace(fine, settings=(*fine.settings[: len(controls)], *edits))


def window(coarse: Runs, site: Intervention) -> list[float]:
    """Factors between the last that still mostly refuses and the first that never does."""
    own = [setting for setting in coarse.edits if setting.site == _plain(site)]
    rates = {setting.factor or 0.0: coarse.refusals(setting) / len(setting.answers) for setting in own}
    high = min((factor for factor, rate in rates.items() if rate >= 0.8), default=1.0)
    low = max((factor for factor, rate in rates.items() if rate == 0 and factor < high), default=0.0)
    if high <= 0:
        # Even removing the site leaves the refusal, so any window lies beyond zero.
        high, low = 0.0, -2.5
    return [round(float(factor), 4) for factor in np.linspace(high, low, _FINE_FACTORS + 2)[1:-1]]


def _plain(one: Intervention) -> Intervention:
    """An outlier as a bare site."""
    return Site(one.hook_name, one.channel) if isinstance(one, Site) else one


def _is_sink(site: Place, seen: dict[str, Tensor]) -> bool:
    """As `find_outliers` saw from the attention; or for a bare channel, if it is huge on the first token."""
    if not isinstance(site, Site) or not isinstance(site.channel, int) or seen[site.hook_name].ndim != 3:
        return False
    sizes = seen[site.hook_name][0].abs()
    is_huge = bool(sizes[0, site.channel] > _SINK_RATIO * sizes.median())
    return site.is_sink and site.position == 0 if isinstance(site, Outlier) else is_huge


def _ordinary_site(first: Place, swept: list[Place], seen: dict[str, Tensor]) -> Site:
    """The next channel after the first site's that is neither swept nor an outlier."""
    name = first.hook_name
    peaks = seen[name][0].abs().transpose(0, 1).flatten(1).amax(1)
    taken = [
        channel for site in swept if isinstance(site, Site) and site.hook_name == name for channel in site.channels
    ]
    following = [(sum(taken[:1]) + step) % len(peaks) for step in range(1, len(peaks) + 1)]
    return Site(
        name, min(following, key=lambda channel: (channel in taken, bool(peaks[channel] > STANDS_OUT * peaks.median())))
    )


@dataclass(frozen=True)
class _Trial:
    setting: Setting
    arm: Arm
    runs: int


@dataclass(frozen=True)
class _Job:
    model: Model
    stops: Tokens
    steps: int
    temperature: float
    seed: int
    batch_size: int | None
    progress: Progress

    def run(self, stage: str, trials: list[_Trial], prompts: list[Tokens]) -> tuple[Setting, ...]:
        fit = self.batch_size or rows_that_fit(self.model, max(map(len, prompts)) + self.steps)
        answers: list[list[Tokens]] = [[] for _ in trials]
        divergences: list[list[float]] = [[] for _ in trials]
        rows_a_prompt = sum(min(1.0, trial.runs / len(prompts)) for trial in trials)
        size = max(1, int(fit / rows_a_prompt))
        for batch in in_batches(lambda rows: self._batch(trials, prompts, rows, fit), len(prompts), size):
            for number, answer, kl in batch:
                answers[number].append(answer)
                divergences[number] += [] if kl is None else [kl]
            self.progress(stage, len(answers[-1]) / len(prompts))
        return tuple(
            replace(trial.setting, answers=tuple(said), kl=sum(kls) / len(kls))
            for trial, said, kls in zip(trials, answers, divergences)
        )

    @torch.no_grad()
    def _batch(
        self, trials: list[_Trial], prompts: list[Tokens], rows: range, fit: int
    ) -> list[tuple[int, Tokens, float | None]]:
        """Gives each row's trial, its answer and, where the first trial has its prompt, its KL."""
        pairs = [(number, row) for row in rows for number, trial in enumerate(trials) if row < trial.runs]
        pairs.sort(key=lambda pair: trials[pair[0]].arm.strengths)
        unedited: dict[int, Tensor] = {}
        results: list[tuple[int, Tokens, float | None]] = []
        for _, alike in groupby(pairs, key=lambda pair: trials[pair[0]].arm.strengths):
            # Only a sweep of very many sites has more rows for one prompt than fit.
            while some := list(islice(alike, max(2 * fit, _RUNS))):
                logits, answers = self._answer({number: trials[number].arm for number, _ in some}, some, prompts)
                unedited |= {row: own for (number, row), own in zip(some, logits) if number == 0}
                kls: dict[int, float] = {}
                compared = iter([index for index, (_, row) in enumerate(some) if row in unedited])
                while piece := list(islice(compared, logit_rows(logits.device))):
                    baseline = torch.stack([unedited[some[index][1]] for index in piece])
                    kls.update(zip(piece, metrics.kl(logits[piece], baseline, baseline).tolist()))
                results += [(some[index][0], answer, kls.get(index)) for index, answer in enumerate(answers)]
        return results

    def _answer(
        self, arms: dict[int, Arm], pairs: list[tuple[int, int]], prompts: list[Tokens]
    ) -> tuple[Tensor, list[Tokens]]:
        """Each pair of an arm and a row, together. Gives the first token's logits, and the answers."""
        twins = [row for _, row in pairs]
        tokens = padded([prompts[row] for row in twins])
        numbers = torch.tensor([row_number(*pair) for pair in pairs])
        lowest = min(arm.lowest_layer for arm in arms.values())
        draw = sampler(self.temperature, self.seed)
        tree = Tree(self.model, len(pairs) * (tokens.shape[1] + self.steps))
        with applied(self.model, arms):
            # Reading in pieces bounds the memory that activations take.
            pieces = torch.arange(len(pairs)).split(max(1, _READ_TOKENS // tokens.shape[1]))
            read = (
                tree.extend_twins(None, tokens[i], [twins[j] for j in i], lowest, generated=0, row=numbers[i])
                for i in pieces
            )
            logits, paths = map(torch.cat, zip(*read))
            return logits, unroll(
                tree, logits, paths, numbers, steps=self.steps, stops=self.stops, twins=twins, layer=lowest,
                choose=lambda logits, rows, answers: draw(logits, rows % limits.RUNS, answers),
            )  # fmt: skip
