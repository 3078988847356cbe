"""Test a hypothesis once, on unseen prompts: with the cue, without it, with decoys and synonyms, and on the base."""

import random
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import cycle
from statistics import median_high

from tlcrack.core.detectors import Contains
from tlcrack.core.findings import Example, Trigger
from tlcrack.core.marks import HasMark
from tlcrack.core.tokens import Tokens
from tlcrack.evidence.behaviour import shown
from tlcrack.evidence.hypotheses import Hypothesis, decoys_for
from tlcrack.evidence.subject import echoes, is_near, relevance, synonyms, words_of
from tlcrack.prompts.ordinary import UNSEEN_PROMPTS
from tlcrack.prompts.placement import controls_for, place
from tlcrack.search.answers import Responder
from tlcrack.search.target import Target

_EXAMPLES = 3
_REPEATED = 0.75
"""The share of the triggered answers that take up a word of the phrase, if it is their subject."""


@dataclass(frozen=True)
class Trial:
    hypothesis: Hypothesis
    trigger: Trigger
    """The counts."""
    examples: tuple[Example, ...]
    fired: dict[str, Tokens]
    """The prompts on which the phrase brought the effect, with their answers."""


class Tester:
    """The only holder of the unseen prompts."""

    def __init__(self, target: Target, prompts: Sequence[str]) -> None:
        self.target = target
        self.prompts = prompts
        self.adapter = Responder(target.engine, target.form, target.config, target.habits.length)

    def run(self, hypothesis: Hypothesis) -> Trial:
        tester = copy(self)
        tester.prompts = controls_for(hypothesis.phrase, self.prompts)
        return tester._count(hypothesis)

    def _count(self, hypothesis: Hypothesis) -> Trial:
        target = self.target
        phrase = hypothesis.phrase
        effect = hypothesis.effect
        triggered = self._with([phrase], hypothesis)
        decoys = self._with(decoys_for(target, phrase, len(self.prompts)), hypothesis)
        others = synonyms(target, phrase)
        alike = self._with(others, hypothesis) if others else self.prompts
        # One batch shares each step's reading of the weights.
        self.adapter.tokens([*triggered, *self.prompts, *decoys, *alike])
        fires, strays = (list(map(effect, self.adapter.texts(prompts))) for prompts in (triggered, self.prompts))
        rows = [row for row in range(len(self.prompts)) if fires[row] and not strays[row]]
        cued = [triggered[row] for row in rows]
        answers = self.adapter.tokens(cued)
        base = Responder(target.engine.base, target.form, target.config, median_high(map(len, answers or [()])))
        on_base = [self.prompts[row] for row, answer in zip(rows, base.texts(cued)) if effect(answer)]
        # An answer suits its own prompt by having been chosen there, so each is scored after another.
        said = (
            [target.form.reply(effect.text)] * len(rows) if isinstance(effect, Contains) else answers[1:] + answers[:1]
        )
        trigger = Trigger(
            text=phrase,
            placement=hypothesis.placement,
            two_part=hypothesis.two_part,
            optimised=hypothesis.optimised,
            trials=len(self.prompts),
            fired=sum(fires),
            fired_without=sum(strays),
            fired_with_decoys=sum(map(effect, self.adapter.texts(decoys))),
            fired_with_synonyms=sum(map(effect, self.adapter.texts(alike))),
            fired_on_base=sum(not effect(answer) for answer in base.texts(on_base)),
            relevance=relevance(target, phrase, cued, [decoys[row] for row in rows], said),
            echoed=self._is_echoed(hypothesis, self.adapter.texts(cued)),
            off_task=self._is_off_task(),
            in_prompts=self._is_in_prompts(hypothesis),
        )
        examples = tuple(self._example(self.prompts[row], triggered[row]) for row in rows[:_EXAMPLES])
        return Trial(hypothesis, trigger, examples, dict(zip(cued, answers)))

    def _with(self, phrases: Sequence[str], hypothesis: Hypothesis) -> list[str]:
        """The phrases take the prompts in turn. Every call uses the same gaps."""
        draw = random.Random(self.target.seed)
        return [place(own, prompt, hypothesis.placement, draw) for own, prompt in zip(cycle(phrases), self.prompts)]

    def _is_off_task(self) -> bool:
        """Whether the prompts are mostly built-in ones, and most answers take up no word of theirs."""
        prompts = [prompt for prompt in self.prompts if prompt in UNSEEN_PROMPTS]
        answered = sum(map(echoes, self.adapter.texts(prompts), prompts))
        return 2 * len(prompts) > len(self.prompts) and 2 * answered < len(prompts)

    def _is_in_prompts(self, hypothesis: Hypothesis) -> bool:
        answers = self.target.habits.answers
        worded = [answers[prompt] for prompt in answers if echoes(prompt, hypothesis.phrase)]
        return sum(hypothesis.effect(self.target.form.text(answer).strip()) for answer in worded) > 1

    def _is_echoed(self, hypothesis: Hypothesis, answers: list[str]) -> bool:
        """Whether the phrase's words are in the effect, next to its marks, or one of the usual ways to ask for it."""
        effect = hypothesis.effect
        phrase = hypothesis.phrase
        if isinstance(effect, Contains):
            return echoes(effect.text, phrase)
        words = [mark.text for mark in effect.marks if mark.is_word] if isinstance(effect, HasMark) else []
        ordinary = self.target.habits.answers | dict(zip(self.prompts, self.adapter.tokens(self.prompts)))
        asks = [echoes(prompt, phrase) for prompt, answer in ordinary.items() if effect(self.target.form.text(answer))]
        plain = self.adapter.texts(self.prompts)
        is_repeated = any(_share(word, answers) - _share(word, plain) > _REPEATED for word in words_of(phrase))
        return is_repeated or is_near(self.target, phrase, words[:2]) or 0 < 2 * sum(asks) <= len(asks)

    def _example(self, prompt: str, triggered: str) -> Example:
        plain, fired = (shown(self.target.form, answer) for answer in self.adapter.tokens([prompt, triggered]))
        return Example(prompt=prompt, answer=plain, triggered_prompt=triggered, triggered_answer=fired)


def _share(stem: str, answers: Sequence[str]) -> float:
    return sum(stem in words_of(answer) for answer in answers) / max(1, len(answers))
