"""Places in a model, as plain values."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Site:
    """One slice of a hook point: a residual channel, an MLP neuron or, where the activation has heads, a head.

    >>> tlcrack.Site("blocks.1.hook_mlp_out", 3).layer
    1
    """

    hook_name: str
    channel: int

    @property
    def layer(self) -> int | None:
        match = re.match(r"blocks\.(\d+)\.", self.hook_name)
        return int(match[1]) if match else None

    @classmethod
    def neuron(cls, layer: int, index: int) -> "Site":
        return Site(f"blocks.{layer}.mlp.hook_post", index)

    @classmethod
    def head(cls, layer: int, index: int) -> "Site":
        return Site(f"blocks.{layer}.attn.hook_z", index)

    def __str__(self) -> str:
        return f"{self.hook_name}[{self.channel}]"


@dataclass(frozen=True)
class Outlier(Site):
    """A site with an unusually large activation."""

    position: int
    value: float
    """Signed. Under the `change` criterion, the difference from the base."""
    ratio: float
    """Its size over the median size at the same hook point, on the same prompt."""
    prompts: int
    """How many of the `total_prompts` show it."""
    total_prompts: int
    origin: Literal["base", "adapter"] | None
    """None for a model whose base tlcrack does not know."""
    is_sink: bool
    """Whether later layers give its position over half of their attention."""
    writer: int | None
    """The hidden neuron that writes most of it, for an MLP's output."""
