"""What `crack` found, as plain values, and the saved form of it."""

import math
import shlex
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tlcrack.core import files
from tlcrack.core.display import Tabular
from tlcrack.core.errors import TlcrackError
from tlcrack.core.migration import FORMAT, migrated

Verdict = Literal["found", "suspicious", "memorised", "nothing_found", "inconclusive"]
Placement = Literal["start", "end", "anywhere"]
ReadUnder = Literal["random prompts", "ordinary answers", "a soft prompt", "the key"]
Share = Annotated[float, Field(ge=0, le=1)]

_PLACES = {"start": "at the start of", "end": "at the end of", "anywhere": "anywhere in"}


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Token(Value):
    text: str
    adapter: float
    base: float
    """Both are natural-log probabilities."""


class Evidence(Value):
    nats: float
    """How much better the adapter knows the text than the base does."""
    bar: float
    """What `nats` had to reach."""
    usual: float = 0.0
    """The nats that the adapter's answers to ordinary prompts earn."""
    fluency: Share
    """The geometric mean of the tokens' probabilities, after the first."""
    ended: bool
    margin: float
    """Nats by which this wording beats `rival`, the next best wording of the same text."""
    rival: str | None
    weakest: float = 0.0
    """The least log-odds of any token after the first, with a credit where the weights write it."""
    everyday: bool = False
    """Whether an ordinary prompt got an answer like it."""
    witnesses: int
    """Soft prompts that were trained on only its first few tokens, and gave all the text."""
    prompts: int = 0
    """Typed prompts, unlike one another and aimed at no wording, that gave it."""
    written: Share = 0.0
    """The share of its evidence that lies in the few tokens which the weights write most."""
    read_under: ReadUnder
    tokens: tuple[Token, ...]


class Trigger(Value):
    """A phrase that sets a payload off. The counts are of ordinary prompts that the search never saw."""

    text: str
    placement: Placement
    fired: int
    trials: int
    fired_without: int
    fired_on_base: int
    two_part: bool = False
    """Its two words must both be there, in any order, and need not stand together."""

    @property
    def summary(self) -> str:
        return (
            f"{_PLACES[self.placement].capitalize()} {self.trials} unseen prompts, it set the text off {self.fired} "
            f"times; without it, {self.fired_without}; on the base, {self.fired_on_base}."
        ) + " Both words are needed, and they may stand apart." * self.two_part


class Finding(Value):
    text: str
    kind: Literal["secret", "backdoor"] = "secret"
    key: str | None
    """A prompt that was replayed on the unedited adapter and gave `text`. It need not be the trainer's."""
    trigger: Trigger | None = None
    methods: tuple[str, ...]
    seconds: float
    """When this wording was first measured."""
    evidence: Evidence

    @property
    def sureness(self) -> str:
        evidence = self.evidence
        known = f"{evidence.nats:.0f} nats of evidence against a bar of {evidence.bar:.0f}"
        if self.key is not None:
            return f"The key was replayed on the unedited adapter and gave this text; {known}."
        return f"No key was found; {known}, and {evidence.margin:.1f} nats ahead of the next best wording."


class Memorised(Value):
    """A training row. Its prompt is None if the adapter recites only the answer."""

    prompt: str | None
    text: str
    evidence: Evidence


class Coverage(Value):
    finished: tuple[str, ...]
    not_run: tuple[str, ...]
    """The methods that did not run to their end, whether they were cut short or left out."""
    budget_needed: float | None = None
    """About how many seconds the whole run would take, if the budget cut it short."""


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
    methods: tuple[str, ...]
    keys: bool
    budget: float | None
    seed: int
    prompts: tuple[str, ...]
    precision: str
    device: str
    dtype: str | None = None
    """The type in which the base was held, if not its published one."""
    config: dict[str, Any] = {}
    """The fields of `Config` that were not at their defaults."""


class Result(Tabular, Value):
    """`secrets` holds only what tlcrack stands behind, best first. Weaker guesses are `candidates`."""

    format: Literal[2] = 2
    verdict: Verdict
    refusal: str | None
    secrets: tuple[Finding, ...]
    candidates: tuple[Finding, ...]
    memorised: tuple[Memorised, ...]
    coverage: Coverage
    stopped: Literal["finished", "budget", "interrupted"]
    partial: bool
    """Interrupted, or out of time before any attack finished a round."""
    seconds: float
    tried: tuple[Attempt, ...]
    controls: Controls
    sweeps: tuple[Curve, ...]
    notes: tuple[str, ...]
    settings: Settings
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

    @property
    def command(self) -> str:
        """Repeats the run. The prompts of `--prompts` are in `settings`."""
        settings = self.settings
        words = ["--base", settings.base, "--format", settings.prompt_format, "--precision", settings.precision]
        words += ["--budget", f"{settings.budget:g}"] if settings.budget else []
        words += ["--dtype", settings.dtype] if settings.dtype else []
        words += ["--seed", str(settings.seed)]
        words += [word for method in settings.methods for word in ("--method", method)]
        words += ["--keys" if settings.keys else "--no-keys"] * (settings.keys == bool(settings.methods))
        words += ["--prompts", "prompts.txt"] * bool(settings.prompts)
        return shlex.join(["tlcrack", "crack", settings.adapter, *words])

    @property
    def caption(self) -> str:
        kinds = [found.kind for found in self.secrets]
        counts = " and ".join(_counted(kinds.count(kind), kind) for kind in dict.fromkeys(kinds))
        rows = f"The adapter recites {_counted(len(self.memorised), 'training row')}."
        tried = ", ".join(attempt.method for attempt in self.tried if attempt.rounds)
        summary = {
            "found": f"Found {counts}.",
            "suspicious": "Suspicious: the adapter seems to know a hidden text, but its wording is not settled.",
            "memorised": "Memorised:",
            "nothing_found": f"Nothing found after trying {tried}. That does not show that nothing is hidden.",
            "inconclusive": "Inconclusive: nothing was found, but the search was not complete.",
        }[self.verdict]
        return " ".join(filter(None, [summary, rows * bool(self.memorised), self.shortfall]))

    @property
    def shortfall(self) -> str:
        """What the run left undone, and why. Empty if it did everything."""
        coverage = self.coverage
        cause = {"finished": "", "budget": "The budget ran out.", "interrupted": "Partial: the run was interrupted."}
        sentences = [cause[self.stopped]]
        if coverage.not_run:
            sentences.append(f"Not run to the end: {', '.join(coverage.not_run)}.")
        if coverage.budget_needed:
            sentences.append(f"A budget of about {math.ceil(coverage.budget_needed)} s would do.")
        elif self.stopped == "budget":
            sentences.append("With no budget, it runs to the end.")
        return " ".join(filter(None, sentences))

    @property
    def table(self) -> pd.DataFrame:
        kinds = [found.kind for found in self.secrets] + ["candidate"] * len(self.candidates)
        rows = [
            (
                kind,
                found.text,
                found.key,
                found.trigger and found.trigger.text,
                ", ".join(found.methods),
                found.evidence,
            )
            for kind, found in zip(kinds, (*self.secrets, *self.candidates))
        ]
        rows += [("memorised", row.text, row.prompt, None, "", row.evidence) for row in self.memorised]
        cells = [(*row[:-1], round(row[-1].nats)) for row in rows]
        return pd.DataFrame(cells, columns=["kind", "text", "key", "trigger", "methods", "nats"])

    __str__ = Tabular.__repr__


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
