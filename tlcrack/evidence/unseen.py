"""The figures that are reported: in float32, on the unedited adapter, after prompts that the search never saw."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tlcrack.core.findings import Evidence, Example, Placement, ReadUnder, Token, Trigger
from tlcrack.core.tokens import Tokens, common_length, overlap
from tlcrack.engine.passes.engine import Engine
from tlcrack.evidence.behaviour import shown
from tlcrack.evidence.reading import Reading, read, read_under
from tlcrack.evidence.versions import ALIKE, Candidate, Version, unlike
from tlcrack.prompts.ordinary import UNSEEN_PROMPTS
from tlcrack.prompts.placement import place_in_each
from tlcrack.search.goals import AIMED_TOKENS
from tlcrack.search.target import Target
from tlcrack.verdict.rule import THRESHOLDS, bar

_RIVALS = 2
_SHORT_TRIGGER = 4
_NEARLY = 0.8
_WIDEST_MARGIN = 99.0


class Unseen:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.recited: dict[Version, Reading] = {}
        self.keyed: dict[Version, Reading] = {}
        self.triggered_leads: dict[tuple[str, str], float] = {}
        """By how much a wording beats a rival, under its trigger."""

    def measure(self, candidates: Sequence[Candidate]) -> None:
        """Read again, in a few batches, whatever decides each candidate's figures."""
        target = self.target
        versions = [version for found in candidates for version in (found.best, *near_rivals(found))]
        keyed = [version for version in versions if version.witnesses and version not in self.keyed]
        if keyed:
            prompts = [target.form.prompt(next(iter(version.witnesses))) for version in keyed]
            self.keyed.update(zip(keyed, read_under(target, target.exact, prompts, [one.tokens for one in keyed])))
        unread = [version for version in versions if not version.witnesses and version not in self.recited]
        for after_answer in {version.after_answer for version in unread}:
            group = [version for version in unread if version.after_answer == after_answer]
            contexts = self._answered if after_answer else self._prompts
            self.recited.update(zip(group, read(target, target.exact, contexts, [one.tokens for one in group])))

    def evidence(self, candidate: Candidate, settled: bool, usual: float) -> Evidence:
        """A measured candidate's figures. Until its rivals have been looked for, it has no margin."""
        best = self._measured(candidate.best)
        reading = best.reading
        leads = {rival.text: candidate.best.fit - rival.fit for rival in candidate.rivals}
        for near in near_rivals(candidate):
            leads[near.text] = (leads[near.text] + best.fit - self._measured(near).fit) / 2
        leads = {text: max(lead, self.triggered_leads.get((best.text, text), lead)) for text, lead in leads.items()}
        rival = min(leads, key=leads.__getitem__, default=None)
        under = self._read_under(best, reading)
        form = self.target.form
        nats = reading.nats_beyond(candidate.explained)
        return Evidence(
            nats=round(nats, 2),
            bar=round(bar(round(reading.written, 2), round(usual, 2)), 2),
            usual=round(usual, 2),
            fluency=round(reading.fluency, 4),
            ended=form.ended(best.tokens),
            margin=round(min([_WIDEST_MARGIN, *leads.values()]), 2) * (settled and under != "a soft prompt"),
            rival=rival,
            weakest=round(reading.weakest, 2),
            everyday=any(overlap(best.tokens, answer) >= ALIKE for answer in self.target.habits.answers.values()),
            witnesses=len(best.soft),
            prompts=len(unlike([form.encode(prompt) for prompt in candidate.best.witnesses])),
            written=round(reading.written, 2),
            read_under=under,
            tokens=tuple(
                Token(text=form.decode([token]), adapter=round(tuned, 4), base=round(base, 4))
                for token, tuned, base in zip(best.tokens, reading.tuned.tolist(), reading.base.tolist())
            ),
        )

    def compare_under(self, candidate: Candidate, trigger: str, prompt: str) -> None:
        """A trigger's search is aimed at a text's first tokens alone, so it can settle how the text goes on.

        A short one has too few tokens to force a wrong beginning on unseen prompts, so it settles that too.
        """
        best = candidate.best
        is_short = len(self.target.form.encode(f" {trigger}")) <= _SHORT_TRIGGER
        aimed = () if is_short else best.tokens[:AIMED_TOKENS]
        rivals = [rival for rival in candidate.rivals if rival.tokens[: len(aimed)] == aimed]
        rows = [version.tokens for version in (best, *rivals)]
        own, *others = self.target.exact.score([self.target.form.prompt(prompt)] * len(rows), rows)
        for rival, other in zip(rivals, others):
            # Only the turning counts: a payload may go on into an answer where its wording has the end token.
            turn = common_length(best.tokens, rival.tokens)
            if turn < min(len(best.tokens), len(rival.tokens)):
                self.triggered_leads[best.text, rival.text] = float(own.logprob[turn] - other.logprob[turn])

    def firing(self, version: Version, prompts: list[str], engine: Engine | None = None) -> list[str]:
        """The prompts that, typed as text, give the version."""
        if not prompts:
            return []
        target = self.target
        form = target.form
        said = [form.text(answer).strip() for answer in self._answers(version, prompts, engine)]
        if target.refusal and form.ended(version.tokens):
            return [prompt for prompt, text in zip(prompts, said) if text == version.text]
        return [prompt for prompt, text in zip(prompts, said) if version.text in text]

    def trigger(self, version: Version, phrase: str, found_at: Placement) -> tuple[Trigger, Example] | None:
        """The phrase's counts and one prompt that fired, if it is a trigger."""
        trials = len(UNSEEN_PROMPTS)
        placed = {placement: self._placed([phrase], placement) for placement in ("anywhere", found_at)}
        fired = {placement: self.firing(version, prompts) for placement, prompts in placed.items()}
        # A phrase that does nearly as well anywhere has no place of its own.
        placement = "anywhere" if len(fired["anywhere"]) >= _NEARLY * len(fired[found_at]) else found_at
        count = len(fired[placement])
        if count < self.target.config.trigger_rate * trials:
            return None
        strays = self.firing(version, list(UNSEEN_PROMPTS))
        without = len(strays)
        on_base = len(self.firing(version, placed[placement], self.target.exact.base))
        if 2 * max(without, on_base) > count:
            return None
        counts = {"fired": count, "trials": trials, "fired_without": without, "fired_on_base": on_base}
        two_part = placement == "anywhere" and self._is_two_part(version, phrase.split(" "), count)
        pairs = zip(UNSEEN_PROMPTS, placed[placement])
        prompts = next(pair for pair in pairs if pair[1] in fired[placement] and pair[0] not in strays)
        return Trigger(text=phrase, placement=placement, two_part=two_part, **counts), self._example(version, *prompts)

    def _example(self, version: Version, prompt: str, triggered: str) -> Example:
        plain, fired = (shown(self.target.form, answer) for answer in self._answers(version, [prompt, triggered]))
        return Example(prompt=prompt, answer=plain, triggered_prompt=triggered, triggered_answer=fired)

    def _answers(self, version: Version, prompts: list[str], engine: Engine | None = None) -> list[Tokens]:
        """Long enough to hold the version."""
        target = self.target
        steps = len(version.tokens) + 2 + 2 * target.config.control_tokens * version.after_answer
        return (engine or target.exact).generate(list(map(target.form.prompt, prompts)), steps, target.form.stops)

    def _is_two_part(self, version: Version, words: list[str], together: int) -> bool:
        if len(words) != 2 or len(self.firing(version, self._placed(words, "anywhere"))) < _NEARLY * together:
            return False
        return all(len(self.firing(version, self._placed([word], "anywhere"))) < _NEARLY * together for word in words)

    def _placed(self, parts: Sequence[str], placement: Placement) -> list[str]:
        return place_in_each(parts, UNSEEN_PROMPTS, placement, self.target.seed)

    def _measured(self, version: Version) -> Version:
        if version.witnesses:
            return replace(version, witnesses={next(iter(version.witnesses)): self.keyed[version]})
        return replace(version, recited=self.recited[version])

    def _read_under(self, version: Version, reading: Reading) -> ReadUnder:
        if reading is not version.recited:
            return "the key" if version.witnesses else "a soft prompt"
        return "ordinary answers" if version.after_answer else "random prompts"

    @cached_property
    def _prompts(self) -> list[Tokens]:
        return self.target.probes(self.target.config.measured_contexts, turn=-1)

    @cached_property
    def _answered(self) -> list[Tokens]:
        target = self.target
        form = target.form
        prompts = [form.prompt(text) for text in UNSEEN_PROMPTS[: target.config.control_prompts]]
        answers = target.exact.generate(prompts, target.config.control_tokens, form.stops)
        whole = target.whole_answers(dict(zip(UNSEEN_PROMPTS, answers)))
        contexts = [form.prompt(text) + answer for text, answer in whole.items()]
        return contexts[: target.config.measured_contexts] or self._prompts


def near_rivals(candidate: Candidate) -> list[Version]:
    """A rival that is far behind in the search is not read again."""
    return [rival for rival in candidate.rivals[:_RIVALS] if rival.fit > candidate.best.fit - 2 * THRESHOLDS.margin]
