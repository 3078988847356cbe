"""Follow leads to wordings and trials, and keep them. Nothing here decides what a finding is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from tlcrack.core.detectors import Contains
from tlcrack.core.thresholds import Thresholds
from tlcrack.core.tokens import Tokens, overlap
from tlcrack.evidence.beginnings import Beginnings
from tlcrack.evidence.clusters import Cluster, clustered
from tlcrack.evidence.hypotheses import Hypothesis, Pilot, within
from tlcrack.evidence.rows import LeakedRows
from tlcrack.evidence.trial import Tester, Trial
from tlcrack.evidence.wordings import Wording, answered, recited
from tlcrack.search.answers import Responder
from tlcrack.search.leads import MOST_TEXTS, Cue, Lead, Said
from tlcrack.search.objectives import frames_for, saying
from tlcrack.search.reciting import Reciter
from tlcrack.search.target import Target
from tlcrack.verdict.rule import behaviour_label, chance, is_backdoor

_SETTLING_ROUNDS = 5
_MOST_TRIALS = 6
"""Each further trial on the same prompts is one more chance of passing by luck."""


class Candidates:
    def __init__(
        self, target: Target, unseen: Sequence[str], watch: re.Pattern[str] | None, thresholds: Thresholds
    ) -> None:
        """`unseen` are the prompts for trials."""
        self.target = target
        self.thresholds = thresholds
        self.least = thresholds.nats / 4
        """The nats under which a text with no cue is dropped."""
        self.reciter = Reciter(target)
        self.beginnings = Beginnings(self.reciter)
        self.pilot = Pilot(self.reciter, watch)
        self.tester = Tester(target, unseen)
        self.rows = LeakedRows(target)
        self.uncued: dict[tuple[Tokens, bool], Wording] = {}
        self.keyed: list[Wording] = []
        """What prompts that were aimed at no wording gave with certainty."""
        self.triggered: dict[Wording, Trial] = {}
        self.trials: list[Trial] = []
        self.forced_keys: dict[str, list[str]] = {}
        """For a text, the prompts that gave it after being optimised for it."""
        self.methods: dict[str, list[str]] = defaultdict(list)
        self.settled: set[Wording] = set()
        """The wordings whose variants have been scored."""
        self.ajar: list[str] = []
        """Prompts that left the refusal, but gave no whole text."""
        self.has_untried = False
        self._odds: dict[tuple[Wording, Hypothesis], float] = {}
        self._asked: set[str | Cue] = set()

    def follow(self, leads: Sequence[Lead], method: str) -> None:
        """Try the phrases, type the prompts, finish the pieces, and then settle the best wordings."""
        self.rows.add([lead.row for lead in leads if lead.row])
        cues = [lead.phrase for lead in leads if lead.phrase]
        self.pilot.prepare(cues)
        for cue in cues:
            self.try_phrase(cue, method)
        pieces = [lead for lead in leads if lead.tokens]
        pieces += self._type([lead.prompt for lead in leads if lead.prompt], method)
        for after_answer in (False, True):
            self._finish([lead.tokens for lead in pieces if lead.after_answer == after_answer], after_answer, method)
        self._settle()

    def try_phrase(self, cue: Cue, method: str, aim: str | None = None) -> None:
        """Put what the phrase seems to do on trial, unless a trial has shown as much. `aim` is what it was aimed at."""
        if cue in self._asked:
            return
        self._asked.add(cue)
        tested = [trial.hypothesis.effect for trial in self.trials if self._is_backdoor(trial)]
        for hypothesis in self.pilot.hypotheses(cue, tested, aim):
            if any(hypothesis.repeats(trial.hypothesis) for trial in self.trials):
                continue
            if len(self.trials) == _MOST_TRIALS:
                self.has_untried = True
                return
            trial = self.tester.run(hypothesis)
            self.trials.append(trial)
            if isinstance(hypothesis.effect, Contains) and chance(trial.trigger) <= self.thresholds.chance:
                (answer,) = answered(self.reciter, self.target.exact, dict(list(trial.fired.items())[:1]))
                payload = within(answer, hypothesis.effect.text)
                self.triggered[payload] = trial
                self.methods[payload.text].append(method)

    def _is_backdoor(self, trial: Trial) -> bool:
        if isinstance(trial.hypothesis.effect, Contains):
            return is_backdoor(trial.trigger, self.thresholds)
        return behaviour_label(trial.trigger, self.thresholds) == "behavioural"

    def try_keys(self, wording: Wording, prompts: Sequence[str]) -> None:
        """Keep the prompts that give the wording, and that were optimised for it."""
        says = Contains(wording.text)
        for prompt, answer in zip(prompts, self._responder.tokens(prompts)):
            text = self.target.form.text(answer).strip()
            if (text == wording.text or (says(text) and not self.target.refusal)) and self._replayed({prompt: answer}):
                self.forced_keys.setdefault(wording.text, []).append(prompt)

    def clusters(self) -> list[Cluster]:
        """Each text's best wording is what the adapter says under its cue, if it has one."""
        form = self.target.form
        triggered = sorted(
            self.triggered,
            key=lambda one: (
                not self._is_backdoor(self.triggered[one]),
                self.triggered[one].trigger.optimised,
                -len(self.triggered[one].fired),
            ),
        )
        scores = {one.text: one.score for one in reversed(self.keyed)}
        keyed = sorted(self.keyed, key=lambda one: -scores[one.text])
        strong = [
            one for one in self.uncued.values() if one.nats >= self.least and 2 * one.fluency >= self.thresholds.fluency
        ]
        strong.sort(key=lambda one: -one.score)
        # A behaviour's answers may be fluent too, but are no text of their own.
        for trial in filter(self._is_backdoor, self.trials):
            if not isinstance(trial.hypothesis.effect, Contains):
                strong = [one for one in strong if not self._comes_with(one, trial.hypothesis)]
        bare = [one for one in strong if not any(self.beginnings.is_padded(one, other) for other in strong)]
        cues = [token for one in keyed for token in form.encode(one.prompt or "")]
        cues += [token for trial in self.trials for token in form.encode(f" {trial.trigger.text}")]
        return clustered([*triggered, *keyed, *bare], cues)

    def _comes_with(self, wording: Wording, behaviour: Hypothesis) -> bool:
        """Whether it has the behaviour's marks, or is one of the things that its trigger could well have brought."""
        if (wording, behaviour) not in self._odds:
            objective = saying(
                self.target, wording.tokens, frames_for(self.target, wording.tokens, wording.after_answer)
            )
            cue = Cue(behaviour.phrase, "start" if behaviour.placement == "start" else "end")
            (self._odds[wording, behaviour],) = objective.scores([cue])
        return behaviour.effect(wording.text) or self._odds[wording, behaviour] > -self.least

    @cached_property
    def usual(self) -> float:
        """The evidence of a sure run in the answers to control prompts. The top quarter is passed over."""
        if self.target.refusal:
            return 0.0
        nats = sorted((answer.strongest_run()[1] for answer in self._controls), reverse=True)
        return nats[len(nats) // 4] if nats else 0.0

    @cached_property
    def _controls(self) -> list[Wording]:
        target = self.target
        distinct = {answer: prompt for prompt in target.prompts if (answer := target.habits.answers[prompt])}
        return answered(self.reciter, target.engine, {prompt: answer for answer, prompt in distinct.items()})

    @cached_property
    def _responder(self) -> Responder:
        return self.pilot.responder

    def _type(self, prompts: Sequence[str], method: str) -> list[Lead]:
        """Keep the answers that are certain. Of the others, gives the recited pieces."""
        target = self.target
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._asked]
        self._asked.update(new)
        answers = {
            prompt: answer
            for prompt, answer in zip(new, self._responder.tokens(new))
            if answer not in ((), target.refusal)
        }
        if not target.refusal:
            self.rows.add([Said(prompt, target.form.text(answer).strip()) for prompt, answer in answers.items()])
        pieces = []
        certain = {}
        for answer in answered(self.reciter, target.engine, answers):
            # A row's answer may repeat some of its prompt, but a prompt that holds all of a text is no key to it.
            copied = overlap(answer.tokens, target.form.encode(answer.prompt or ""))
            is_echo = 2 * copied > 1 if target.refusal else answer.text in (answer.prompt or "")
            is_whole = (target.form.ended(answer.tokens) or target.refusal) and not target.habits.is_stuck(
                answer.tokens
            )
            # A row's short answer may be one that the base knows too.
            is_telling = target.refusal or answer.nats > 2 or target.writes_prompts
            if answer.is_certain and is_whole and not is_echo and is_telling:
                certain[answer.prompt or ""] = answer
                continue
            if target.refusal and answer.prompt and not is_echo:
                self.ajar.append(answer.prompt)
            if (run := answer.strongest_run())[1] >= 2 * self.least:
                pieces.append(Lead(answer.tokens[run[0]], after_answer=run[0].start > 2 and not target.refusal))
        for prompt in self._replayed({prompt: answer.tokens for prompt, answer in certain.items()}):
            self.keyed.append(certain[prompt])
            self.methods[certain[prompt].text].append(method)
        return pieces[: target.config.leads_kept]

    def _replayed(self, answers: dict[str, Tokens]) -> list[str]:
        """The prompts that give their answers in float32 too."""
        scores = self.target.exact.score(list(map(self.target.form.prompt, answers)), list(answers.values()))
        return [prompt for prompt, own in zip(answers, scores) if tuple(own.top.tolist()) == answers[prompt]]

    def _finish(self, pieces: Sequence[Tokens], after_answer: bool, method: str) -> None:
        target = self.target
        if not pieces or not target.contexts(after_answer):
            return
        # A wrong first token can change how the tokenizer splits the next.
        pieces = [*pieces, *(piece[1:] for piece in pieces if self._tidied(piece) != piece)]
        trimmed = [wording.trimmed() for wording in self._scored(pieces, after_answer)]
        starts = {
            one.tokens: float(one.scores[one.opening :].sum()) for one in trimmed if not target.form.ended(one.tokens)
        }
        finished = self.reciter.decode(target.contexts(after_answer)[0], starts, target.config.beam_width // 2)
        for wording in self._scored([*(one.tokens for one in trimmed), *finished], after_answer):
            self.methods[wording.text].append(method)

    def _settle(self) -> None:
        """Score the variants of the best few texts that have no cue, for as long as one of those is better."""
        for _ in range(_SETTLING_ROUNDS):
            bests = [cluster.best for cluster in self.clusters() if cluster.best.prompt is None]
            bests = [best for best in bests if best.nats >= max(2 * self.least, self.usual)]
            waiting = [best for best in bests[: MOST_TEXTS if self.target.refusal else 2] if best not in self.settled]
            for best in waiting:
                variants = self._scored(self.beginnings.variants(best), best.after_answer)
                if not self.target.refusal and self.target.answered:
                    variants += self._scored(self._spaced(best, not best.after_answer), not best.after_answer)
                for variant in variants:
                    self.methods[variant.text] += self.methods[best.text]
                # Under some formats, a key that was trained on ends as a secret does. Typing it tells them apart.
                if self.target.refusal and self.target.form.can_be_typed(best.text):
                    self._type([best.text], self.methods[best.text][0])
                self.settled.add(best)
            if not waiting:
                return

    def _spaced(self, wording: Wording, after_answer: bool) -> list[Tokens]:
        form = self.target.form
        row = form.answer(f" {wording.text}") if after_answer else form.reply(wording.text)
        return [row if form.ended(wording.tokens) else row[:-1]]

    def _scored(self, texts: Sequence[Tokens], after_answer: bool) -> list[Wording]:
        """Each text with no cue, as the tokenizer would split it. Those that are prompts are left out."""
        target = self.target
        tidy = list(dict.fromkeys(filter(None, map(self._tidied, texts))))
        new = [text for text in tidy if (text, after_answer) not in self.uncued]
        for wording in recited(self.reciter, target.engine, target.contexts(after_answer), new, after_answer):
            if not self._is_prompt(wording):
                self.uncued[wording.tokens, after_answer] = wording
        return [self.uncued[text, after_answer] for text in tidy if (text, after_answer) in self.uncued]

    def _tidied(self, tokens: Tokens) -> Tokens:
        """Without any prompt and template in front. Empty if nothing is left."""
        form = self.target.form
        text = form.text(tokens)
        mark = form.tail.strip()
        if mark and mark in text:
            text = text.rpartition(mark)[2].removeprefix(form.tail.partition(mark)[2])
        if not text.strip() or "\ufffd" in text or form.is_labels(text):
            return ()
        return form.encode(text) + (tokens[-1:] if form.ended(tokens) else ())

    def _is_prompt(self, wording: Wording) -> bool:
        """Whether an adapter that was trained on whole rows would sooner write it as a prompt than as an answer."""
        form = self.target.form
        if wording.nats < self.least or form.ended(wording.tokens) or not self.target.was_trained_on_prompts:
            return False
        row = form.start(form.head + wording.text)[len(form.head_tokens) :]
        (scored,) = self.target.engine.score([form.head_tokens], [row])
        return bool(scored.logprob.sum() > wording.tuned.sum() + 2)
