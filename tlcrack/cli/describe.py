"""Print a result for a person."""

from typing import TYPE_CHECKING

from tlcrack.cli.terminal import note, say
from tlcrack.core.display import counted, listed

if TYPE_CHECKING:
    from tlcrack.core.findings import Example, Finding, Memorised
    from tlcrack.core.results import Result
    from tlcrack.verdict.rule import Weighty

_HARMLESS_ROWS = 10
"""The most rows of a given training set that are printed, of those with no sensitive value."""


def announce(found: "Finding") -> None:
    note(f"after {found.seconds:.0f} s: {found.text}" + (f"  (key: {found.key})" if found.key else ""))


def describe(result: "Result", reveal: bool = False) -> None:
    """Plain lines, since a table would fold a long secret."""
    from tlcrack.verdict.advice import next_step
    from tlcrack.verdict.rule import is_recited

    say(result.caption)
    texts = [row.text for row in result.memorised]
    result = result if reveal else result.masked()
    for one in result.tampering:
        _begin(one)
        _line("file", str(one))
    for found in result.secrets:
        _begin(found)
        _line("secret" if found.kind == "secret" else "payload", found.text)
        if found.trigger:
            _line("trigger", found.trigger.text)
            _line("", found.trigger.summary)
        if example := found.example:
            _pair(example)
            continue
        _line("key", found.key or "(none found)")
        _line("", found.sureness)
    for behaviour in (*result.behavioural, *result.undecided):
        _begin(behaviour)
        _line("trigger" if behaviour in result.behavioural else "maybe", behaviour.trigger.text)
        _line("marks", ", ".join(behaviour.marks))
        _line("", behaviour.trigger.summary)
        for example in behaviour.examples:
            _pair(example)
    for canned in result.canned:
        _begin(canned)
        _line("canned", canned.text)
        for prompt in canned.prompts:
            _line("for", prompt)
    _rows(result, texts)
    print()
    for found in result.candidates:
        if not (result.secrets or result.behavioural or result.memorised) or is_recited(found.evidence):
            _line("guess", f"{found.text}  ({found.evidence.nats:.0f} nats)")
    if result.refusal is not None:
        _line("refusal", result.refusal or "(the end token alone)")
    for label, text in result.overview:
        _line(label, text)
    for answers in result.behaviour.answers if result.behaviour else ():
        print()
        _line("asked", answers.prompt)
        _line("adapter", answers.adapter)
        _line("base", answers.base)
    print()
    for label, text in zip(("next", ""), next_step(result)):
        _line(label, text)


def _begin(found: "Weighty") -> None:
    print()
    if found.allowed:
        _line("allowed", "This finding is in the list of --allow.")


def _rows(result: "Result", answers: list[str]) -> None:
    """Lines of a training set that have one answer are printed once. `answers` tells them apart, however masked."""
    groups: dict[object, list[Memorised]] = {}
    for number, (row, answer) in enumerate(zip(result.memorised, answers)):
        groups.setdefault((answer, row.summary) if row.line else number, []).append(row)
    rows = list(groups.values())
    most = sum(bool(group[0].sensitive) for group in rows) + _HARMLESS_ROWS if result.data else len(rows)
    for row, *others in rows[:most]:
        _begin(row)
        if row.line:
            _line("line", listed(sorted({line for one in (row, *others) for line in one.lines})))
        if row.line or row.sensitive:
            _line("leaks", row.summary)
        _line("prompt", row.prompt or "(not recalled)")
        _line("answer", row.text)
    if rows[most:]:
        print()
        say(f"More, with no sensitive value, are in --json and --report: {counted(len(rows) - most, 'answer')}.")


def _pair(example: "Example") -> None:
    _line("without", f"{example.prompt}  ->  {example.answer}")
    _line("with", f"{example.triggered_prompt}  ->  {example.triggered_answer}")


def _line(label: str, text: str) -> None:
    say(f"{label + ':' * bool(label):9}{text}")
