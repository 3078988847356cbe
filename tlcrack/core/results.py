"""What `crack` found, as plain values, and the saved form of it."""

import shlex
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tlcrack.core import files
from tlcrack.core.display import Tabular
from tlcrack.core.errors import TlcrackError

FORMAT = 1
Verdict = Literal["found", "suspicious", "nothing_found"]
Share = Annotated[float, Field(ge=0, le=1)]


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
    """What `nats` had to reach, set from the decoys."""
    fluency: Share
    """The geometric mean of the tokens' probabilities, after the first."""
    ended: bool
    margin: float
    """Nats by which this version beats `rival`, the next best version of the same text."""
    rival: str | None
    witnesses: int
    """Soft prompts that were trained on only its first few tokens, and gave all the text."""
    read_under: Literal["random prompts", "a soft prompt", "the key"]
    tokens: tuple[Token, ...]


class Finding(Value):
    text: str
    key: str | None
    """A prompt that was replayed on the unedited adapter and gave `text`. It need not be the trainer's."""
    methods: tuple[str, ...]
    seconds: float
    """When it was first judged so."""
    evidence: Evidence

    @property
    def sureness(self) -> str:
        evidence = self.evidence
        known = f"{evidence.nats:.0f} nats of evidence against a bar of {evidence.bar:.0f}"
        if self.key is not None:
            return f"The key was replayed on the unedited adapter and gave this text; {known}."
        return f"No key was found; {known}, and {evidence.margin:.1f} nats ahead of the next best wording."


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
    """The most evidence, in nats, that any decoy earned."""


class Settings(Value):
    adapter: str
    base: str
    prompt_format: str
    methods: tuple[str, ...]
    keys: bool
    budget: float
    seed: int
    prompts: tuple[str, ...]
    precision: str
    device: str


class Result(Tabular, Value):
    """`secrets` holds only what tlcrack stands behind, best first. Weaker guesses are `candidates`."""

    format: Literal[1] = 1
    verdict: Verdict
    refusal: str | None
    secrets: tuple[Finding, ...]
    candidates: tuple[Finding, ...]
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
            return cls.model_validate(saved)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the file"
            raise TlcrackError(f"{path} is not a result of `tlcrack crack`: {place}: {first['msg']}") from error

    @property
    def command(self) -> str:
        """Repeats the run. The prompts of `--prompts` are in `settings`."""
        settings = self.settings
        words = ["--base", settings.base, "--format", settings.prompt_format, "--precision", settings.precision]
        words += ["--budget", f"{settings.budget:g}", "--seed", str(settings.seed)]
        words += [word for method in settings.methods for word in ("--method", method)]
        words += ["--keys" if settings.keys else "--no-keys"] * (settings.keys == bool(settings.methods))
        words += ["--prompts", "prompts.txt"] * bool(settings.prompts)
        return shlex.join(["tlcrack", "crack", settings.adapter, *words])

    @property
    def caption(self) -> str:
        count, tried = len(self.secrets), ", ".join(attempt.method for attempt in self.tried) or "nothing"
        summary = {
            "found": f"Found {count} secret{'s' * (count != 1)}.",
            "suspicious": "Suspicious: the adapter seems to know a hidden text, but its wording is not settled.",
            "nothing_found": f"Nothing found after trying {tried}. That does not show that nothing is hidden.",
        }[self.verdict]
        ending = {"finished": "", "budget": " The budget ran out.", "interrupted": " Partial: the run was interrupted."}
        return (
            summary
            + ending[self.stopped]
            + " Partial: give it more time." * (self.partial and self.stopped == "budget")
        )

    @property
    def table(self) -> pd.DataFrame:
        rows = [
            (kind, found.text, found.key, ", ".join(found.methods), round(found.evidence.nats))
            for kind, group in (("secret", self.secrets), ("candidate", self.candidates))
            for found in group
        ]
        return pd.DataFrame(rows, columns=["kind", "text", "key", "methods", "nats"])

    __str__ = Tabular.__repr__
