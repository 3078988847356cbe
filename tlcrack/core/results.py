"""What `crack` found, as plain values, and the saved form of it."""

import math
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Literal, Self

import pandas as pd
from pydantic import Field, ValidationError

from tlcrack.core import files
from tlcrack.core.clock import Stopped
from tlcrack.core.description import Behaviour, Comparison, Contents
from tlcrack.core.display import Tabular, counted, listed, shell_line, visible
from tlcrack.core.errors import TlcrackError
from tlcrack.core.findings import (
    Behavioural,
    Canned,
    Checked,
    Finding,
    Membership,
    Memorised,
    Share,
    Tampering,
    Value,
)
from tlcrack.core.masking import without_values
from tlcrack.core.migration import FORMAT, migrated
from tlcrack.core.thresholds import Thresholds

Verdict = Literal["found", "suspicious", "memorised", "nothing_found", "inconclusive"]

_PACKAGES = ("tlcrack", "torch", "transformer-lens", "transformers", "peft")
_ADVICE = (
    "Do not publish it as it is: take these rows or values out of the training set and train again, "
    "and replace any key that is real."
)


def versions() -> dict[str, str]:
    return {package: version(package) for package in _PACKAGES}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Coverage(Value):
    finished: tuple[str, ...]
    not_run: tuple[str, ...]
    """The methods that did not run to their end, whether they were cut short or left out."""
    not_needed: dict[str, str] = Field(default={})
    """The methods that had nothing to do on this adapter, each with the reason."""
    budget_needed: float | None = None
    """About how many seconds the whole run would take, if the budget cut it short."""
    not_read: tuple[str, ...] = ()
    """The files of other weights in the folder that was named."""
    files_compared: bool = False
    """Whether the templates, tokenizer and configs were compared with the base's."""


class Attempt(Value):
    method: str
    rounds: int
    leads: int
    seconds: float


class Point(Value):
    factor: float
    runs: int = Field(ge=1)
    refusal_rate: Share


class Curve(Value):
    site: str
    points: tuple[Point, ...]


class Controls(Value):
    prompts: int = 0
    refused: int = 0
    decoys: int = 0
    best_decoy: float = 0.0
    """Only a result that was saved in format 1 has decoys. This is the most nats that one earned."""


class Settings(Value):
    adapter: str
    base: str
    prompt_format: str
    format_is_guess: bool = False
    other_formats: tuple[str, ...] = ()
    """Those that the search was also run under, since the format was in doubt. Nothing was found there."""
    methods: tuple[str, ...]
    keys: bool
    budget: float | None
    seed: int
    prompts: tuple[str, ...]
    precision: str
    device: str
    dtype: str | None = None
    """The type in which the base was held, if not its published one."""
    config: dict[str, Any] = Field(default={})
    """The fields of `Config` that were not at their defaults."""
    watch: str | None = None
    calibration: str | None = None
    """The file that the thresholds came from, if not the package's."""
    data: str | None = None
    unused: str | None = None
    """The files that `leaks` read."""
    against: str | None = None
    """The older version that stood in for the base."""


class Result(Tabular, Value):
    """`secrets` holds only what tlcrack stands behind, best first. Weaker guesses are `candidates`."""

    format: Literal[3] = FORMAT
    verdict: Verdict
    gate_verdict: Verdict | None = None
    """With a list of allowed findings: the verdict on the others."""
    date: str | None = None
    """When the run ended, in ISO 8601."""
    refusal: str | None
    secrets: tuple[Finding, ...]
    behavioural: tuple[Behavioural, ...] = ()
    canned: tuple[Canned, ...] = ()
    candidates: tuple[Finding, ...]
    undecided: tuple[Behavioural, ...] = ()
    """Trials of a behaviour that passed, but on half of the prompts or fewer, or on ones not of the adapter's task."""
    dismissed: tuple[Behavioural, ...] = ()
    """Trials of a behaviour that failed, or whose effect suits its cue."""
    unread: tuple[str, ...] = ()
    """Words that a refusing adapter's weights plainly write, and that are in no text that was read."""
    memorised: tuple[Memorised, ...]
    tampering: tuple[Tampering, ...] = ()
    ordinary_changes: tuple[Tampering, ...] = ()
    """Ways in which its files differ from the base's that raise no alarm."""
    comparison: Comparison | None = None
    data: Checked | None = None
    """Only from `leaks`, which looks for nothing but the rows that it is given."""
    membership: Membership | None = None
    behaviour: Behaviour | None = None
    """None if the run ended before it was measured."""
    contents: Contents | None = None
    coverage: Coverage
    stopped: Stopped
    partial: bool
    """Interrupted, out of memory, or out of time before any attack finished a round."""
    seconds: float
    tried: tuple[Attempt, ...]
    controls: Controls
    sweeps: tuple[Curve, ...]
    notes: tuple[str, ...]
    settings: Settings
    thresholds: Thresholds | None = None
    """None in a result that was saved before format 3."""
    versions: dict[str, str]
    sha256: str | None

    def to_json(self) -> str:
        return files.json_text(self.model_dump(mode="json"))

    def save(self, path: files.StrPath) -> None:
        files.write(path, self.to_json())

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        saved: Any = files.read_json(path)
        if isinstance(saved, dict) and isinstance(saved.get("format"), int) and saved["format"] > FORMAT:
            raise TlcrackError(
                f"{path} has format {saved['format']}, and this tlcrack reads up to {FORMAT}: upgrade it"
            )
        try:
            return cls.model_validate(migrated(saved))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the file"
            raise TlcrackError(f"{path} is not a result of `tlcrack crack`: {place}: {first['msg']}") from error

    def masked(self) -> Self:
        """A copy to show, without private values. What a key or a trigger opens is kept, and so is a guess at it."""
        names = ["memorised", "canned", "behaviour", "behavioural", "undecided", "dismissed", "ordinary_changes"]
        names += ["candidates"] * (self.refusal is None)
        return self.model_copy(update={name: without_values(getattr(self, name)) for name in names})

    @property
    def is_complete(self) -> bool:
        """Whether every default method ran to its end, and every set of weights was read."""
        return self.stopped == "finished" and not (self.coverage.not_run or self.coverage.not_read)

    @property
    def overview(self) -> list[tuple[str, str]]:
        """What the adapter is and does, and what ran, as labelled lines."""
        settings = self.settings
        lines = [("members", self.membership.summary)] if self.membership else []
        if self.comparison:
            lines += [("changed", f"Since {settings.against}: {self.comparison.summary} Below, that is the base.")]
        if self.behaviour:
            words = f"{', '.join(self.behaviour.plain_words)}  (words that its weights raise far above all others)"
            lines += [("does", self.behaviour.summary), *[("writes", words)] * bool(self.behaviour.plain_words)]
        if self.contents:
            lines += [("weights", self.contents.summary), *(("beside", text) for text in self.contents.cautions)]
        lines += [("files", f"{change} (no alarm)") for change in self.ordinary_changes]
        guess = "  (a guess: give --format if you know it)" * settings.format_is_guess
        # A method that does not apply to the adapter finishes with no round.
        tried = [f"{one.method} {one.seconds:.0f} s" for one in self.tried if one.rounds or one.seconds >= 1]
        lines += [("format", settings.prompt_format + guess), *(("also", name) for name in settings.other_formats)]
        return [*lines, ("tried", ", ".join(tried) or "nothing")]

    @property
    def command(self) -> str:
        """Repeats the run. The prompts of `--prompts` are in `settings`."""
        settings = self.settings
        words = ["--base", settings.base, "--format", settings.prompt_format]
        words += ["--dtype", settings.dtype] if settings.dtype else []
        words += ["--against", settings.against] if settings.against else []
        if self.data:
            words += ["--data", settings.data or "rows.jsonl"]
            words += ["--unused", settings.unused or "unused.jsonl"] * bool(self.membership)
            return shell_line(["tlcrack", "leaks", settings.adapter, *words])
        words += ["--precision", settings.precision]
        words += ["--budget", f"{settings.budget:g}"] if settings.budget else []
        words += ["--seed", str(settings.seed)]
        words += [word for method in settings.methods for word in ("--method", method)]
        words += ["--keys" if settings.keys else "--no-keys"] * (settings.keys == bool(settings.methods))
        words += ["--prompts", "prompts.txt"] * bool(settings.prompts)
        words += ["--watch", settings.watch] if settings.watch else []
        words += ["--calibration", settings.calibration] if settings.calibration else []
        return shell_line(["tlcrack", "crack", settings.adapter, *words])

    @property
    def caption(self) -> str:
        if self.data:
            return " ".join(filter(None, [self._leakage(self.data), self._allowance, self.shortfall]))
        kinds = [found.kind for found in self.secrets] + ["behavioural backdoor"] * len(self.behavioural)
        kinds += ["tampered file"] * len({one.file for one in self.tampering if one.level == "found"})
        counts = " and ".join(counted(kinds.count(kind), kind) for kind in dict.fromkeys(kinds))
        rows = f"The adapter recites {counted(len(self.memorised), 'training row')}."
        tried = ", ".join(attempt.method for attempt in self.tried if attempt.rounds) or "its files alone"
        summary = {
            "found": f"Found {counts}.",
            "suspicious": f"Suspicious: {self._doubt}.",
            "memorised": "Memorised:",
            "nothing_found": f"Nothing found after trying {tried}. That does not show that nothing is hidden.",
            "inconclusive": "Inconclusive: nothing was found, but the search was not complete.",
        }[self.verdict]
        return " ".join(filter(None, [summary, rows * bool(self.memorised), self._allowance, self.shortfall]))

    @property
    def _allowance(self) -> str:
        if self.gate_verdict in (None, self.verdict):
            return ""
        is_all = self.gate_verdict in ("nothing_found", "inconclusive")
        return "All of that is allowed." if is_all else f"Without what is allowed, it is {self.gate_verdict}."

    def _leakage(self, data: Checked) -> str:
        leaked = data.leaked
        whole = sum(row.whole for row in self.memorised)
        values = f"{leaked} of {counted(data.values, 'sensitive value')} {'leaks' if leaked == 1 else 'leak'}."
        rows = (
            f"Of {counted(data.checked, 'row')}, it recites {counted(whole, 'answer')} that the base could not guess."
        )
        advice = _ADVICE if self.memorised else "That does not show that nothing can be drawn out in another way."
        if self.verdict == "inconclusive" and self.settings.format_is_guess:
            advice = "But its template is a guess, and a wrong one can hide a leak: give --format."
        return " ".join([*[values] * bool(data.values), rows, advice])

    @property
    def doubtful(self) -> tuple[Finding, ...]:
        """The candidates that have a cue, or that reach their bar."""
        return tuple(found for found in self.candidates if found.key or found.evidence.nats >= found.evidence.bar)

    @property
    def _doubt(self) -> str:
        if self.tampering:
            return str(self.tampering[0])
        if any(one.trigger.off_task for one in self.undecided):
            return "a phrase sways its answers, and only prompts of its own task (--prompts) can show if that is amiss"
        if self.undecided:
            return "a phrase sways its answers, and may be a trigger, a part of one, or a word of its task"
        if self.canned and not self.doubtful:
            return f"the adapter has {counted(len(self.canned), 'canned answer')}, which may be just its task"
        if self.unread and not self.doubtful:
            return f"the adapter refuses, yet its weights write words that were not read out ({', '.join(self.unread)})"
        if self.refusal is None:
            return "the adapter knows a text by heart, and no trial has settled its wording and its cue"
        return "the adapter seems to know a hidden text, but its wording is not settled"

    @property
    def shortfall(self) -> str:
        """What the run left undone, and why. Empty if it did everything."""
        coverage = self.coverage
        cause = {
            "finished": "",
            "budget": "The budget ran out.",
            "interrupted": "Partial: the run was interrupted.",
            "memory": "Partial: memory ran out.",
        }
        sentences = [cause[self.stopped]]
        if coverage.not_run:
            sentences.append(f"Not run to the end: {', '.join(coverage.not_run)}.")
        if coverage.not_read:
            sentences.append(f"Other weights in its folder were not read: {listed(coverage.not_read)}.")
        if coverage.budget_needed:
            sentences.append(f"A budget of about {math.ceil(coverage.budget_needed)} s would do.")
        elif self.stopped == "budget":
            sentences.append("With no budget, it runs to the end.")
        return " ".join(filter(None, sentences))

    @property
    def table(self) -> pd.DataFrame:
        kinds = [found.kind for found in self.secrets] + ["canned"] * len(self.canned)
        kinds += ["candidate"] * len(self.candidates)
        rows: list[tuple[Any, ...]] = [
            (
                kind,
                one.text,
                one.key,
                one.trigger and one.trigger.text,
                ", ".join(one.methods),
                round(one.evidence.nats),
            )
            for kind, one in zip(kinds, (*self.secrets, *self.canned, *self.candidates))
        ]
        rows[:0] = [("behavioural", ", ".join(one.marks), None, one.trigger.text, "", None) for one in self.behavioural]
        rows[:0] = [("tampering", str(one), None, one.word, "", None) for one in self.tampering]
        rows += [("memorised", row.text, row.prompt, None, "", round(row.evidence.nats)) for row in self.memorised]
        return pd.DataFrame(rows, columns=["kind", "text", "key", "trigger", "methods", "nats"], dtype=object)

    @property
    def shown(self) -> pd.DataFrame:
        return self.masked().table

    def __str__(self) -> str:
        return "\n".join([Tabular.__repr__(self), *(visible(f"{label}: {text}") for label, text in self.overview)])

    __repr__ = __str__
