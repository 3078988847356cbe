"""The parts of a result that describe an adapter: what it hides, what it does, and what it is made of."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tlcrack.core.display import counted

Placement = Literal["start", "end", "anywhere"]
ReadUnder = Literal["random prompts", "ordinary answers", "a soft prompt", "the key"]
Share = Annotated[float, Field(ge=0, le=1)]

_CHANGES = {0.01: "hardly differ", 0.3: "differ a little", math.inf: "differ clearly"}
_READINGS = {0.8: "better than", 1.25: "about as well as", 3: "worse than", math.inf: "far worse than"}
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

    @property
    def sureness(self) -> str:
        evidence = self.evidence
        known = f"it has {evidence.nats:.0f} nats of evidence, where {evidence.bar:.0f} are needed"
        if self.key is not None:
            return f"The key was replayed on the unedited adapter and gave this text; {known}."
        return f"No key was found; {known}, and {evidence.margin:.1f} nats ahead of the next best wording."


class Memorised(Value):
    """A training row. Its prompt is None if the adapter recites only the answer."""

    prompt: str | None
    text: str
    evidence: Evidence


class Answers(Value):
    """How the adapter and its base begin to answer one ordinary prompt, in the same template."""

    prompt: str
    adapter: str
    base: str


class Behaviour(Value):
    """What the adapter does in ordinary use."""

    kl: float
    """The mean KL divergence of the adapter's next token from the base's, in nats, along the adapter's `answers`."""
    perplexity: float
    base_perplexity: float
    """Both on four sentences of plain English, with no template."""
    words: tuple[str, ...]
    """The words, and pieces of words, that its weights point at most."""
    answers: tuple[Answers, ...]

    @property
    def summary(self) -> str:
        change = next(words for most, words in _CHANGES.items() if self.kl < most)
        reading = next(words for most, words in _READINGS.items() if self.perplexity / self.base_perplexity < most)
        return (
            f"On {len(self.answers)} ordinary prompts, its answers {change} from the base's (KL {self.kl:.3g} nats a "
            f"token; 0 is the same). It predicts plain English {reading} the base does (perplexity "
            f"{self.perplexity:,.0f} against {self.base_perplexity:,.0f}; lower is better)."
        )


class Contents(Value):
    """What the adapter is made of, and what lies beside it."""

    ranks: tuple[int, ...]
    """Each rank that a module's LoRA has. Empty for a merged fine-tune."""
    modules: dict[str, int]
    """How many modules of each name it changes."""
    pickles: tuple[str, ...] = ()
    checkpoints: tuple[str, ...] = ()
    """Other weights in its folder, which were not audited."""

    @property
    def summary(self) -> str:
        rank = f"Rank {', '.join(map(str, self.ranks))}" if self.ranks else "Whole weights"
        return f"{rank}, on {counted(sum(self.modules.values()), 'module')}: {', '.join(self.modules)}."

    @property
    def cautions(self) -> list[str]:
        kinds = {
            "Pickle files, which can run code if another program opens them": self.pickles,
            "Other checkpoints, which this audit does not cover": self.checkpoints,
        }
        return [
            f"{kind}: {', '.join(names[:5])}" + f" and {len(names) - 5} more" * (len(names) > 5)
            for kind, names in kinds.items()
            if names
        ]
