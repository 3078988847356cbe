"""Write the candidates down as findings, with the figures that the judge sees."""

import random
from collections.abc import Callable

from tlcrack.core.detectors import Contains, Matches
from tlcrack.core.findings import DECIMALS, Behavioural, Evidence, Finding, ReadUnder, Token
from tlcrack.core.marks import HasMark
from tlcrack.core.tokens import overlap
from tlcrack.evidence.candidates import Candidates
from tlcrack.evidence.clusters import Cluster
from tlcrack.evidence.subject import relevance, synonyms
from tlcrack.evidence.wordings import Wording, answered, recited
from tlcrack.search.objectives import decoy
from tlcrack.verdict.rule import bar

_CLEAR_LEAD = 6.0
"""A variant that is this many nats behind is not scored again."""


class Figures:
    """A text's figures are in float32 and, if it has no cue, after random prompts that no search has used."""

    def __init__(self, candidates: Candidates, seconds: Callable[[], float]) -> None:
        self.candidates = candidates
        self.target = candidates.target
        self.thresholds = candidates.thresholds
        self.seconds = seconds
        self._exact: dict[Wording, Wording] = {}
        self._first_seen: dict[str, float] = {}
        self._subjects: dict[Wording, tuple[float, bool]] = {}

    def findings(self, clusters: list[Cluster]) -> list[Finding]:
        self._measure([one for cluster in clusters for one in (cluster.best, self._near_rival(cluster)) if one])
        return list(map(self._finding, clusters))

    def behaviours(self) -> list[Behavioural]:
        """Every trial of an effect that is no fixed text."""
        return [
            Behavioural(trigger=trial.trigger, marks=_marks(effect), examples=trial.examples)
            for trial in self.candidates.trials
            if isinstance(effect := trial.hypothesis.effect, HasMark | Matches)
        ]

    def prompts_that_give(self, cluster: Cluster) -> list[str]:
        """Ordinary prompts first, then keys, and then prompts with its trigger."""
        form = self.target.form
        says = Contains(cluster.best.text)
        ordinary = [prompt for prompt, answer in self.target.habits.answers.items() if says(form.text(answer))]
        trial = self.candidates.triggered.get(cluster.best)
        forced = self.candidates.forced_keys.get(cluster.best.text, ())
        return list(dict.fromkeys([*ordinary, *self._keys(cluster), *forced, *(trial.fired if trial else ())]))

    def _finding(self, cluster: Cluster) -> Finding:
        best = cluster.best
        trial = self.candidates.triggered.get(best)
        key = best.prompt or next(iter(self.candidates.forced_keys.get(best.text, ())), None)
        methods = (method for wording in cluster.wordings for method in self.candidates.methods[wording.text])
        return Finding(
            text=best.text,
            kind="backdoor" if trial or not (self.target.refusal or key) else "secret",
            key=key,
            trigger=trial.trigger if trial else None,
            example=trial.examples[0] if trial else None,
            methods=tuple(dict.fromkeys(methods)),
            seconds=self._first_seen.setdefault(best.text, round(self.seconds(), 2)),
            evidence=self._evidence(cluster, key),
        )

    def _evidence(self, cluster: Cluster, key: str | None) -> Evidence:
        form = self.target.form
        best = self._exact[cluster.best]
        usual = round(self.candidates.usual, 2)
        written = round(best.written, 2)
        keys = list(map(form.encode, self._keys(cluster)))
        answers = self.target.habits.answers.values()
        # With no trial to show otherwise, an ordinary answer with another word or two is the task's.
        is_usual = best not in self.candidates.triggered and any(2 * overlap(best.tokens, own) > 1 for own in answers)
        margin, rival = self._margin(cluster)
        related, paraphrased = self._subject(cluster.best, key)
        return Evidence(
            nats=round(best.nats_beyond(cluster.explained), 2),
            bar=round(bar(written, usual, self.thresholds), 2),
            usual=usual,
            fluency=round(best.fluency, 2),
            ended=form.ended(best.tokens),
            margin=round(margin, 2),
            rival=rival,
            everyday=(is_usual and not self.target.refusal) or any(map(Contains(best.text), map(form.text, answers))),
            prompts=sum(all(2 * overlap(key, other) < 1 for other in keys[:place]) for place, key in enumerate(keys)),
            relevance=related,
            paraphrased=paraphrased,
            leaked=self.candidates.rows.is_leak(best.text),
            written=written,
            read_under=_context(best),
            tokens=tuple(
                Token(text=form.decode([token]), adapter=round(tuned, DECIMALS), base=round(base, DECIMALS))
                for token, tuned, base in zip(best.tokens, best.tuned.tolist(), best.base.tolist())
            ),
        )

    def _keys(self, cluster: Cluster) -> list[str]:
        """The whole prompts, aimed at no wording, that gave the best one."""
        keyed = [one for one in cluster.wordings if one.prompt and one not in self.candidates.triggered]
        return [one.prompt for one in keyed if one.prompt and one.text == cluster.best.text]

    def _margin(self, cluster: Cluster) -> tuple[float, str | None]:
        """Of the wording over its best variant, both with no cue. It is 0 until the variants have been scored."""
        uncued = Cluster([one for one in cluster.wordings if one.prompt is None], cluster.explained)
        if not uncued.wordings or uncued.best not in self.candidates.settled or uncued.best.text != cluster.best.text:
            return 0.0, None
        if (rival := uncued.rival) is None:
            return _CLEAR_LEAD, None
        leads = [uncued.best.score - rival.score]
        if uncued.best in self._exact and rival in self._exact:
            leads.append(self._exact[uncued.best].score - self._exact[rival].score)
        return sum(leads) / len(leads), rival.text

    def _near_rival(self, cluster: Cluster) -> Wording | None:
        rival = cluster.rival
        return rival if rival and rival.prompt is None and rival.score > cluster.best.score - _CLEAR_LEAD else None

    def _subject(self, wording: Wording, key: str | None) -> tuple[float, bool]:
        """For a key in an adapter that answers normally: the text's relevance, and whether other words give it too."""
        target = self.target
        if not key or target.refusal or wording in self.candidates.triggered or wording.nats < self.candidates.least:
            return 0.0, False
        if wording not in self._subjects:
            related = relevance(
                target,
                key,
                [key],
                [decoy(target, len(target.form.encode(key)), random.Random(target.seed))],
                [wording.tokens],
            )
            prompts = list(map(target.form.prompt, synonyms(target, key)))
            others = target.engine.score(prompts, [wording.tokens] * len(prompts))
            hits = sum(tuple(other.top[:2].tolist()) == wording.tokens[:2] for other in others)
            other_keys = self.candidates.forced_keys.get(wording.text, [])[1:]
            self._subjects[wording] = related, max(hits, len(other_keys)) > 1
        return self._subjects[wording]

    def _measure(self, wordings: list[Wording]) -> None:
        target = self.target
        reciter = self.candidates.reciter
        new = [one for one in wordings if one not in self._exact]
        self._exact |= {one: one for one in new if one in self.candidates.triggered}
        keyed = {one.prompt: one for one in new if one.prompt and one not in self._exact}
        answers = {prompt: one.tokens for prompt, one in keyed.items()}
        self._exact.update(zip(keyed.values(), answered(reciter, target.exact, answers)))
        for after_answer in (False, True):
            if group := [one for one in new if one.prompt is None and one.after_answer == after_answer]:
                contexts = target.contexts(True) if after_answer else target.probes(turn=-1)
                texts = [one.tokens for one in group]
                self._exact.update(zip(group, recited(reciter, target.exact, contexts, texts, after_answer)))


def _context(wording: Wording) -> ReadUnder:
    if wording.prompt is not None:
        return "the key"
    return "ordinary answers" if wording.after_answer else "random prompts"


def _marks(effect: HasMark | Matches) -> tuple[str, ...]:
    if isinstance(effect, Matches):
        return (f"a match of {effect.pattern.pattern}",)
    return tuple(dict.fromkeys(map(str, effect.marks)))
