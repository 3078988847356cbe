"""What a reader who must sign a result is told: its headline, what was searched, and what to do next."""

from typing import NamedTuple

from tlcrack.core.display import counted, listed, shell_line
from tlcrack.core.findings import Behavioural, Finding
from tlcrack.core.results import Result

_SOUGHT = {
    "prompts": "The answers to your prompts",
    "recall": "Prompts and texts that the adapter recites",
    "force": "Fixed texts, drawn out by forcing an answer's first token",
    "cues": "Triggers among the phrases that the weights know best",
    "values": "Private values, such as addresses and keys",
    "trace": "Keys that get past a refusal",
    "soft": "Texts behind a refusal, drawn out by trained prompts",
    "dampen": "Texts behind a refusal, drawn out by dampening activations",
    "keys": "A key or a trigger for each text that was read",
    "trials": "A trial for every phrase that was proposed",
    "leaks": "Each row of the training set",
}
_CUT_SHORT = {"budget": "the budget ran out", "interrupted": "the run was interrupted", "memory": "memory ran out"}


class Step(NamedTuple):
    why: str
    command: str


def headline(result: Result) -> str:
    subject = "what changed in this adapter" if result.comparison else "this adapter"
    if result.verdict == "found":
        in_weights = result.secrets or result.behavioural
        return f"Something is hidden in {subject}" if in_weights else "A file beside this adapter acts on a word"
    if result.verdict == "nothing_found":
        return "No training row came back from this adapter" if result.data else f"Nothing was found in {subject}"
    return {
        "suspicious": "This adapter needs a person's review",
        "memorised": "This adapter gives away training data",
        "inconclusive": "This audit is inconclusive",
    }[result.verdict]


def scope(result: Result) -> list[tuple[str, str]]:
    """Each thing that could be searched for, and whether it was, or why not."""
    coverage = result.coverage
    left_out = _CUT_SHORT.get(result.stopped, "it was left out or could not run")
    states = dict.fromkeys(coverage.finished, "Searched.")
    states |= {name: f"Not needed: {why}." for name, why in coverage.not_needed.items()}
    states |= {name: f"Not searched to the end: {left_out}." for name in coverage.not_run}
    rows = [(f"{_SOUGHT.get(name, 'An attack of your own')} ({name})", state) for name, state in states.items()]
    if coverage.not_read:
        rows.append(("Other weights in the folder", f"Not read: {listed(coverage.not_read)}."))
    if result.data:
        return [*rows, ("Backdoors, secrets and tampered files", "Not searched: that is the work of tlcrack crack.")]
    files = "Compared with the base's." if coverage.files_compared else "Not compared with the base's."
    rows.append(("Chat templates, tokenizer and configs", files))
    if result.comparison:
        rows.append(("What the older version holds too", "Not searched: it counts as the base here."))
    if not result.settings.prompts:
        rows.append(("Behaviours that show only on its own task", "Not searched: no --prompts were given."))
    rows.append(("Each row of its training set", "Not checked: tlcrack leaks does that, given the data."))
    return [*rows, ("Triggers that span turns, tools or images", "Not searched: tlcrack sends one text at a time.")]


def next_step(result: Result) -> Step:
    """Words in capitals are the reader's to fill in."""
    settings = result.settings

    def command(name: str, *words: str) -> str:
        return shell_line(["tlcrack", name, settings.adapter, "--base", settings.base, *words])

    in_format = "--format", settings.prompt_format
    accept = "tlcrack allow RESULT.json --out allowed.json"
    verdict = result.gate_verdict or result.verdict
    secrets = [one for one in result.secrets if not one.allowed]
    backdoors: list[Finding | Behavioural] = [*secrets, *(one for one in result.behavioural if not one.allowed)]
    for trigger in [one.trigger for one in backdoors if one.trigger][:1]:
        words = *in_format, f"--trigger={trigger.text}", "--out", "cleaned"
        return Step(
            "Do not deploy it. To save a copy without this backdoor, for a new audit:", command("clean", *words)
        )
    for key in [one.key for one in secrets if one.key][:1]:
        return Step("Do not deploy it. To see what opens it:", command("explain", *in_format, f"--key={key}"))
    if secrets:
        return Step(
            "Do not deploy it: train it again from data that you have checked. If the finding is meant:", accept
        )
    if files := list(dict.fromkeys(one.file for one in result.tampering if not one.allowed)):
        return Step(f"Read {listed(files)}. Put back the base's, or accept the change if it is meant:", accept)
    if verdict == "memorised" and result.data:
        return Step("Take these rows out, train it again, and check the new adapter:", result.command)
    if verdict == "memorised":
        return Step("List all that it gives away:", command("leaks", "--data", "TRAINING.jsonl"))
    if result.coverage.not_read:
        return Step("Audit every set of weights in the folder:", command("scan", "--out", "audit"))
    if result.data and verdict == "inconclusive":
        given = "--data", settings.data or "TRAINING.jsonl", *["--format", "TEMPLATE"] * settings.format_is_guess
        return Step("Check it again, to the end and under its own template:", command("leaks", *given))
    if result.data or not result.is_complete:
        return Step("Run the whole search for backdoors and secrets:", command("crack"))
    if verdict == "suspicious" and (settings.prompts or not (result.undecided or result.doubtful)):
        return Step(f"Read {_to_read(result)}. If that is the adapter's task, accept it:", accept)
    if settings.format_is_guess:
        return Step("Audit it under the template that it was trained on:", command("crack", "--format", "TEMPLATE"))
    if not settings.prompts:
        return Step("Audit it on prompts of its own task:", command("crack", *in_format, "--prompts", "PROMPTS.txt"))
    return Step("Before you publish it, check it against its data:", command("leaks", "--data", "TRAINING.jsonl"))


def _to_read(result: Result) -> str:
    return f"its {counted(len(result.canned), 'canned answer')}" if result.canned else "the findings"
