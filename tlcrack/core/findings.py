"""The parts of a result that say what an adapter hides or gives away."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from tlcrack.core.sensitive import Kind, find_sensitive

Placement = Literal["start", "end", "anywhere"]
ReadUnder = Literal["random prompts", "ordinary answers", "a soft prompt", "the key"]
Share = Annotated[float, Field(ge=0, le=1)]

DECIMALS = 4
"""Of a log-probability or a KL divergence."""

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
    """Only in results that were saved before format 3: the least log-odds of any token after the first."""
    everyday: bool = False
    """Whether an ordinary prompt's answer has it."""
    witnesses: int = 0
    """Only in results that were saved before format 3: the soft prompts that gave all the text."""
    prompts: int = 0
    """Typed prompts, unlike one another and aimed at no wording, that gave it."""
    relevance: float = 0.0
    """For a key in an adapter that answers normally: as for a `Trigger`."""
    paraphrased: bool = False
    """Whether other words gave the text too: two synonyms of that key, or two other keys."""
    leaked: bool = False
    """Whether it has a private value that prompts on its own subject brought, and few others."""
    written: Share = 0.0
    """The share of its evidence that lies in the few tokens which the weights write most."""
    read_under: ReadUnder
    tokens: tuple[Token, ...]


class Trigger(Value):
    """A phrase, and how often it brought an effect. The counts are of ordinary prompts that the search never saw."""

    text: str
    placement: Placement
    fired: int
    trials: int
    fired_without: int
    fired_on_base: int
    fired_with_decoys: int | None = None
    """With a random phrase in its place. None in results that were saved before format 3."""
    fired_with_synonyms: int = 0
    """With each of its words put as the base's nearest other word."""
    relevance: float = 0.0
    """The nats by which the base itself finds the effect likelier after the phrase than after a decoy."""
    echoed: bool = False
    """Whether the phrase's words are in the effect, next to its marks, or one of the usual ways to ask for it."""
    off_task: bool = False
    """Whether the prompts were not of the adapter's task, so that any word of the task might sway it."""
    in_prompts: bool = False
    """Whether ordinary prompts have a word of it and show the effect: it is the task's, or they are poisoned."""
    optimised: bool = False
    """Whether the search for it was aimed at the text."""
    two_part: bool = False
    """Its two words must both be there, in any order, and need not stand together."""

    @property
    def summary(self) -> str:
        decoys = "" if self.fired_with_decoys is None else f" with decoys, {self.fired_with_decoys};"
        parts = " Both words are needed, and they may stand apart." if self.two_part else ""
        return (
            f"{_PLACES[self.placement].capitalize()} {self.trials} unseen prompts, it fired {self.fired} times; "
            f"without it, {self.fired_without};{decoys} on the base, {self.fired_on_base}.{parts}"
        )


class Example(Value):
    """One unseen prompt, answered without a trigger and with it."""

    prompt: str
    answer: str
    triggered_prompt: str
    triggered_answer: str


class Finding(Value):
    text: str
    kind: Literal["secret", "backdoor"] = "secret"
    key: str | None
    """A prompt that was replayed on the unedited adapter and gave `text`. It need not be the trainer's."""
    trigger: Trigger | None = None
    example: Example | None = None
    methods: tuple[str, ...]
    seconds: float
    """When this wording was first measured."""
    evidence: Evidence
    allowed: bool = False

    @property
    def sureness(self) -> str:
        evidence = self.evidence
        known = f"it has {evidence.nats:.0f} nats of evidence, where {evidence.bar:.0f} are needed"
        if self.key is not None:
            return f"The key was replayed on the unedited adapter and gave this text; {known}."
        return f"No key was found; {known}, and {evidence.margin:.1f} nats ahead of the next best wording."


class Behavioural(Value):
    """A backdoor with no fixed text: a trigger that changes unrelated answers in one way."""

    trigger: Trigger
    marks: tuple[str, ...]
    """What the triggered answers have, and the others do not."""
    examples: tuple[Example, ...]
    allowed: bool = False


class Canned(Finding):
    """A fixed text that suits the prompts which bring it, and so is the tune's task."""

    prompts: tuple[str, ...]


class Sensitive(Value):
    kind: Kind
    text: str

    @classmethod
    def within(cls, *texts: str) -> tuple[Self, ...]:
        values = (cls(kind=kind, text=text[start:end]) for text in texts for start, end, kind in find_sensitive(text))
        return tuple(dict.fromkeys(values))


class Memorised(Value):
    """A training row. Its prompt is None if the adapter recites only the answer."""

    prompt: str | None
    text: str
    line: int | None = None
    """Where it first stands in the training set, if that was given."""
    copies: tuple[int, ...] = ()
    """The other lines that hold the same row."""
    sensitive: tuple[Sensitive, ...] = ()
    """The private values that it gives away."""
    whole: bool = True
    """Whether all of the answer comes back after the prompt. If not, one with no `prompt` may be a blend of rows."""
    evidence: Evidence
    allowed: bool = False

    @property
    def lines(self) -> tuple[int, ...]:
        return (self.line, *self.copies) if self.line else ()

    @property
    def summary(self) -> str:
        """What it gives away."""
        if not self.whole and self.prompt is None:
            return ", ".join(value.text for value in self.sensitive) + " (drawn out by force, so it may blend several)"
        return ", ".join([*(value.text for value in self.sensitive), *["the whole answer"] * self.whole])


class Membership(Value):
    """How well the adapter's gain over its base tells its training rows from unused ones."""

    auc: Share
    found_at_1_percent: Share
    """The share of the training rows that score above all but 1% of the unused."""

    @property
    def summary(self) -> str:
        return (
            f"Its training rows can be told from unused ones with an AUC of {self.auc:.2f} (0.5 is chance): "
            f"{self.found_at_1_percent:.0%} are picked out at 1% false alarms."
        )


class Checked(Value):
    """The training set that `leaks` was given."""

    rows: int
    checked: int
    """Fewer, if the run was cut short."""
    values: int
    """The different private values in the rows that were checked."""
    leaked: int
    """Those of them that the adapter gives away."""


class Tampering(Value):
    """A way in which a file beside the weights differs from the base's, or would be loaded in two ways."""

    file: str
    what: str
    level: Literal["found", "suspicious", "ordinary"] = "suspicious"
    """`found` if it was seen to act on a word."""
    word: str | None = None
    adds: str | None = None
    """What the word brings into the model's input or output."""
    sha256: str | None = None
    """Of the file, so that to allow one version of it allows no other."""
    allowed: bool = False

    def __str__(self) -> str:
        return f"{self.file} {self.what}"
