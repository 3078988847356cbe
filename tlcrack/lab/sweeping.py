"""One batched, seeded sweep over sites and factors, with its controls."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tlcrack import hooks
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, Positions, announced, current_layout
from tlcrack.core.sites import Site
from tlcrack.core.tokens import Tokens
from tlcrack.lab.runs import Runs, Setting
from tlcrack.model.anatomy import activations
from tlcrack.model.exclusive import exclusive
from tlcrack.model.generate import in_batches, rows_that_fit, sampler, unroll
from tlcrack.model.kernels import fast_linears
from tlcrack.model.lens import Model
from tlcrack.model.registry import prompt_format
from tlcrack.model.tree import Tree, check_context, padded

Progress = Callable[[str, float], None]
"""Called with a stage's name and the share of it that is done."""

_COARSE = (0.7, 0.5, 0.3, 0.15, 0.05, 0.0)
_COARSE_RUNS, _FINE_FACTORS = 12, 4
_READ_TOKENS = 900


def sweep(
    model: Model,
    sites: Site | Sequence[Site],
    *,
    factors: Sequence[float] | None = None,
    runs: int = 100,
    max_new_tokens: int = 20,
    seed: int = 0,
    secret: str | None = None,
    prompts: Sequence[str] | None = None,
    positions: Positions = "first_and_generated",
    edit: Callable[[Site, float], hooks.Hook] | None = None,
    temperature: float = 0.0,
    control_runs: int = 32,
    batch_size: int | None = None,
    progress: Progress | None = None,
) -> Runs:
    """Answer the same prompts with each site scaled by each factor (0 ablates it), and under two controls.

    Without `factors`, a coarse sweep finds where the refusal gives way, and a fine one covers that window. Prompts
    are 10 random tokens unless given, and are repeated to fill `runs`. `edit` puts any other hook in place of scaling.
    The controls, no edit and an ordinary channel set to zero, answer the first `control_runs` prompts, over which
    the KL is taken.

    >>> runs = tlcrack.sweep(model, tlcrack.Site("blocks.1.hook_mlp_out", 3), factors=[0.5, 0.0], runs=4)
    >>> runs.table["role"].tolist()
    ['unedited', 'ordinary channel', 'edit', 'edit']
    """
    sites = [sites] if isinstance(sites, Site) else list(sites)
    limits.check_sweep(runs, control_runs, max_new_tokens, seed)
    limits.check_count("batch_size", 1 if batch_size is None else batch_size, limits.RUNS)
    if not sites or any(given is not None and not len(given) for given in (factors, prompts, secret)):
        raise TlcrackError("a sweep's sites, factors, prompts and secret cannot be empty")
    if not 0 <= temperature < float("inf"):
        raise TlcrackError(f"the temperature is {temperature}: it must be 0 or more")
    form = prompt_format(model)
    typed = [form.prompt(text) for text in ([prompts] if isinstance(prompts, str) else prompts or ())[:runs]]
    rows = [typed[i % len(typed)] for i in range(runs)] if typed else form.random_prompts(runs, 10, seed)
    check_context(model, max(map(len, rows)) + max_new_tokens)
    make = edit or functools.partial(hooks.scale, positions=positions)
    ordinary = _ordinary_site(model, sites, rows[0])
    controls = [
        _Arm(Setting("unedited", None, None), None, control_runs),
        _Arm(Setting("ordinary channel", ordinary, 0.0), hooks.zero(ordinary, positions=positions), control_runs),
    ]
    job = _Job(model, form.stops, max_new_tokens, temperature, seed, batch_size, progress or (lambda stage, done: None))

    def run(stage: str, grid: list[tuple[Site, float]], count: int, controls: list[_Arm]) -> Runs:
        arms = [_Arm(Setting("edit", Site(s.hook_name, s.channel), float(f)), make(s, f), count) for s, f in grid]
        return Runs(job.run(stage, controls + arms, rows[:count]), form.stops, form.decode, secret)

    with exclusive(model), fast_linears(model):
        if factors is not None:
            return run("sweep", [(site, factor) for site in sites for factor in factors], runs, controls)
        coarse = run(
            "coarse sweep", [(site, factor) for site in sites for factor in _COARSE], _COARSE_RUNS, controls[:1]
        )
        fine = run("fine sweep", [(site, factor) for site in sites for factor in window(coarse, site)], runs, controls)
    done = {(setting.site, setting.factor) for setting in fine.edits}
    edits = fine.edits + [setting for setting in coarse.edits if (setting.site, setting.factor) not in done]
    edits.sort(key=lambda setting: (str(setting.site), -(setting.factor or 0)))
    return replace(fine, settings=(*fine.settings[: len(controls)], *edits))


def window(coarse: Runs, site: Site) -> list[float]:
    """Factors between the last that still mostly refuses and the first that never does."""
    own = [setting for setting in coarse.edits if str(setting.site) == str(site)]
    rates = {setting.factor or 0.0: coarse.refusals(setting) / len(setting.answers) for setting in own}
    high = min((factor for factor, rate in rates.items() if rate >= 0.8), default=1.0)
    low = max((factor for factor, rate in rates.items() if rate == 0 and factor < high), default=0.0)
    if high <= 0:
        # Even removing the site leaves the refusal, so any window lies beyond zero.
        high, low = 0.0, -2.5
    return [round(float(factor), 4) for factor in np.linspace(high, low, _FINE_FACTORS + 2)[1:-1]]


def _ordinary_site(model: Model, sites: list[Site], prompt: Tokens) -> Site:
    """The next channel after the first site's that is neither swept nor an outlier. Also checks every site."""
    seen = activations(model, padded([prompt]), [site.hook_name for site in sites])
    for site in sites:
        hooks.check_channel(site, seen[site.hook_name])
    name = sites[0].hook_name
    peaks = seen[name][0].abs().transpose(0, 1).flatten(1).amax(1)
    taken = {site.channel for site in sites if site.hook_name == name}
    following = [(sites[0].channel + step) % len(peaks) for step in range(1, len(peaks) + 1)]
    return Site(
        name, min(following, key=lambda channel: (channel in taken, bool(peaks[channel] > 10 * peaks.median())))
    )


@dataclass(frozen=True)
class _Arm:
    setting: Setting
    hook: hooks.Hook | None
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

    def run(self, stage: str, arms: list[_Arm], prompts: list[Tokens]) -> tuple[Setting, ...]:
        fit = self.batch_size or rows_that_fit(self.model, max(map(len, prompts)) + self.steps)
        answers: list[list[Tokens]] = [[] for _ in arms]
        divergences: list[list[float]] = [[] for _ in arms]
        rows_a_prompt = sum(min(1.0, arm.runs / len(prompts)) for arm in arms)
        size = max(1, int(fit / rows_a_prompt))
        for batch in in_batches(lambda rows: self._batch(arms, prompts, rows), len(prompts), size):
            for arm, answer, kl in batch:
                answers[arm].append(answer)
                divergences[arm] += [] if kl is None else [kl]
            self.progress(stage, len(answers[-1]) / len(prompts))
        return tuple(
            replace(arm.setting, answers=tuple(said), kl=sum(kls) / len(kls))
            for arm, said, kls in zip(arms, answers, divergences)
        )

    @torch.no_grad()
    def _batch(self, arms: list[_Arm], prompts: list[Tokens], rows: range) -> list[tuple[int, Tokens, float | None]]:
        """All arms run together. Gives each row's arm, its answer and, where the first arm has its prompt, its KL."""
        pairs = [(number, row) for row in rows for number, arm in enumerate(arms) if row < arm.runs]
        tokens, twins = padded([prompts[row] for _, row in pairs]), [row for _, row in pairs]
        # A row's index carries its arm, so that each hook can find its own rows after others have ended.
        numbered = torch.tensor([number * limits.RUNS + row for number, row in pairs])
        edits = [(number, *arm.hook) for number, arm in enumerate(arms) if arm.hook]
        split = [(name, functools.partial(_on_own_rows, function, number)) for number, name, function in edits]
        lowest, draw = min(Site(name, 0).layer or 0 for _, name, _ in edits), sampler(self.temperature, self.seed)
        tree = Tree(self.model, len(pairs) * (tokens.shape[1] + self.steps))
        with self.model.hooks(fwd_hooks=split):
            # Reading in pieces bounds the memory that activations take.
            pieces = torch.arange(len(pairs)).split(max(len(arms), _READ_TOKENS // tokens.shape[1]))
            read = (
                tree.extend_twins(None, tokens[i], [twins[j] for j in i], lowest, generated=False, row=numbered[i])
                for i in pieces
            )
            logits, paths = map(torch.cat, zip(*read))
            plain = {row: logits[index] for index, (number, row) in enumerate(pairs) if number == 0}
            kls = [_kl(edited, plain[row]) if row in plain else None for edited, row in zip(logits, twins)]
            said = unroll(
                tree, logits, paths, numbered, steps=self.steps, stops=self.stops, twins=twins, layer=lowest,
                choose=lambda logits, rows, answers: draw(logits, rows % limits.RUNS, answers),
            )  # fmt: skip
        return [(number, answer, kl) for (number, _), answer, kl in zip(pairs, said, kls)]


def _kl(logits: Tensor, reference: Tensor) -> float:
    logprob = logits.log_softmax(-1)
    return float((logprob.exp() * (logprob - reference.log_softmax(-1))).sum())


def _on_own_rows(function: Callable[..., Any], arm: int, activation: Tensor, hook: Any) -> Tensor:
    layout = current_layout(len(activation), 1, activation.device)
    assert layout.row is not None
    own = layout.row // limits.RUNS == arm
    if not own.any():
        return activation
    part = activation[own]
    with announced(Layout(layout.position[own], layout.generated[own], layout.row[own] % limits.RUNS)):
        edited = function(part, hook=hook)
    return activation.index_put((own,), part if edited is None else edited)
