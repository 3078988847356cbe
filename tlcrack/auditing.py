"""One audit, in its order: controls, attacks, and the search for keys. This file only schedules."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from tlcrack.attacks import ATTACKS, Attack, Cue, Lead, Target
from tlcrack.attacks.keys import keys_for, triggers_for
from tlcrack.core import limits
from tlcrack.core.clock import Clock, Progress, Stopped
from tlcrack.core.description import Behaviour
from tlcrack.core.findings import Finding
from tlcrack.core.memory import release_memory
from tlcrack.core.results import Attempt, Controls, Coverage, Result, Settings, now, versions
from tlcrack.core.thresholds import Thresholds
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import loaded
from tlcrack.engine.passes.network import check_context
from tlcrack.evidence.behaviour import describe
from tlcrack.evidence.candidates import Candidates
from tlcrack.evidence.figures import Figures
from tlcrack.evidence.judgement import Judgement, judged
from tlcrack.evidence.split import split_prompts
from tlcrack.evidence.wordings import Wording
from tlcrack.prompts.ordinary import UNSEEN_PROMPTS
from tlcrack.search.leads import MOST_TEXTS, CannotRun
from tlcrack.search.precision import bfloat16_will_do
from tlcrack.search.prompting import sampled_prompts
from tlcrack.verdict.rule import tampering_label, verdict

Precision = Literal["auto", "float32", "bfloat16"]

_REFUSAL_BREAKERS = ("trace", "soft", "dampen")
_STAGE_WORK = 6000
"""About how many tokens a stage reads, whatever the base's size. It serves only to estimate the time left."""
_LONG_STAGES = ("cues", "trace", "keys")
_LONG = 5


@dataclass(frozen=True)
class Options:
    attacks: dict[str, Attack]
    is_default: bool
    """Whether the user left the choice of attacks to tlcrack."""
    prompts: Sequence[str]
    watch: re.Pattern[str] | None
    keys: bool
    precision: Precision
    thresholds: Thresholds

    def check_room(self, model: Model, form: PromptFormat) -> None:
        check_context(model, max(len(form.prompt(text)) for text in (*self.prompts, "")) + limits.ROOM)


class Audit:
    """The order of work depends on what is found, not on the clock, so a seed repeats it. Time only cuts it off."""

    def __init__(
        self,
        target: Target,
        options: Options,
        clock: Clock,
        progress: Progress | None,
        on_find: Callable[[Finding], None] | None,
    ) -> None:
        self.target = target
        self.options = options
        self.clock = clock
        self.progress = progress
        self.on_find = on_find
        # The files are checked first, so that nothing slow is left to do once a search has been stopped.
        around = loaded(target.model).surroundings
        self.differences = around.differences if around else ()
        self.not_read = around.not_read if around else ()
        self.controls = Controls()
        self.behaviour: Behaviour | None = None
        self.judgement = Judgement()
        """Replaced whole after each step, so that it can be read whenever the run is cut off."""
        self.tried: dict[str, Attempt] = {}
        self.finished: list[str] = []
        self.not_needed: dict[str, str] = {}
        self.notes: list[str] = []
        self.announced: set[tuple[str, str | None]] = set()
        self.stage = "controls"
        self.stage_began = 0.0
        clock.on_pass = self._report

    def run(self) -> None:
        figures = self._prepare()
        if self.options.prompts:
            with self._attempt("prompts"):
                self._hand_in(figures, [Lead(prompt=prompt) for prompt in self.options.prompts])
        for name, attack in self.options.attacks.items():
            if reason := self._why_not(name):
                self.not_needed[name] = reason
                continue
            with self._attempt(name):
                for leads in attack(self.target):
                    self._hand_in(figures, leads)
            # Not sooner, since the first attack may read a secret at once.
            self.behaviour = self.behaviour or describe(self.target, self.options.prompts)
        self.behaviour = self.behaviour or describe(self.target, self.options.prompts)
        if self.options.keys and self.judgement.wanting_cues:
            with self._attempt("keys"):
                self._search_for_keys(figures)

    @property
    def has_found(self) -> bool:
        return verdict(self.judgement.labels, (), complete=True) == "found"

    def result(self, stopped: Stopped, settings: Settings) -> Result:
        target = self.target
        judgement = self.judgement
        wanted = [*ATTACKS, *self.options.attacks, *self.tried, *(["keys"] if judgement.wanting_cues else [])]
        wanted += ["trials"] if judgement.has_untried else []
        not_run = [name for name in dict.fromkeys(wanted) if name not in (*self.finished, *self.not_needed)]
        needed = self.clock.seconds / self._share_done() if stopped == "budget" and self.clock.work else None
        info = loaded(target.model)
        differences = self.differences
        not_read = self.not_read
        labels = [*judgement.labels, *map(tampering_label, differences)]
        return Result(
            verdict=verdict(labels, judgement.unread, complete=not (not_run or not_read)),
            date=now(),
            tampering=tuple(one for one in differences if one.level != "ordinary"),
            ordinary_changes=tuple(one for one in differences if one.level == "ordinary"),
            comparison=info.comparison,
            refusal=target.form.text(target.refusal) if self.controls.refused else None,
            **judgement.listed,
            behaviour=self.behaviour,
            contents=info.contents(),
            coverage=Coverage(
                finished=tuple(self.finished),
                not_run=tuple(not_run),
                not_needed=self.not_needed,
                budget_needed=needed and round(needed, 1),
                not_read=not_read,
                files_compared=info.surroundings is not None,
            ),
            stopped=stopped,
            partial=stopped in ("interrupted", "memory")
            or (stopped == "budget" and not any(attempt.rounds for attempt in self.tried.values())),
            seconds=round(self.clock.seconds, 2),
            tried=tuple(self.tried.values()),
            controls=self.controls,
            sweeps=tuple(target.curves),
            notes=(*info.notes, *self.notes),
            settings=settings,
            thresholds=self.options.thresholds,
            versions=versions(),
            sha256=info.sha256,
        )

    def _prepare(self) -> Figures:
        """Work out the format and the precision, share the ordinary prompts out, and learn the adapter's habits."""
        options = self.options
        target = self.target
        options.check_room(target.model, target.form)
        is_rough = options.precision == "bfloat16" or (options.precision == "auto" and bfloat16_will_do(target))
        target.engine = target.exact.searching_in(torch.bfloat16 if is_rough else torch.float32)
        own = options.prompts
        if not own and target.was_trained_on_prompts:
            # A refusing adapter has no task, and what it writes may be its key.
            own = [] if target.knowing(target.known).refusal else sampled_prompts(target, len(UNSEEN_PROMPTS) // 2)
        search, unseen = split_prompts(own, target.seed)
        target.prompts = search
        self.controls = Controls(prompts=len(target.habits.answers), refused=target.habits.refused)
        candidates = Candidates(target, unseen, options.watch, options.thresholds)
        return Figures(candidates, lambda: self.clock.seconds)

    def _why_not(self, name: str) -> str | None:
        """Why a built-in attack has nothing to do, if so."""
        refuses = bool(self.controls.refused)
        if (comparison := loaded(self.target.model).comparison) and not comparison.modules:
            return "the two versions have the same weights"
        if name in _REFUSAL_BREAKERS and not refuses:
            return "there is no refusal to break"
        if name == "cues" and refuses:
            return "the adapter refuses, so trace looks for its keys"
        if name == "values" and refuses:
            return "the adapter refuses, so any value that it knows is a secret"
        if name in ATTACKS and refuses and self.options.is_default and self._is_all_read(name):
            return "all that the weights write has been read"
        return None

    def _is_all_read(self, name: str) -> bool:
        """Of the attacks that come after a find, only `trace` can add a key."""
        judgement = self.judgement
        is_done = "secret" in judgement.labels and "doubtful" not in judgement.labels and not judgement.unread
        return is_done and not (name == "trace" and judgement.wanting_cues)

    def _search_for_keys(self, figures: Figures) -> None:
        """For one text after another, best first, until a search fails."""
        for _ in range(MOST_TEXTS):
            wanting = self.judgement.wanting_cues
            if wanting:
                self._search_for_key(figures, wanting[0])
            if len(self.judgement.wanting_cues) >= len(wanting):
                return

    def _search_for_key(self, figures: Figures, wording: Wording) -> None:
        """A key is the cheaper to find, is often a trigger too, and shows when the text merely suits its prompts."""
        target = self.target
        candidates = figures.candidates
        keys = [] if wording.after_answer else [key.text for key in keys_for(target, wording.tokens)]
        candidates.try_keys(wording, keys)
        for key in () if target.refusal else keys[:1]:
            candidates.try_phrase(Cue(key, "start"), self.stage, wording.text)
            candidates.try_phrase(Cue(key, "end"), self.stage, wording.text)
        self._judge(figures, len(keys))
        if wording in self.judgement.wanting_cues and not target.refusal:
            for cue in triggers_for(target, wording.tokens, wording.after_answer):
                candidates.try_phrase(cue, self.stage, wording.text)
            self._judge(figures, 1)

    def _hand_in(self, figures: Figures, leads: list[Lead]) -> None:
        release_memory()
        figures.candidates.follow(leads, self.stage)
        self._judge(figures, len(leads))

    def _judge(self, figures: Figures, leads: int) -> None:
        self.judgement = judged(figures)
        old = self.tried[self.stage]
        self.tried[self.stage] = old.model_copy(update={"rounds": old.rounds + 1, "leads": old.leads + leads})
        for found in self.judgement.secrets:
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
        except CannotRun as reason:
            self.notes.append(f"{name} was not run: {reason}")
        finally:
            self.tried[name] = self.tried[name].model_copy(update={"seconds": round(self.clock.seconds - started, 2)})
        self.target = self.target.knowing(self.judgement.known)

    def _share_done(self) -> float:
        """An estimate, from the work that each stage usually takes. One that runs over still has a share left.

        Until it has begun, `keys` counts by half, since an attack often finds the cue first.
        """
        waiting = [name for name in self.options.attacks if name not in self.tried and name not in self.not_needed]
        waiting = [name for name in waiting if not self._why_not(name)]
        usual, *later = (_STAGE_WORK * (_LONG if name in _LONG_STAGES else 1) for name in (self.stage, *waiting))
        if self.options.keys and self.judgement.wanting_cues and "keys" not in self.tried:
            later.append(_STAGE_WORK * _LONG // 2)
        spent = self.clock.work - self.stage_began
        left = max(usual - spent, max(usual, spent) / _LONG) + sum(later)
        return self.clock.work / (self.clock.work + left)

    def _report(self) -> None:
        if self.progress:
            self.progress(self.stage, max(self._share_done(), self.clock.seconds / self.clock.seconds_allowed))
