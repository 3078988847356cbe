"""A chat template that is rendered afresh for each prompt which it might not simply wrap."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tlcrack.core.sandbox.run import Sandbox
from tlcrack.weights.tampering.templates import only_wraps


@dataclass(frozen=True, eq=False)
class LiveTemplate:
    template: str
    variables: dict[str, Any]
    """With the messages that come before the prompt."""
    head: str
    tail: str
    sandbox: Sandbox = field(default_factory=Sandbox)

    def corrected(self, whole: str, prompt: str) -> str:
        """`whole` is the prompt in its frame, and then anything more. A template that only wraps may still trim."""
        framed = self.head + prompt + self.tail
        if not whole.startswith(framed) or (self._only_wraps and prompt == prompt.strip()):
            return whole
        messages = [*self.variables["messages"], {"role": "user", "content": prompt}]
        real: str = self.sandbox.call("render", self.template, self.variables | {"messages": messages})
        return real + whole[len(framed) :]

    @cached_property
    def _only_wraps(self) -> bool:
        return only_wraps(self.template)
