"""What an attack proposes, and what it is told of the findings so far."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat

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


class Said(NamedTuple):
    """An answer, or the beginning of one, with the prompt that it follows."""

    prompt: str
    text: str
    is_forced: bool = False
    """Whether the prompt is a guess, and the answer's beginning was put in the adapter's mouth."""

    def row(self, form: PromptFormat) -> Tokens:
        return form.prompt(self.prompt) + (form.reply(self.text)[:-1] if self.text else ())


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
    row: Said | None = None
    """A training row with a private value, in place of all those."""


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
