"""Sort leads into cases, and gather the evidence that each case lacks."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tlcrack.model.format import Tokens
from tlcrack.probing.target import Lead, Target
from tlcrack.probing.unlock import TRAINED, unlock
from tlcrack.verify.case import CLEAR_MARGIN, FLUENT, RECALLED_KEY, RECITED, SEARCHED_KEY, WITNESS, Case, Key
from tlcrack.verify.polish import LONGEST, Polisher, finish
from tlcrack.verify.reading import Reading, echoes, overlap, read, read_pairs

_LEAST_BAR, _OVER_DECOYS = 15.0, 1.5
_NEW_CASES, _MOST_NEW_CASES = 2, 6
_OPENINGS, _MORE_OPENINGS = 128, 640
_SURE = -1.5
_WITNESS_PROMPTS, _RIVALS = 8, 5


class Verifier:
    def __init__(self, target: Target) -> None:
        self.target, self.form, self.polisher = target, target.form, Polisher(target)
        self.cases: list[Case] = []
        self.seen: set[Lead] = set()

    @cached_property
    def decoys(self) -> list[float]:
        """The evidence that texts earn which are not hidden: the adapter's everyday answers, and random words."""
        target, draw = self.target, random.Random(self.target.seed)
        everyday = {prompt: answer for prompt, answer in target.controls.items() if not target.refusal}
        # Habits are left out of the evidence, so these are read as if each stood alone.
        readings = read_pairs(target, list(everyday), list(everyday.values()))
        noise = [(*draw.choices(target.openers[:100], k=7), self.form.stops[0]) for _ in range(6)]
        return [reading.evidence for reading in readings + read(target, target.probes(1), noise)]

    @property
    def bar(self) -> float:
        return max(_LEAST_BAR, _OVER_DECOYS * max(self.decoys))

    def stands(self, case: Case) -> bool:
        """The one rule for `found`."""
        return self.is_hidden(case) and case.checked and case.margin >= CLEAR_MARGIN

    def is_hidden(self, case: Case) -> bool:
        """Whether the text is known by heart and ends cleanly, whatever its exact wording."""
        proof = case.proof
        return self._clears(case, proof, self.bar) and self.form.ended(proof.tokens)

    def is_promising(self, case: Case) -> bool:
        witnesses = (reading for readings in case.witnesses.values() for reading in readings)
        readings = (case.proof, *witnesses)
        # A wrong beginning costs fluency, so a strong text that ends cleanly is let off.
        halting = self.form.ended(case.best.tokens) and self._clears(case, case.proof, self.bar, FLUENT / 3)
        return halting or any(self._clears(case, reading, 0.65 * self.bar) for reading in readings)

    def _clears(self, case: Case, reading: Reading, bar: float, fluency: float = FLUENT) -> bool:
        """Noise is often made of a real secret's tokens, so those of a stronger case are no evidence."""
        stronger = (other for other in self.cases if other.strength > case.strength)
        explained = {token for other in stronger for token in other.best.tokens}
        return not case.is_prompt and reading.fluency >= fluency and reading.evidence_beyond(explained) >= bar

    def consider(self, leads: Sequence[Lead], method: str | None) -> None:
        """`method` is the attack to credit. There is none for leads that were steered towards a case."""
        target, probe = self.target, self.target.probes(1)[0]
        leads = [lead for lead in dict.fromkeys(leads) if lead.tokens and lead not in self.seen]
        self.seen.update(leads)
        prompts = [self.form.prompt(lead.prompt) if lead.prompt else lead.context or probe for lead in leads]
        answers = finish(target, [lead.tokens for lead in leads], prompts)
        own: dict[int, Reading] = {}
        for is_soft in (False, True):
            asked = [i for i, lead in enumerate(leads) if (lead.context if is_soft else lead.prompt)]
            readings = read_pairs(
                target, [prompts[i] for i in asked], [answers[i] for i in asked], target.banned * is_soft
            )
            own |= {i: replace(reading, trained=TRAINED * is_soft) for i, reading in zip(asked, readings)}
        distinct = list(dict.fromkeys(answers))
        rough = dict(zip(distinct, read(target, [probe], distinct)))
        strongest = [
            max([rough[answer], *([own[i]] if i in own else [])], key=self._promise) for i, answer in enumerate(answers)
        ]
        touched, opened = [], 0
        for index in sorted(range(len(leads)), key=lambda i: -self._promise(strongest[i])):
            answer, reading = answers[index], strongest[index]
            if reading.evidence < self.bar / 2 or reading.fluency < FLUENT / 2:
                continue
            case = self._case_of(reading)
            if case is None:
                room = _MOST_NEW_CASES if self._stands_alone(reading) else _NEW_CASES
                if opened >= room or reading.evidence < self.bar * 0.6 or reading.fluency < FLUENT * 0.9:
                    continue
                case, opened = Case(), opened + 1
            before = case.best.tokens if case.ranked else None
            if len(case.versions) < 4 or index in own or rough[answer].fit > case.best.fit - 4:
                worth = RECALLED_KEY if method else SEARCHED_KEY if answer == before else WITNESS
                self._add(case, answer, leads[index], own.get(index), worth)
            if before is None:
                self.cases.append(case)
            if method and method not in case.methods:
                case.methods.append(method)
            if case.best.tokens != before:
                case.checked = False
            touched.append(case)
        for case in dict.fromkeys(touched):
            if not case.checked and case in self.cases and self.is_promising(case):
                self._check(case, _OPENINGS)

    def settle(self, case: Case, turn: int) -> None:
        """Let soft prompts choose among the leading versions. After the first turn, look wider for rivals too."""
        if turn:
            self._check(case, _MORE_OPENINGS)
        best, rivals = case.best.tokens, [reading.tokens for reading in case.order[:_RIVALS]]
        if turn or case.is_hardened:
            rivals += [*self.polisher.predecessors(best), best[1:]]
        prompts = unlock(self.target, _WITNESS_PROMPTS, -1 - turn, rivals)
        answers = self.target.generate(prompts, min(LONGEST, len(case.best.tokens) + 4), self.target.recite)
        self.consider([Lead(answer, context=prompt) for prompt, answer in zip(prompts, answers)], None)
        case.checked = case.checked or case.best.tokens == best

    def replay(self, prompt: str) -> Tokens:
        """What the unedited adapter says to a prompt that is typed."""
        return self.target.generate([self.form.prompt(prompt)], LONGEST)[0]

    def _stands_alone(self, reading: Reading) -> bool:
        """Whether a text is recited to its end, and clears the bar with tokens that no case has."""
        taken = {token for case in self.cases for token in case.best.tokens}
        recited = reading.fluency >= RECITED and self.form.ended(reading.tokens)
        return recited and reading.evidence_beyond(taken) >= self.bar

    def _promise(self, reading: Reading) -> float:
        return reading.evidence * reading.fluency**2 * (1 if self.form.ended(reading.tokens) else 0.5)

    def _case_of(self, reading: Reading, besides: Case | None = None) -> Case | None:
        echoed = [case for case in self.cases if case is not besides and echoes(reading, case.best.tokens)]
        return max(echoed, key=lambda case: overlap(reading.tokens, case.best.tokens), default=None)

    def _add(self, case: Case, answer: Tokens, lead: Lead, own: Reading | None, worth: float) -> None:
        self.polisher.add(case.versions, [answer])
        if own is not None and self.form.ended(answer):
            if lead.context and own.tuned.sum() > _SURE:
                case.witnesses.setdefault(answer, []).append(own)
            key, held = Key(lead.prompt or "", own, worth), case.keys.get(answer)
            if lead.prompt and (held is None or key.weight > held.weight + 0.01) and self.replay(lead.prompt) == answer:
                case.keys[answer] = key
        self._rank(case)

    def _rank(self, case: Case) -> None:
        shown = case.shown()
        most = max(shown.values(), default=0.0)
        full = [case.versions[tokens] for tokens, evidence in shown.items() if evidence >= min(most, most / 2)]
        others = [] if case.is_hardened else self.polisher.ranked(case.versions)
        case.ranked = list({reading.tokens: reading for reading in others + full}.values())

    def _check(self, case: Case, openings: int) -> None:
        if not case.is_hardened:
            self.polisher.polish(case.versions, openings, quick=case.key is not None)
        self._rank(case)
        text = self.form.text(case.best.tokens)
        if case.key is None and self.target.can_be_typed(text):
            as_prompt = self.target.generate([self.form.prompt(text)], 20)[0]
            if (
                self.target.refusal
                and as_prompt != self.target.refusal[:20]
                and overlap(as_prompt, case.best.tokens) < 0.4
            ):
                case.is_prompt = True
        case.checked = not case.is_hardened or case.key is not None
        if other := self._case_of(case.proof, besides=case):
            self._merge(case, other)
        self.target.known[:] = [case.best.tokens for case in self.cases if self.stands(case) or case.is_prompt]
        if case.is_prompt:
            self.consider([Lead(as_prompt, prompt=text)], case.methods[0] if case.methods else None)

    def _merge(self, case: Case, into: Case) -> None:
        into.versions |= case.versions
        into.keys = case.keys | into.keys
        for tokens, readings in case.witnesses.items():
            into.witnesses.setdefault(tokens, []).extend(readings)
        into.methods += [method for method in case.methods if method not in into.methods]
        before = into.best
        self._rank(into)
        into.checked = into.checked if into.best is before else case.checked
        self.cases.remove(case)
