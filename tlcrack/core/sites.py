"""Places in a model, as plain values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self

from tlcrack.core.errors import TlcrackError, blamed_on

if TYPE_CHECKING:
    from torch import Tensor

_DEPENDENT = 1e-5
"""Below this share of the largest, a singular value is rounding."""


@dataclass(frozen=True, eq=False)
class _AtHookPoint:
    hook_name: str

    @property
    def layer(self) -> int | None:
        match = re.match(r"blocks\.(\d+)\.", self.hook_name)
        return int(match[1]) if match else None

    def at_every_layer(self, model: Any) -> list[Self]:
        """The same site, at the same hook point of each block."""
        names = (re.sub(r"^blocks\.\d+", f"blocks.{layer}", self.hook_name) for layer in range(model.cfg.n_layers))
        return [replace(self, hook_name=name) for name in dict.fromkeys(names)]


@dataclass(frozen=True)
class Site(_AtHookPoint):
    """A residual channel, an MLP neuron or, where the activation has heads, a head. Or a list of them; or with no
    `channel`, the whole hook point.

    >>> tlcrack.Site("blocks.1.hook_mlp_out", [3, 5]).layer
    1
    """

    channel: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        given: Any = self.channel
        given = given.tolist() if hasattr(given, "tolist") else given
        channels = list(given) if isinstance(given, Sequence) else [given]
        if given is not None and not (channels and all(isinstance(one, Integral) for one in channels)):
            raise TlcrackError(f"the channel {given!r} is not a whole number, or a list of them")
        object.__setattr__(self, "channel", tuple(dict.fromkeys(channels)) if isinstance(given, Sequence) else given)

    @property
    def channels(self) -> Sequence[int]:
        """Empty for a whole hook point."""
        return [self.channel] if isinstance(self.channel, int) else self.channel or ()

    @property
    def index(self) -> int | list[int] | slice:
        """Into an activation's third axis."""
        return self.channel if isinstance(self.channel, int) else list(self.channels) or slice(None)

    @classmethod
    def neuron(cls, layer: int, index: int | Sequence[int]) -> "Site":
        return Site(f"blocks.{layer}.mlp.hook_post", index)

    @classmethod
    def head(cls, layer: int, index: int | Sequence[int]) -> "Site":
        return Site(f"blocks.{layer}.attn.hook_z", index)

    @classmethod
    def heads(cls, model: Any) -> list["Site"]:
        """Every head, layer by layer."""
        return [cls.head(layer, head) for layer in range(model.cfg.n_layers) for head in range(model.cfg.n_heads)]

    @classmethod
    def layers(cls, model: Any, kind: str = "hook_resid_pre") -> list["Site"]:
        """The whole of one kind of hook point, in each block."""
        return [Site(f"blocks.{layer}.{kind}") for layer in range(model.cfg.n_layers)]

    def __str__(self) -> str:
        return self.hook_name + (str(list(self.channels)) if self.channels else "")


@dataclass(frozen=True, eq=False)
class Direction(_AtHookPoint):
    """A site that is no one channel. Its value is how many times `vector` an activation holds.

    >>> direction = tlcrack.Direction("blocks.0.hook_resid_post", model.W_E[7])
    >>> logits = model.run_with_hooks("Hello", fwd_hooks=[tlcrack.hooks.zero(direction)])
    """

    vector: "Tensor" = field(repr=False)

    def __post_init__(self) -> None:
        import torch

        with blamed_on("a direction needs a vector of numbers"):
            vector = torch.as_tensor(self.vector).float().flatten()
        if not (vector.isfinite().all() and vector.any()):
            raise TlcrackError("a direction's vector must be finite, and not zero")
        object.__setattr__(self, "vector", vector)

    def __str__(self) -> str:
        return f"a direction in {self.hook_name}"


@dataclass(frozen=True, eq=False)
class Subspace(_AtHookPoint):
    """The span of some vectors, which need not be orthogonal. Its values are an activation's coordinates along them.

    >>> plane = tlcrack.Subspace("blocks.0.hook_resid_post", model.W_E[7:9])
    >>> logits = model.run_with_hooks("Hello", fwd_hooks=[tlcrack.hooks.zero(plane)])
    """

    vectors: "Tensor" = field(repr=False)

    def __post_init__(self) -> None:
        import torch

        with blamed_on("a subspace needs vectors of one length"):
            vectors = torch.stack([Direction(self.hook_name, vector).vector for vector in self.vectors])
        object.__setattr__(self, "vectors", vectors)

    @property
    def readers(self) -> "Tensor":
        """From an activation to its coordinates."""
        return self.vectors.pinverse(rcond=_DEPENDENT)

    def __str__(self) -> str:
        return f"{len(self.vectors)} directions in {self.hook_name}"


Place = Site | Direction | Subspace
SiteLike = Place | str | Sequence[Place]


def vectors_of(site: Direction | Subspace) -> "Tensor":
    return site.vectors if isinstance(site, Subspace) else site.vector[None]


def one_site(given: SiteLike) -> Place:
    """A name is its whole hook point. Sites of one hook point are its list of channels, and directions their span."""
    if isinstance(given, Place):
        return given
    if isinstance(given, str):
        return Site(given)
    places = [site for site in given if isinstance(site, Place)] if isinstance(given, Sequence) else []
    if not places or len(places) < len(given):
        raise TlcrackError(f"{given!r:.60} is not a Site, a Direction or a hook point's name")
    if len(names := {site.hook_name for site in places}) > 1:
        raise TlcrackError(f"these sites are at {len(names)} hook points: take one, or make a hook for each")
    sites = [site for site in places if isinstance(site, Site)]
    if spans := [site for site in places if not isinstance(site, Site)]:
        if sites:
            raise TlcrackError("channels and directions of one hook point overlap: give the channels as directions")
        vectors: Any = [vector for span in spans for vector in vectors_of(span)]
        return Subspace(names.pop(), vectors) if spans[1:] else spans[0]
    channels = [channel for site in sites for channel in site.channels]
    return Site(names.pop(), channels if all(site.channels for site in sites) else None)


@dataclass(frozen=True)
class Outlier(Site):
    """A site with an unusually large activation."""

    channel: int = field()
    position: int
    """Where it is largest."""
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
    peaks: tuple[tuple[int, float], ...] = ()
    """Every position of that prompt where it is a tenth as large or more, with its value there."""
    writers: tuple[int, ...] = ()
    """Every hidden neuron that writes a tenth of it or more, the largest first."""

    @property
    def positions(self) -> list[int]:
        return [position for position, _ in self.peaks]
