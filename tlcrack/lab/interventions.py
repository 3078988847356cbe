"""What `sweep` and `measure` can do to a model, and how several such edits share one pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tlcrack import hooks
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Positions, announced, announced_layout
from tlcrack.core.sites import Direction, Place, Site, one_site
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength
from tlcrack.hooks import Hook

Edit = Callable[[Place, float], Hook]
"""Makes the hook for a site and a factor, in place of scaling."""


@dataclass(frozen=True)
class Strength:
    """The adapter, or its modules that match a pattern. The factor is their strength."""

    modules: str = "*"

    def __str__(self) -> str:
        return "the adapter" if self.modules == "*" else f"the adapter's {self.modules}"


@dataclass(frozen=True)
class Group:
    """Sites and hooks that are edited together."""

    members: tuple[Intervention, ...]

    def __str__(self) -> str:
        return " + ".join(map(str, self.members))


@dataclass(frozen=True)
class Hooks:
    """The caller's own: a function from a factor to one hook or a list of them."""

    make: Callable[[float], Any]
    name: str

    def __str__(self) -> str:
        return self.name


Intervention = Place | Strength | Group | Hooks


@dataclass(frozen=True)
class Arm:
    """An intervention at one factor. With neither hooks nor strengths, it is the unedited model."""

    hooks: tuple[Hook, ...] = ()
    strengths: tuple[tuple[str, float], ...] = ()

    @property
    def lowest_layer(self) -> int:
        """The blocks below it are as in the unedited model."""
        layers = [Site(name).layer or 0 if isinstance(name, str) else 0 for name, _ in self.hooks]
        return 0 if self.strengths else min(layers, default=limits.LAYERS)


def interventions(given: Any) -> list[Intervention]:
    """One, or a list of them. A list inside the list is a group."""
    found = [_intervention(one) for one in (given if _is_several(given) else [given])]
    if not found:
        raise TlcrackError("there are no sites: give at least one")
    return found


def sites_of(intervention: Intervention) -> list[Place]:
    if isinstance(intervention, Group):
        return [site for member in intervention.members for site in sites_of(member)]
    return [intervention] if isinstance(intervention, Site | Direction) else []


def make_arm(intervention: Intervention, factor: float, positions: Positions | None, edit: Edit | None) -> Arm:
    """With `positions` None, a site is edited everywhere, and the caller's hooks are left as they are."""
    if isinstance(intervention, Group):
        arms = [make_arm(member, factor, positions, edit) for member in intervention.members]
        return Arm(sum((arm.hooks for arm in arms), ()), sum((arm.strengths for arm in arms), ()))
    if isinstance(intervention, Strength):
        if positions is not None and str(positions) != "all":
            raise TlcrackError("the adapter's strength holds at every position: leave positions out")
        return Arm(strengths=((intervention.modules, factor),))
    if isinstance(intervention, Hooks):
        made = intervention.make(factor)
    elif edit:
        made = edit(intervention, factor)
    else:
        return Arm((hooks.scale(intervention, factor, positions="all" if positions is None else positions),))
    own = [made] if _is_hook(made) else made
    if not isinstance(own, Sequence) or not all(map(_is_hook, own)):
        raise TlcrackError(f"a hook is a pair of a name and a function, and not {made!r:.60}")
    return Arm(tuple(hook if positions is None else hooks.at(hook, positions) for hook in own))


def row_number(arm: int, row: int) -> int:
    """A row's number carries its arm, so that each hook can find its own rows after others have ended."""
    return arm * limits.RUNS + row


@contextmanager
def applied(model: Model, arms: dict[int, Arm]) -> Iterator[None]:
    """Each arm's hooks edit the rows with its number. The arms must agree on the adapter's strength."""
    split = [
        (name, partial(_on_own_rows, function, number)) for number in arms for name, function in arms[number].hooks
    ]
    known = model.hook_dict
    for name in {str(name) for name, _ in split if isinstance(name, str)}:
        hooks.check_name(name, known)
    with ExitStack() as stack:
        if strengths := next(iter(arms.values())).strengths:
            stack.enter_context(adapter_strength(model, dict(strengths)))
        stack.enter_context(model.hooks(fwd_hooks=split))
        yield


def _on_own_rows(function: Callable[..., Any], arm: int, activation: Tensor, hook: Any) -> Tensor:
    layout = announced_layout()
    assert layout is not None and layout.row is not None
    own = layout.row // limits.RUNS == arm
    if not own.any():
        return activation
    part = activation[own]
    with announced(layout.of_rows(own, layout.row[own] % limits.RUNS)):
        edited = function(part, hook=hook)
    return activation.index_put((own,), part if edited is None else edited)


def _is_hook(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and callable(given[1]) and not isinstance(given[0], Place)


def _is_several(given: Any) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str) and not _is_hook(given)


def _intervention(given: Any) -> Intervention:
    if isinstance(given, Strength | Group | Hooks):
        return given
    if _is_hook(given):
        return Hooks(lambda factor: given, f"{getattr(given[1], 'name', 'a hook')} at {given[0]}")
    if _is_several(given):
        return Group(tuple(interventions(given)))
    return Hooks(given, getattr(given, "__name__", "hooks")) if callable(given) else one_site(given)
