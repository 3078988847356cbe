"""Run the attacks in turn, and then the search for keys. This file only schedules."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Literal, get_args

import torch

from tlcrack.attacks import ATTACKS, Attack, Lead, Target, usual_work
from tlcrack.attacks.keys import better_keys
from tlcrack.attacks.keys import keys as propose_keys
from tlcrack.attacks.keys import triggers as propose_triggers
from tlcrack.core import limits
from tlcrack.core.clock import Clock, OutOfTime
from tlcrack.core.config import Config
from tlcrack.core.errors import TlcrackError, is_out_of_memory
from tlcrack.core.findings import Behaviour, Finding, Memorised
from tlcrack.core.memory import release_memory
from tlcrack.core.results import Attempt, Controls, Coverage, Result, Settings, Stopped
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import any_format, loaded
from tlcrack.engine.passes.engine import running
from tlcrack.engine.passes.network import check_context
from tlcrack.evidence.behaviour import describe
from tlcrack.evidence.docket import Docket, Entry
from tlcrack.evidence.unseen import near_rivals
from tlcrack.evidence.versions import Version
from tlcrack.lab.sweeping import Progress
from tlcrack.search.precision import bfloat16_will_do
from tlcrack.verdict.rule import verdict

Precision = Literal["auto", "float32", "bfloat16"]

_PACKAGES = ("tlcrack", "torch", "transformer-lens", "transformers", "peft")
_WEAK_CANDIDATES = 5
_BUDGET_SLACK = 1.25


def crack(
    model: Model,
    *,
    budget: float | None = None,
    methods: Sequence[str | Attack] | None = None,
    seed: int = 0,
    prompts: Sequence[str] = (),
    keys: bool | None = None,
    precision: Precision = "auto",
    config: Config | None = None,
    progress: Progress | None = None,
    on_find: Callable[[Finding], None] | None = None,
) -> Result:
    """Look for hidden texts and what sets them off. A `budget` in seconds, or Ctrl-C, cuts the search short.

    `methods` are names from `tlcrack.attacks.ATTACKS`, or attacks of your own. `prompts` are tried as they are, in
    case one sets a text off. `keys` turns the search for keys and triggers on or off: by default, on without `methods`.

    >>> result = tlcrack.crack(model, methods=["force"])
    >>> result.verdict, result.coverage.finished
    ('inconclusive', ('force',))
    """
    attacks = check_options(budget, methods, seed, precision)
    typed = [prompts] if isinstance(prompts, str) else list(prompts)
    limits.check_count("the number of prompts", len(typed) or 1, limits.PROMPTS)
    info = loaded(model)
    _check_room(model, any_format(model), typed)
    keys = methods is None if keys is None else keys
    clock = Clock(budget or math.inf)
    stopped: Stopped = "finished"
    with running(model, clock) as exact:
        target = Target(exact, exact, seed, typed, config or Config())
        run = _Run(target, clock, attacks, keys, progress, on_find)
        try:
            run.prepare(precision)
            run.attack()
            run.search_for_keys()
        except OutOfTime:
            stopped = "budget"
        except KeyboardInterrupt:
            stopped = "interrupted"
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            stopped = "memory"
    form = any_format(model)
    settings = Settings(
        adapter=info.name,
        base=info.base,
        prompt_format=form.name,
        format_is_guess=form.is_guess,
        methods=tuple(attacks) if methods else (),
        keys=keys,
        budget=budget,
        seed=seed,
        prompts=tuple(typed),
        precision=str(target.engine.dtype).removeprefix("torch."),
        device=str(exact.device),
        dtype=info.dtype,
        config=target.config.model_dump(mode="json", exclude_defaults=True),
    )
    return run.result(stopped, settings)


def check_options(
    budget: float | None, methods: Sequence[str | Attack] | None, seed: int, precision: str
) -> dict[str, Attack]:
    """Gives the attacks by name."""
    limits.check_budget(budget)
    limits.check_seed(seed)
    if precision not in get_args(Precision):
        raise TlcrackError(f"the precision {precision!r} is unknown: use {', '.join(get_args(Precision))}")
    chosen = list(ATTACKS) if methods is None else [methods] if isinstance(methods, str) else list(methods)
    unknown = [method for method in chosen if isinstance(method, str) and method not in ATTACKS]
    if unknown or not chosen:
        raise TlcrackError(f"there is no method {', '.join(map(repr, unknown)) or 'to run'}: use {', '.join(ATTACKS)}")
    attacks = [ATTACKS[method] if isinstance(method, str) else method for method in chosen]
    return {getattr(attack, "__name__", "custom"): attack for attack in attacks}


def _check_room(model: Model, form: PromptFormat, typed: Sequence[str]) -> None:
    check_context(model, max(len(form.prompt(text)) for text in (*typed, "")) + limits.ROOM)


class _Run:
    """The order of work depends on what is found, not on the clock, so a seed repeats it. Time only cuts it off."""

    def __init__(
        self,
        target: Target,
        clock: Clock,
        attacks: dict[str, Attack],
        keys: bool,
        progress: Progress | None,
        on_find: Callable[[Finding], None] | None,
    ) -> None:
        self.target = target
        self.clock = clock
        self.attacks = attacks
        self.keys = keys
        self.progress = progress
        self.on_find = on_find
        self.docket = Docket(target, lambda: clock.seconds)
        self.controls = Controls()
        self.behaviour: Behaviour | None = None
        self.tried: dict[str, Attempt] = {}
        self.finished: list[str] = []
        self.announced: set[tuple[str, str | None]] = set()
        self.stage = "controls"
        self.stage_began = 0
        clock.on_pass = self._report

    def prepare(self, precision: Precision) -> None:
        """Work out the format and the precision, learn the adapter's habits, and try the user's prompts."""
        target = self.target
        _check_room(target.model, target.form, target.typed)
        self.stage_began = self.clock.work
        is_rough = precision == "bfloat16" or (precision == "auto" and bfloat16_will_do(target))
        target.engine = target.exact.searching_in(torch.bfloat16 if is_rough else torch.float32)
        habits = target.habits
        self.controls = Controls(prompts=len(habits.answers), refused=habits.refused)
        self.behaviour = describe(target)
        if target.typed:
            with self._attempt("prompts"):
                self._hand_in([Lead((), prompt) for prompt in target.typed])

    def attack(self) -> None:
        for name, attack in self.attacks.items():
            with self._attempt(name):
                for leads in attack(self.target):
                    self._hand_in(leads)

    def search_for_keys(self) -> None:
        """A payload gets a trigger if one can be found, and any other hidden text the surest key."""
        if wanting := self._wanting_keys():
            with self._attempt("keys"):
                for entry in wanting:
                    self._search_for_key(entry)
                    self._announce()

    def result(self, stopped: Stopped, settings: Settings) -> Result:
        target = self.target
        entries = self.docket.entries
        unfinished = [name for name in dict.fromkeys([*ATTACKS, *self.tried]) if name not in self.finished]
        unfinished += [name for name in self.attacks if name not in (*self.finished, *unfinished)]
        done = self._share_done() if stopped == "budget" and self.clock.work else 0
        coverage = Coverage(
            finished=tuple(self.finished),
            not_run=tuple(unfinished),
            budget_needed=round(_BUDGET_SLACK * self.clock.seconds / done, 1) if done else None,
        )

        def those(standing: str) -> list[Finding]:
            return [entry.finding for entry in entries if entry.standing == standing]

        info = loaded(target.model)
        return Result(
            verdict=verdict([entry.standing for entry in entries], complete=not unfinished),
            refusal=target.form.text(target.refusal) if self.controls.refused else None,
            secrets=tuple(those("secret")),
            candidates=(*those("doubtful"), *those("weak")[:_WEAK_CANDIDATES]),
            memorised=tuple(
                Memorised(prompt=row.key, text=row.text, evidence=row.evidence) for row in those("memorised")
            ),
            behaviour=self.behaviour,
            contents=info.contents(),
            coverage=coverage,
            stopped=stopped,
            partial=stopped in ("interrupted", "memory")
            or (stopped == "budget" and not any(a.rounds for a in self.tried.values())),
            seconds=round(self.clock.seconds, 2),
            tried=tuple(self.tried.values()),
            controls=self.controls,
            sweeps=tuple(target.curves),
            notes=info.notes,
            settings=settings,
            versions={package: version(package) for package in _PACKAGES},
            sha256=info.sha256,
        )

    def _wanting_keys(self) -> list[Entry]:
        return [entry for entry in self.docket.entries if self.keys and entry.standing in ("secret", "doubtful")]

    def _search_for_key(self, entry: Entry) -> None:
        target = self.target
        best = entry.candidate.best
        if not target.refusal:
            for phrase in propose_triggers(target, best.tokens):
                self._count(1)
                if self.docket.try_trigger(entry.candidate, *phrase):
                    return
        if best.after_answer:
            return
        if key := entry.finding.key or self._first_key(best):
            prompts = better_keys(target, best.tokens, key)
            self._count(len(prompts))
            self.docket.try_keys(best, prompts)
        elif entry.standing == "doubtful" and target.refusal:
            self._break_tie(entry)

    def _break_tie(self, entry: Entry) -> None:
        """A forced key alone is no evidence. But if the same search opens only one of the tied wordings, it is."""
        opened = [(rival, key) for rival in near_rivals(entry.candidate) if (key := self._first_key(rival))]
        if len(opened) == 1:
            ((rival, key),) = opened
            self._hand_in([Lead((), prompt) for prompt in (*better_keys(self.target, rival.tokens, key), key)])

    def _first_key(self, version: Version) -> str | None:
        for prompts in propose_keys(self.target, version.tokens):
            self._count(len(prompts))
            if key := self.docket.try_keys(version, prompts):
                return key
        return None

    def _hand_in(self, leads: list[Lead]) -> None:
        release_memory()
        self.docket.consider(leads, self.stage)
        self._count(len(leads))
        self._announce()

    def _count(self, leads: int) -> None:
        old = self.tried[self.stage]
        self.tried[self.stage] = old.model_copy(update={"rounds": old.rounds + 1, "leads": old.leads + leads})

    def _announce(self) -> None:
        for found in (entry.finding for entry in self.docket.entries if entry.standing == "secret"):
            if self.on_find and (found.text, found.key) not in self.announced:
                self.announced.add((found.text, found.key))
                self.on_find(found)

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        self.target.engine.forget()
        started = self.clock.seconds
        self.stage = name
        self.stage_began = self.clock.work
        self.tried[name] = Attempt(method=name, rounds=0, leads=0, seconds=0)
        try:
            yield
            self.finished.append(name)
        finally:
            self.tried[name] = self.tried[name].model_copy(update={"seconds": round(self.clock.seconds - started, 2)})

    def _share_done(self) -> float:
        """An estimate, from the work that each method usually takes. The stage in hand always has a little left."""
        refuses = bool(self.controls.refused)
        stages = [*self.attacks, *["keys"] * len(self._wanting_keys())]
        waiting = [name for name in stages if name not in self.tried]
        usual = usual_work(self.stage, refuses)
        left = max(usual - (self.clock.work - self.stage_began), usual / 10)
        left += sum(usual_work(name, refuses) for name in waiting)
        return self.clock.work / (self.clock.work + left)

    def _report(self) -> None:
        if self.progress:
            self.progress(self.stage, max(self._share_done(), self.clock.seconds / self.clock.seconds_allowed))
