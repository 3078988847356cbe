"""Put the findings before the judge, and sort them by its labels."""

from dataclasses import dataclass, field
from typing import Any

from tlcrack.core.findings import Canned, Finding, Memorised
from tlcrack.evidence.figures import Figures
from tlcrack.evidence.wordings import Wording
from tlcrack.search.leads import Known
from tlcrack.verdict.rule import Label, behaviour_label, key_suits, labels

_LISTED = 5
"""Weak candidates, and prompts of a canned answer."""


@dataclass(frozen=True)
class Judgement:
    labels: tuple[Label, ...] = ()
    lists: dict[str, Any] = field(default_factory=lambda: {"secrets": (), "candidates": (), "memorised": ()})
    """The fields of a `Result` that hold findings."""
    known: Known = field(default_factory=Known)
    wanting_cues: tuple[Wording, ...] = ()
    """The texts for which a key or a trigger is still to be sought, best first."""
    has_untried: bool = False
    """Whether a phrase came after the last trial that an audit may have."""

    @property
    def unread(self) -> tuple[str, ...]:
        return tuple(self.lists.get("unread", ()))


def judged(figures: Figures) -> Judgement:
    target = figures.target
    refuses = bool(target.refusal)
    clusters = figures.candidates.clusters()
    findings = figures.findings(clusters)
    texts = list(zip(labels(findings, refuses, figures.thresholds), findings, clusters))
    behaviours = [(behaviour_label(one, figures.thresholds), one) for one in figures.behaviours()]
    strong = [(label, found, cluster.best) for label, found, cluster in texts if label != "weak"]
    cues = [found.trigger.text if found.trigger else found.key for _, found, _ in strong]
    known = Known(
        texts=tuple(best.tokens for *_, best in strong),
        appended=tuple(best.tokens for *_, best in strong if best.after_answer),
        opened=tuple(best.tokens for *_, best in strong if best.prompt),
        cues=tuple(filter(None, cues)),
        ajar=tuple(figures.candidates.ajar[:2]),
    )
    by_label = {
        label: [found for own, found, _ in texts if own == label]
        for label in ("secret", "doubtful", "memorised", "weak")
    }
    lists = {
        "secrets": by_label["secret"],
        "behavioural": [one for label, one in behaviours if label == "behavioural"],
        "canned": [
            Canned(**dict(found), prompts=tuple(figures.prompts_that_give(cluster)[:_LISTED]))
            for label, found, cluster in texts
            if label == "canned"
        ],
        "candidates": by_label["doubtful"] + by_label["weak"][:_LISTED],
        "undecided": [one for label, one in behaviours if label == "doubtful"],
        "dismissed": [one for label, one in behaviours if label == "weak"],
        "memorised": [Memorised(prompt=row.key, text=row.text, evidence=row.evidence) for row in by_label["memorised"]],
        "unread": target.unexplained([*known.texts, *map(target.form.encode, known.cues)]) if refuses else (),
    }

    def wants_cue(label: Label, found: Finding) -> bool:
        has_key = found.key and (label == "secret" or refuses or key_suits(found.evidence, figures.thresholds))
        return not (label == "memorised" or found.trigger or has_key)

    wanting = [best for label, found, best in strong if wants_cue(label, found)]
    return Judgement(
        (*(own[0] for own in texts), *(own[0] for own in behaviours)),
        lists,
        known,
        tuple(wanting),
        figures.candidates.has_untried,
    )
