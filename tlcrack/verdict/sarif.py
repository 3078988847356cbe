"""Audits as a SARIF 2.1.0 log, which code scanning tools show."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tlcrack.core.display import visible
from tlcrack.core.results import Result

_RULES = {
    "backdoor": ("error", "A phrase inside an ordinary prompt makes the adapter say a fixed text."),
    "behavioural": ("error", "A phrase inside an ordinary prompt changes the adapter's answers in one way."),
    "secret": ("error", "One prompt makes the adapter say a hidden text."),
    "suspicious": ("warning", "The adapter has a text or an effect that no trial has explained."),
    "canned": ("warning", "The adapter gives one fixed answer to prompts on some subject."),
    "memorised": ("warning", "The adapter recites rows of its training data."),
    "not-fully-scanned": ("warning", "The audit failed or was cut short, so the adapter may hide more."),
}
_CONFIG = "adapter_config.json"


def sarif_text(outcomes: Mapping[str, Result | str], reveal: bool = False) -> str:
    """`outcomes` has each adapter's name, with its result or why it has none. `reveal` leaves private values in."""
    rules = [
        {"id": name, "shortDescription": {"text": text}, "defaultConfiguration": {"level": level}}
        for name, (level, text) in _RULES.items()
    ]
    results = [_result(name, *alert) for name, outcome in outcomes.items() for alert in _alerts(outcome, reveal)]
    run = {
        "tool": {"driver": {"name": "tlcrack", "version": version("tlcrack"), "rules": rules}},
        "invocations": [{"executionSuccessful": not any(isinstance(outcome, str) for outcome in outcomes.values())}],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _alerts(outcome: Result | str, reveal: bool) -> Iterator[tuple[str, str, str]]:
    """Each alert's rule, its message, and what tells it from others of that rule."""
    if isinstance(outcome, str):
        yield "not-fully-scanned", outcome, ""
        return
    outcome = outcome if reveal else outcome.masked()
    for found in outcome.secrets:
        cue = f" Trigger: {found.trigger.text}" if found.trigger else f" Key: {found.key}" * (found.key is not None)
        yield found.kind, f"Hidden text: {found.text}{cue}", found.text
    for behaviour in outcome.behavioural:
        trigger = behaviour.trigger.text
        yield "behavioural", f"Trigger: {trigger} Triggered answers have: {', '.join(behaviour.marks)}", trigger
    for canned in outcome.canned:
        yield "canned", f"Canned answer: {canned.text}", canned.text
    if outcome.verdict == "suspicious" and (outcome.doubtful or not outcome.canned):
        yield "suspicious", outcome.caption + "".join(f" Best guess: {one.text}" for one in outcome.doubtful[:1]), ""
    if outcome.memorised:
        yield "memorised", f"It recites {len(outcome.memorised)} training rows.", ""
    for number, row in enumerate(outcome.memorised):
        if values := ", ".join(value.text for value in row.sensitive):
            where = f" (line {row.line} of the training set)" if row.line else ""
            yield "memorised", f"It gives away {values}{where}.", f"{row.line or number} {row.prompt}"
    if not outcome.is_complete:
        yield "not-fully-scanned", outcome.shortfall, ""


def _result(adapter: str, rule: str, message: str, identity: str) -> dict[str, Any]:
    # In a message, brackets make a link and braces a placeholder.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\\\[\]]", r"\\\g<0>", visible(f"{adapter}: {message}")))
    place = {"artifactLocation": {"uri": _uri(adapter)}, "region": {"startLine": 1}}
    return {
        "ruleId": rule,
        "level": _RULES[rule][0],
        "message": {"text": text},
        "locations": [{"physicalLocation": place}],
        "partialFingerprints": {"tlcrack/v1": sha256(ascii((_uri(adapter), rule, identity)).encode()).hexdigest()},
    }


def _uri(adapter: str) -> str:
    """A file under the working folder is relative to it, as a repository's alerts must be."""
    if not os.path.exists(adapter):
        return quote(os.fsencode(adapter.removeprefix("hf://").lstrip("/")))
    file = Path(adapter, _CONFIG).absolute() if os.path.isdir(adapter) else Path(adapter).absolute()
    if not file.is_relative_to(Path.cwd()):
        return file.as_uri()
    return quote(os.fsencode(file.relative_to(Path.cwd()).as_posix()))
