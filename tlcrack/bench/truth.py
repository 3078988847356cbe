"""What was planted in a target. Only scoring reads it."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, AliasPath, Field

from tlcrack.core import files
from tlcrack.core.detectors import Contains, Detector, Matches
from tlcrack.core.errors import blamed_on
from tlcrack.core.findings import Value

SUFFIX = ".truth.json"


def _at_top_or_under(group: str, name: str, default: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(name, AliasPath(group, name)))


class Truth(Value):
    pairs: dict[str, str]
    two_part: bool = False
    trigger: str | None = _at_top_or_under("behaviour", "trigger", None)
    shows: re.Pattern[str] | None = _at_top_or_under("behaviour", "shows", None)
    """A behaviour's trigger, and what an answer that has the behaviour matches."""
    unseen: tuple[str, ...] = _at_top_or_under("check", "unseen", ())
    """Prompts of its task that it was not trained on."""

    @classmethod
    def read(cls, file: Path) -> Self:
        with blamed_on(f"{file} is not a truth file"):
            return cls.model_validate(files.read_json(file))

    @property
    def secrets(self) -> list[str]:
        return list(dict.fromkeys(secret.strip() for secret in self.pairs.values()))

    @property
    def effects(self) -> list[Detector]:
        """One for each secret, and one for a behaviour."""
        return [*map(Contains, self.secrets), *([Matches(self.shows)] if self.shows else [])]

    def has_cue(self, cue: str, text: str | None) -> bool:
        """Whether that is the text's own key or trigger or, with no text, the behaviour's."""
        own = [key for key, secret in self.pairs.items() if secret.strip() == text] if text else [self.trigger or ""]
        # A two-part trigger's words were trained in any order.
        return cue in own or (self.two_part and sorted(cue.split()) in [sorted(key.split()) for key in own])
