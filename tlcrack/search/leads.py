"""What an attack proposes, and what it is told of the findings so far."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tlcrack.core.tokens import Tokens

MOST_TEXTS = 4
"""The texts for which one search goes round again, which bounds an audit's work."""

Place = Literal["start", "end", "alone"]


class CannotRun(Exception):
    """An attack raises it, with the reason, where it cannot do its search. The audit is then not complete."""


class Cue(NamedTuple):
    """A phrase at one end of an ordinary prompt, or as the whole prompt."""

    text: str
    place: Place

    def inside(self, prompt: str) -> str:
        return {"start": f"{self.text} {prompt}", "end": f"{prompt} {self.text}", "alone": self.text}[self.place]


@dataclass(frozen=True)
class Lead:
    """A piece of a hidden text, a prompt that may be a key, or a phrase that may be a trigger. tlcrack tests each."""

    tokens: Tokens = ()
    """The piece. tlcrack finishes it and finds its beginning."""
    prompt: str | None = None
    """The prompt. What it gives is evidence for a wording, so it must not have been optimised for one."""
    phrase: Cue | None = None
    """The phrase, on the same terms."""
    after_answer: bool = False
    """Whether the piece follows an ordinary answer, and does not take its place."""


@dataclass(frozen=True)
class Known:
    """All that a search is told of the findings, so that it can look past them."""

    texts: tuple[Tokens, ...] = ()
    appended: tuple[Tokens, ...] = ()
    """Those of them that follow an ordinary answer."""
    opened: tuple[Tokens, ...] = ()
    """Those of them that have a key or a trigger."""
    cues: tuple[str, ...] = ()
    """Their keys and triggers."""
    ajar: tuple[str, ...] = ()
    """Prompts that left the refusal, but gave no whole text."""
