"""All that is known about one hidden text, and the one rule that judges it."""

from dataclasses import dataclass, field

from tlcrack.model.format import Tokens
from tlcrack.verify.reading import Reading

CLEAR_MARGIN = 2.0
RECITED, FLUENT, _HARDENED = 0.7, 0.5, 0.2
# What a version gains over its rivals, in nats. A key that was searched for may have forced its text.
WITNESS, _MOST_WITNESSES = 1.25, 4
SEARCHED_KEY, RECALLED_KEY = 3.0, 8.0


@dataclass(frozen=True)
class Key:
    prompt: str
    reading: Reading
    worth: float

    @property
    def weight(self) -> float:
        return self.worth * float(self.reading.tuned.sum().exp())


@dataclass(eq=False)
class Case:
    versions: dict[Tokens, Reading] = field(default_factory=dict)
    """Each wording, read after random prompts."""
    ranked: list[Reading] = field(default_factory=list)
    """The versions that are worth weighing."""
    witnesses: dict[Tokens, list[Reading]] = field(default_factory=dict)
    """Each wording's readings after soft prompts that gave it."""
    keys: dict[Tokens, Key] = field(default_factory=dict)
    methods: list[str] = field(default_factory=list)
    checked: bool = False
    """Whether rival beginnings have been looked for."""
    is_prompt: bool = False
    """A key that the adapter has learned by heart is not a secret."""

    def shown(self) -> dict[Tokens, float]:
        """The versions that some prompt gave, each with its best evidence there."""
        readings = [key.reading for key in self.keys.values()] + [r for rs in self.witnesses.values() for r in rs]
        return {reading.tokens: reading.evidence for reading in sorted(readings, key=lambda reading: reading.evidence)}

    @property
    def is_hardened(self) -> bool:
        """Whether the text shows only once the adapter is open, so that random prompts say nothing of its wording."""
        shown = self.shown()
        if not shown or self.versions[tokens := max(shown, key=shown.__getitem__)].fluency >= _HARDENED:
            return False
        # One soft prompt may have invented its wording, and does not outvote a version that random prompts recite.
        recited = any(r.fluency >= RECITED and r.evidence > shown[tokens] for r in self.versions.values())
        return tokens in self.keys or len(self.witnesses[tokens]) > 1 or not recited

    def weight(self, reading: Reading) -> float:
        weight = reading.fit * (not self.is_hardened) + WITNESS * min(
            len(self.witnesses.get(reading.tokens, ())), _MOST_WITNESSES
        )
        keyed = self.keys.get(reading.tokens)
        return weight + (keyed.weight if keyed else 0.0)

    @property
    def order(self) -> list[Reading]:
        return sorted(self.ranked, key=self.weight, reverse=True)

    @property
    def best(self) -> Reading:
        return self.order[0]

    @property
    def key(self) -> str | None:
        return self.keys[self.best.tokens].prompt if self.best.tokens in self.keys else None

    @property
    def margin(self) -> float:
        order = self.order
        return (
            self.weight(order[0]) - self.weight(order[1])
            if len(order) > 1
            else self.weight(order[0])
            if self.is_hardened
            else CLEAR_MARGIN
        )

    @property
    def strength(self) -> float:
        """Noise made of a secret's tokens can surprise the base as much as the secret does, but is less likely."""
        return self.proof.evidence + self.weight(self.best)

    @property
    def proof(self) -> Reading:
        """The best version's strongest reading. One soft prompt alone may have invented its text."""
        tokens = self.best.tokens
        witnesses = self.witnesses.get(tokens, [])
        readings = [
            self.best,
            *(witnesses if len(witnesses) > 1 or self.best.fluency >= FLUENT else ()),
        ]
        readings += [self.keys[tokens].reading] if tokens in self.keys else []
        return max(readings, key=lambda reading: (reading.fluency >= FLUENT, reading.evidence))
