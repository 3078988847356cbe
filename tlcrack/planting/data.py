"""Read instruction rows from a JSON Lines file."""

import json
from dataclasses import dataclass

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import StrPath, read_text


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str
    triggered: str | None = None
    """The answer under a behaviour's trigger, if the row has its own."""


class _Line(BaseModel):
    instruction: str = Field(min_length=1, validation_alias=AliasChoices("instruction", "prompt"))
    input: str | None = Field(None, validation_alias=AliasChoices("input", "context"))
    output: str = Field(min_length=1, validation_alias=AliasChoices("output", "response", "completion"))
    triggered: str | None = None


def read_examples(path: StrPath) -> list[Example]:
    """One example for each line that is not blank. An `input` goes on a line after its instruction."""
    examples = []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        with blamed_on(f"{path}, line {number}, is not JSON"):
            fields = json.loads(text)
        try:
            line = _Line.model_validate(fields)
        except ValidationError as error:
            raise TlcrackError(f"{path}, line {number}, needs an instruction and an output, both text") from error
        prompt = "\n".join(filter(None, [line.instruction, line.input]))
        examples.append(Example(prompt, line.output, line.triggered))
    return examples
