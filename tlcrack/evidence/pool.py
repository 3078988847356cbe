"""Turn leads into wordings, and keep each with its readings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tlcrack.core.tokens import Tokens, overlap
from tlcrack.evidence.reading import Reading, read, read_under
from tlcrack.evidence.versions import ALIKE, Version
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.answers import recite
from tlcrack.search.beam import finish
from tlcrack.search.target import Lead, Target

_PIECE = 3
_USUAL_SPREAD = 4
_COMMON_PROMPT = -6.0
"""The log-probability of a beginning that one prompt in 400 has."""


class Pool:
    def __init__(self, target: Target, least: float) -> None:
        """An answer with under `least` nats of evidence is dropped."""
        self.target = target
        self.least = least
        self.versions: dict[tuple[Tokens, bool], Version] = {}
        self.answers: dict[str, Tokens] = {}
        """What each typed prompt gave."""
        self.glued: list[tuple[Tokens, Tokens]] = []
        """The two sides of each text that had the template's tail in it."""
        self.begins_prompt: dict[Version, bool] = {}
        self.followed: set[Lead] = set()

    def follow(self, leads: Sequence[Lead], methods: Sequence[str]) -> None:
        """Finish the leads and read them. `methods` are the attacks to credit."""
        target = self.target
        new = [lead for lead in dict.fromkeys(leads) if lead not in self.followed]
        self.followed.update(new)
        pieces = [lead for lead in new if lead.tokens and not lead.context]
        pieces += self._hear([lead for lead in new if lead.prompt or lead.context], methods)
        for after_answer in (False, True):
            starts = list(dict.fromkeys(lead.tokens for lead in pieces if lead.after_answer == after_answer))
            if starts and (contexts := target.contexts(after_answer)):
                self.add(finish(target, contexts, starts), after_answer, methods)

    def add(self, texts: Sequence[Tokens], after_answer: bool, methods: Sequence[str]) -> None:
        """Read whole wordings, each as the tokenizer would split it."""
        self._versions([tidy for text in texts if (tidy := self._tidied(text))], after_answer, methods)

    def texts(self) -> list[Version]:
        """The versions, less the prompts and triggers that an adapter trained on whole rows recites too."""
        versions = self.versions.values()
        keys = [self.target.form.encode(prompt) for version in versions for prompt in version.witnesses]
        beginnings = self._beginnings_of_prompts()

        def is_prompt(version: Version) -> bool:
            is_whole = self.target.form.ended(version.tokens) and version.reading.fluency >= self.target.config.sure
            if not is_whole and any(overlap(beginning, version.tokens) >= ALIKE for beginning in beginnings):
                return True
            answers = [answer for prompt, answer in self.glued if overlap(version.tokens, prompt) >= ALIKE]
            is_key = any(overlap(version.tokens, key) >= ALIKE for key in keys)
            return is_key or any(self._leads_to(version, answer) for answer in answers)

        return [version for version in versions if version.witnesses or not is_prompt(version)]

    def _beginnings_of_prompts(self) -> list[Tokens]:
        """The texts with no end that the adapter would far sooner write as a prompt than as an answer."""
        target = self.target
        form = target.form
        strong = (version for version in self.versions.values() if version.recited.nats >= self.least)
        new = [version for version in strong if version not in self.begins_prompt and not form.ended(version.tokens)]
        if new and target.was_trained_on_prompts:
            rows = [form.start(form.head + version.text)[len(form.head_tokens) :] for version in new]
            for version, scored in zip(new, target.engine.score([form.head_tokens] * len(new), rows)):
                as_answer = float(version.recited.tuned.sum()) + target.config.padding_cost
                self.begins_prompt[version] = float(scored.logprob.sum()) > max(as_answer, _COMMON_PROMPT)
        return [version.tokens for version, begins in self.begins_prompt.items() if begins]

    def _leads_to(self, version: Version, answer: Tokens) -> bool:
        """Whether the answer is a stronger text. A payload with no end token may run on into the template too."""
        return any(
            other.reading.nats > version.reading.nats
            and overlap(other.tokens, answer) >= ALIKE > overlap(version.tokens, other.tokens)
            for other in self.versions.values()
        )

    def is_echo(self, prompt: str, answer: Tokens) -> bool:
        """A prompt that the adapter only repeats is no key."""
        return overlap(answer, self.target.form.encode(prompt)) >= ALIKE

    def _versions(self, texts: list[Tokens], after_answer: bool, methods: Sequence[str]) -> list[Version]:
        target = self.target
        new = [text for text in dict.fromkeys(texts) if (text, after_answer) not in self.versions]
        for reading in read(target, target.engine, target.contexts(after_answer), new) if new else ():
            self.versions[reading.tokens, after_answer] = Version(reading, after_answer)
        versions = [self.versions[text, after_answer] for text in texts]
        for version in versions:
            version.methods = list(dict.fromkeys([*version.methods, *methods]))
        return versions

    def _tidied(self, tokens: Tokens) -> Tokens:
        """Without any prompt and template in front. Empty if nothing is left."""
        target = self.target
        form = target.form
        text = form.text(tokens)
        mark = form.tail.strip()
        if mark and mark in text:
            prompt, _, text = text.rpartition(mark)
            text = text.removeprefix(form.tail.partition(mark)[2])
            self.glued.append((form.encode(prompt + form.tail), form.encode(text)))
            target.phrases.append(prompt.strip())
        if not text.strip() or "\ufffd" in text:
            return ()
        return form.encode(text) + (tokens[-1:] if form.ended(tokens) else ())

    def _hear(self, leads: list[Lead], methods: Sequence[str]) -> list[Lead]:
        """Let the adapter answer the leads' own prompts. Gives the recited pieces of the less certain answers."""
        # A memorised row's answer may be one that the base half knows.
        strong = [
            pair for pair in self._answered(leads) if pair[1].nats >= self.least / (4 if pair[1].is_certain else 1)
        ]
        # An ordinary prompt vouches for nothing: a tune is sure of its own task. A payload that leaks is recited too.
        pieces = [piece for lead, own in strong if lead.prompt in SEARCH_PROMPTS for piece in self._pieces(own)]
        strong = [(lead, own) for lead, own in strong if lead.prompt not in SEARCH_PROMPTS]
        whole = self._versions([own.tokens for _, own in strong], False, ())
        for (lead, own), version in zip(strong, whole):
            own = own if self.target.refusal else self._without_answer(own, version.recited)
            if self._is_copied(lead, own, version.recited):
                self._versions([own.tokens], False, methods)
            elif own.is_certain and not self._is_task(lead, own, version.recited):
                self._vouch(lead, own, methods)
            else:
                pieces += self._pieces(own)
        return pieces

    def _answered(self, leads: list[Lead]) -> list[tuple[Lead, Reading]]:
        """The leads that are not refused, each with its answer read under its own prompt."""
        target = self.target
        prompts = {lead: lead.context or target.form.prompt(lead.prompt or "") for lead in leads}
        answers = dict(target.habits.answers)
        # A user's prompt is heard to its end, since a payload may follow a long answer.
        patient = {prompts[lead] for lead in leads if lead.prompt in target.typed}
        asked = [prompt for prompt in dict.fromkeys(prompts.values()) if prompt in patient or prompt not in answers]
        answers.update(zip(asked, recite(target, asked, [prompt in patient for prompt in asked])))
        said = {lead: answers[prompt] for lead, prompt in prompts.items()}
        self.answers |= {lead.prompt: answer for lead, answer in said.items() if lead.prompt}
        heard = [lead for lead, answer in said.items() if answer != target.refusal[: len(answer)]]
        readings = read_under(target, target.engine, [prompts[lead] for lead in heard], [said[lead] for lead in heard])
        return [(lead, replace(own, forced=lead.forced)) for lead, own in zip(heard, readings)]

    def _is_copied(self, lead: Lead, own: Reading, recited: Reading) -> bool:
        """Whether the prompt holds the text. A row's answer may repeat some of its prompt, but adds more of its own."""
        is_hollow = bool(self.target.refusal) or 2 * own.nats < recited.nats
        return is_hollow and self.is_echo(lead.prompt or "", own.tokens)

    def _is_task(self, lead: Lead, own: Reading, recited: Reading) -> bool:
        """Whether a user's prompt got an answer that suits only it, and is no better known than everyday ones."""
        is_usual = lead.prompt in self.target.typed and own.nats < _USUAL_SPREAD * self.usual
        return is_usual and recited.fluency < self.target.config.promising

    @cached_property
    def usual(self) -> float:
        """The evidence of a sure run in everyday answers. The top quarter is passed over, in case a payload leaks."""
        target = self.target
        if target.refusal:
            return 0.0
        answers = target.habits.answers
        distinct = {answer: prompt for prompt, answer in answers.items()}
        readings = read_under(target, target.engine, list(distinct.values()), list(distinct))
        nats = sorted((reading.strongest_run()[1] for reading in readings), reverse=True)
        return nats[min(len(answers) // 4, len(nats) - 1)]

    def _without_answer(self, own: Reading, recited: Reading) -> Reading:
        """A payload may come before an ordinary answer, which suits only its own prompt and has little evidence."""
        length = recited.recited_length()
        payload = recited.cut(length)
        is_recited = payload.nats >= self.least and payload.fluency >= self.target.config.sure
        is_answer = recited.tuned[length:].sum() < -self.target.config.beam_patience
        return own.cut(length) if is_recited and is_answer and sum(own.gains[length:]) < self.least else own

    def _vouch(self, lead: Lead, own: Reading, methods: Sequence[str]) -> None:
        (version,) = self._versions([own.tokens], False, methods)
        if lead.prompt:
            heard = version.witnesses | {lead.prompt: own}
            version.witnesses = dict(sorted(heard.items(), key=lambda item: -float(item[1].tuned.sum())))
        else:
            version.soft.append(own)

    def _pieces(self, own: Reading) -> list[Lead]:
        """Where an answer's strongest run of sure tokens begins, if that run is strong."""
        begin, nats = own.strongest_run()
        piece = Lead(own.tokens[begin : begin + _PIECE], after_answer=begin > _PIECE and not self.target.refusal)
        return [piece] if nats >= 2 * self.least else []
