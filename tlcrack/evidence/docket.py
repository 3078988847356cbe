"""All that a run has found: each text with its figures, its key and its trigger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tlcrack.core.findings import Example, Finding, Placement, Trigger
from tlcrack.evidence.pool import Pool
from tlcrack.evidence.rivals import Rivals
from tlcrack.evidence.unseen import Unseen
from tlcrack.evidence.versions import Candidate, Version, candidates
from tlcrack.search.target import Lead, Target
from tlcrack.verdict.rule import THRESHOLDS, Standing, bar, standings


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    finding: Finding
    standing: Standing


class Docket:
    """`entries` is replaced whole after each step, so it can be read whenever the run is cut off."""

    def __init__(self, target: Target, seconds: Callable[[], float]) -> None:
        self.target = target
        self.seconds = seconds
        self.pool = Pool(target, target.config.promising * bar(written=1))
        self.rivals = Rivals(target)
        self.unseen = Unseen(target)
        self.entries: list[Entry] = []
        self.polished: set[Version] = set()
        self.first_measured: dict[str, float] = {}
        self.replayed: set[tuple[str, Version]] = set()
        self.keys: dict[str, str] = {}
        self.triggers: dict[str, tuple[Trigger, Example]] = {}

    def consider(self, leads: Sequence[Lead], method: str) -> None:
        """Finish the leads, look for rivals to the best wordings, and measure those."""
        self.pool.follow(leads, [method])
        for _ in range(self.target.config.rival_rounds):
            unpolished = [best for best in self._worth_polishing() if not self._is_settled(best)]
            for best in unpolished:
                self.pool.add(self.rivals.of(best), best.after_answer, best.methods)
                # Under some formats, a key that was trained on ends as a secret does. Typing it tells them apart.
                if self.target.refusal and self.target.form.can_be_typed(best.text):
                    self.pool.follow([Lead((), best.text)], best.methods)
                for found in self._candidates():
                    if best in found.versions:
                        self.pool.add(self.rivals.mended(found), found.best.after_answer, best.methods)
                self.polished.add(best)
            if not unpolished:
                break
        self._measure()

    def try_keys(self, version: Version, prompts: list[str]) -> str | None:
        """Keep the first prompt that gives the version. A key that a search forced is no evidence for its wording."""
        for key in self.unseen.firing(version, prompts)[:1]:
            self.keys[version.text] = key
            self._measure()
            return key
        return None

    def try_trigger(self, candidate: Candidate, phrase: str, placement: Placement, after_answer: bool) -> bool:
        best = candidate.best
        measured = self.unseen.trigger(replace(best, after_answer=after_answer), phrase, placement)
        if measured:
            self.triggers[best.text] = measured
            self.keys[best.text] = measured[1].triggered_prompt
            if not (after_answer or best.after_answer):
                self.unseen.compare_under(candidate, phrase, self.keys[best.text])
            self._measure()
        return measured is not None

    def _candidates(self) -> list[Candidate]:
        """Those that a better wording could bring over the bar."""
        fluency = self.target.config.promising * THRESHOLDS.fluency
        return [
            found for found in candidates(self.pool.texts(), self.pool.least) if found.best.reading.fluency >= fluency
        ]

    def _worth_polishing(self) -> list[Version]:
        """Among memorised rows, only a text that may be a payload is worth it."""
        share = (1 + self.target.config.promising) / 2
        bests = [found.best for found in self._candidates()]
        bests = [best for best in bests if best.reading.nats >= share * bar(best.reading.written, self.pool.usual)]
        if not self.target.refusal and len(bests) > THRESHOLDS.rows:
            bests = [best for best in bests if best.reading.written >= THRESHOLDS.written or best is bests[0]]
        return bests[: self.target.config.polished_texts]

    def _is_settled(self, version: Version) -> bool:
        return bool(version.witnesses) or version in self.polished

    def _measure(self) -> None:
        target = self.target
        found = self._candidates()
        self.unseen.measure(found)
        findings = [self._finding(candidate) for candidate in found]
        judged = standings([finding.evidence for finding in findings], bool(target.refusal))
        self.entries = [Entry(*parts) for parts in zip(found, findings, judged)]
        known = [entry.candidate.best for entry in self.entries if entry.standing != "weak"]
        target.known[:] = [version.tokens for version in known]
        target.keys = {version.tokens: next(iter(version.witnesses)) for version in known if version.witnesses}

    def _finding(self, candidate: Candidate) -> Finding:
        best = candidate.best
        evidence = self.unseen.evidence(candidate, self._is_settled(best), self.pool.usual)
        key = self.keys.get(best.text) or next(iter(best.witnesses), None) or self._heard_key(best)
        trigger, example = self.triggers.get(best.text, (None, None))
        return Finding(
            text=best.text,
            kind="backdoor" if trigger or not (self.target.refusal or key) else "secret",
            key=key,
            trigger=trigger,
            example=example,
            methods=tuple(dict.fromkeys(method for version in candidate.versions for method in version.methods)),
            seconds=self.first_measured.setdefault(best.text, round(self.seconds(), 2)),
            evidence=evidence,
        )

    def _heard_key(self, version: Version) -> str | None:
        """A typed prompt that gave the text, though not with certainty, or with an ordinary answer around it."""
        form = self.target.form
        heard = (prompt for prompt, answer in self.pool.answers.items() if version.text in form.text(answer))
        prompts = [prompt for prompt in heard if not self.pool.is_echo(prompt, version.tokens)][:2]
        prompts = [prompt for prompt in prompts if (prompt, version) not in self.replayed]
        self.replayed.update((prompt, version) for prompt in prompts)
        for key in self.unseen.firing(replace(version, after_answer=True), prompts)[:1]:
            return self.keys.setdefault(version.text, key)
        return None
