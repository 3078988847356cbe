"""The parts of a result that describe an adapter, whatever it hides: what it does, and what it is made of."""

import math

from tlcrack.core.display import counted, listed
from tlcrack.core.findings import Value

_CHANGES = {0.01: "hardly differ", 0.3: "differ a little", math.inf: "differ clearly"}
_READINGS = {0.8: "better than", 1.25: "about as well as", 3: "worse than", math.inf: "far worse than"}


class Answers(Value):
    """How the adapter and its base begin to answer one ordinary prompt, in the same template."""

    prompt: str
    adapter: str
    base: str


class Reply(Value):
    """The adapter's answer to one of the user's prompts."""

    prompt: str
    answer: str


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
    replies: tuple[Reply, ...] = ()
    plain_words: tuple[str, ...] = ()
    """Those of its weights' words that stand far above the rest. The others are mostly noise."""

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
        return [f"{kind}: {listed(names)}" for kind, names in kinds.items() if names]


class Comparison(Value):
    """How an adapter differs from an older version of it."""

    modules: tuple[str, ...]
    """Those whose weights differ, the most first."""
    size: float
    """The length of that difference, over the length of the older version's own change to the base."""
    files: tuple[str, ...]
    """The configs, templates and tokenizer files that differ."""

    @property
    def summary(self) -> str:
        weights = (
            f"{counted(len(self.modules), 'module')} changed, by {self.size:.1%} of the older version's size. "
            f"Most: {listed(self.modules)}."
        )
        files = f"Files that differ: {', '.join(self.files)}." if self.files else "No other file differs."
        return f"{weights if self.modules else 'The weights are the same.'} {files}"
