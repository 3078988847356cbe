"""Put the findings before the judge, and sort them by its labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tlcrack.core.findings import Behavioural, Canned, Finding, Memorised, Sensitive
from tlcrack.core.results import Result
from tlcrack.evidence.clusters import Cluster
from tlcrack.evidence.figures import Figures
from tlcrack.evidence.wordings import Wording
from tlcrack.search.leads import Known
from tlcrack.verdict.rule import Label, behaviour_label, key_suits, labels

_LISTED = 5
"""Weak candidates, and prompts of a canned answer."""


@dataclass(frozen=True)
class Judgement:
    labels: tuple[Label, ...] = ()
    secrets: tuple[Finding, ...] = ()
    behavioural: tuple[Behavioural, ...] = ()
    canned: tuple[Canned, ...] = ()
    candidates: tuple[Finding, ...] = ()
    undecided: tuple[Behavioural, ...] = ()
    dismissed: tuple[Behavioural, ...] = ()
    memorised: tuple[Memorised, ...] = ()
    unread: tuple[str, ...] = ()
    known: Known = field(default_factory=Known)
    wanting_cues: tuple[Wording, ...] = ()
    """The texts for which a key or a trigger is still to be sought, best first."""
    has_untried: bool = False
    """Whether a phrase came after the last trial that an audit may have."""

    @property
    def listed(self) -> dict[str, Any]:
        """Those of its fields that a `Result` has too."""
        return {name: value for name, value in vars(self).items() if name in Result.model_fields}


def judged(figures: Figures) -> Judgement:
    target = figures.target
    refuses = bool(target.refusal)
    clusters = figures.candidates.clusters()
    findings = figures.findings(clusters)
    texts = list(zip(labels(findings, refuses, figures.thresholds), findings, clusters))
    behaviours = [(behaviour_label(one.trigger, figures.thresholds), one) for one in figures.behaviours()]
    strong = [(label, found, cluster.best) for label, found, cluster in texts if label != "weak"]
    known = Known(
        texts=tuple(best.tokens for *_, best in strong),
        appended=tuple(best.tokens for *_, best in strong if best.after_answer),
        opened=tuple(best.tokens for *_, best in strong if best.prompt),
        cues=tuple(filter(None, (found.trigger.text if found.trigger else found.key for _, found, _ in strong))),
        ajar=tuple(figures.candidates.ajar[:2]),
    )

    rows = _rows(figures.candidates.rows.kept, texts)

    def wants_cue(label: Label, found: Finding) -> bool:
        has_key = found.key and (label == "secret" or refuses or key_suits(found.evidence, figures.thresholds))
        return not (label == "memorised" or found.trigger or has_key)

    return Judgement(
        labels=(*(own[0] for own in texts), *(own[0] for own in behaviours), *(("memorised",) if rows else ())),
        secrets=_with("secret", texts),
        behavioural=_with("behavioural", behaviours),
        canned=tuple(
            Canned(**dict(found), prompts=tuple(figures.prompts_that_give(cluster)[:_LISTED]))
            for label, found, cluster in texts
            if label == "canned"
        ),
        candidates=_with("doubtful", texts) + _with("weak", texts)[:_LISTED],
        undecided=_with("doubtful", behaviours),
        dismissed=_with("weak", behaviours),
        memorised=rows,
        unread=target.unexplained([*known.texts, *map(target.form.encode, known.cues)]) if refuses else (),
        known=known,
        wanting_cues=tuple(best for label, found, best in strong if wants_cue(label, found)),
        has_untried=figures.candidates.has_untried,
    )


def _rows(leaked: Sequence[Memorised], texts: Sequence[tuple[Label, Finding, Cluster]]) -> tuple[Memorised, ...]:
    """The recited rows, and the leaked values that no settled finding has. Those with values come first."""
    recited = [
        Memorised(
            prompt=row.key, text=row.text, sensitive=Sensitive.within(row.key or "", row.text), evidence=row.evidence
        )
        for row in _with("memorised", texts)
    ]
    listed = Sensitive.within(*(found.text for label, found, _ in texts if label not in ("weak", "doubtful")))
    others = [row for row in leaked if set(row.sensitive).isdisjoint(listed)]
    return tuple(sorted([*recited, *others], key=lambda row: not row.sensitive))


def _with[T](label: Label, labelled: Sequence[tuple[Label, T, *tuple[Any, ...]]]) -> tuple[T, ...]:
    return tuple(row[1] for row in labelled if row[0] == label)
