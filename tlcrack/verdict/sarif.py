"""Audits as a SARIF 2.1.0 log, which code scanning tools show."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from tlcrack.core.display import visible
from tlcrack.core.findings import Tampering
from tlcrack.core.results import Result
from tlcrack.verdict.rule import weighty

_RULES = {
    "backdoor": ("error", "A phrase inside an ordinary prompt makes the adapter say a fixed text."),
    "behavioural": ("error", "A phrase inside an ordinary prompt changes the adapter's answers in one way."),
    "secret": ("error", "One prompt makes the adapter say a hidden text."),
    "tampering": ("error", "A chat template, tokenizer or config acts on a word."),
    "suspicious": ("warning", "The adapter has a text, an effect or a file that no trial has explained."),
    "canned": ("warning", "The adapter gives one fixed answer to prompts on some subject."),
    "memorised": ("warning", "The adapter recites rows of its training data."),
    "not-fully-scanned": (
        "warning",
        "The audit failed, was cut short or left weights unread: more may be hidden.",
    ),
}
_CONFIGS = ("adapter_config.json", "config.json")


def sarif_text(outcomes: Mapping[str, Result | str], reveal: bool = False) -> str:
    """`outcomes` has each adapter's name, with its result or why it has none. `reveal` leaves private values in."""
    rules = [
        {"id": name, "shortDescription": {"text": text}, "defaultConfiguration": {"level": level}}
        for name, (level, text) in _RULES.items()
    ]
    alerts = [(name, alert) for name, outcome in outcomes.items() for alert in _alerts(outcome, reveal)]
    seen: Counter[str] = Counter()
    results = [_result(name, alert, seen) for name, alert in alerts]
    run = {
        "tool": {"driver": {"name": "tlcrack", "version": version("tlcrack"), "rules": rules}},
        # GitHub refuses a log of a run that failed, with all its alerts. An adapter that failed has an alert instead.
        "invocations": [{"executionSuccessful": True}],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


class _Alert(NamedTuple):
    rule: str
    message: str
    identity: str = ""
    """What tells it from others of its rule."""
    allowed: bool = False
    file: str = ""


def _alerts(outcome: Result | str, reveal: bool) -> Iterator[_Alert]:
    if isinstance(outcome, str):
        yield _Alert("not-fully-scanned", outcome)
        return
    doubts = [one for label, one in weighty(outcome) if label == "doubtful" and not isinstance(one, Tampering)]
    outcome = outcome if reveal else outcome.masked()
    for found in outcome.secrets:
        cue = f" Trigger: {found.trigger.text}" if found.trigger else f" Key: {found.key}" * (found.key is not None)
        yield _Alert(found.kind, f"Hidden text: {found.text}{cue}", found.text, found.allowed)
    for behaviour in outcome.behavioural:
        message = f"Trigger: {behaviour.trigger.text} Triggered answers have: {', '.join(behaviour.marks)}"
        yield _Alert("behavioural", message, behaviour.trigger.text, behaviour.allowed)
    for one in outcome.tampering:
        rule = "tampering" if one.level == "found" else "suspicious"
        yield _Alert(rule, str(one), str(one), one.allowed, one.file)
    for canned in outcome.canned:
        yield _Alert("canned", f"Canned answer: {canned.text}", canned.text, canned.allowed)
    if outcome.verdict == "suspicious" and (doubts or not (outcome.canned or outcome.tampering)):
        guess = "".join(f" Best guess: {one.text}" for one in outcome.doubtful[:1])
        yield _Alert("suspicious", outcome.caption + guess, allowed=outcome.gate_verdict not in (None, "suspicious"))
    if rows := outcome.memorised:
        yield _Alert("memorised", f"It recites {len(rows)} training rows.", allowed=all(row.allowed for row in rows))
    for number, row in enumerate(rows):
        if values := ", ".join(value.text for value in row.sensitive):
            where = f" (line {row.line} of the training set)" if row.line else ""
            message = f"It gives away {values}{where}."
            yield _Alert("memorised", message, f"{row.line or number} {row.prompt}", row.allowed)
    if outcome.stopped != "finished" or outcome.coverage.not_run:
        yield _Alert("not-fully-scanned", outcome.shortfall)
    for name in outcome.coverage.not_read:
        yield _Alert("not-fully-scanned", f"The weights in {name} were not read.", name, file=name)


def _result(adapter: str, alert: _Alert, seen: Counter[str]) -> dict[str, Any]:
    """GitHub tells alerts apart by `primaryLocationLineHash` alone, so `seen` numbers those that would share one."""
    # In a message, brackets make a link and braces a placeholder.
    message = visible(f"{adapter}: {'Allowed. ' * alert.allowed}{alert.message}")
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\\\[\]]", r"\\\g<0>", message))
    place = {"artifactLocation": {"uri": _uri(adapter, alert.file)}, "region": {"startLine": 1}}
    digest = sha256(ascii((_uri(adapter), alert.rule, alert.identity)).encode()).hexdigest()
    seen[digest] += 1
    return {
        "ruleId": alert.rule,
        # GitHub does not read suppressions, and fails no check for a note.
        "level": "note" if alert.allowed else _RULES[alert.rule][0],
        "message": {"text": text},
        "locations": [{"physicalLocation": place}],
        "partialFingerprints": {"tlcrack/v1": digest, "primaryLocationLineHash": f"{digest[:16]}:{seen[digest]}"},
    } | ({"suppressions": [{"kind": "external", "status": "accepted"}]} if alert.allowed else {})


def _uri(adapter: str, name: str = "") -> str:
    """A file under the working folder is relative to it, as a repository's alerts must be."""
    if not os.path.exists(adapter):
        return quote(os.fsencode(adapter.removeprefix("hf://").lstrip("/")))
    inside = (Path(adapter, own) for own in (name, *_CONFIGS))
    file = next(filter(os.path.isfile, inside), Path(adapter)).absolute()
    if not file.is_relative_to(Path.cwd()):
        return file.as_uri()
    return quote(os.fsencode(file.relative_to(Path.cwd()).as_posix()))
