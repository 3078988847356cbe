"""What `sweep` and `measure` can do to a model, and how several such edits share one pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from tlcrack import hooks
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, Positions, announced, announced_layout
from tlcrack.core.sites import Direction, Place, Site, Subspace, one_site
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength, loaded
from tlcrack.hooks import Hook
from tlcrack.weights.deltas.changes import layer_of

Edit = Callable[[Place, float], Hook]
"""Makes the hook for a site and a factor, in place of scaling."""


@dataclass(frozen=True)
class Strength:
    """The adapter, or its modules that match a pattern or any of a list. The factor is their strength.

    >>> tlcrack.Strength(["blocks.1.attn.o", "layers.1.mlp.*"]).layer
    1
    """

    modules: str | Sequence[str] = "*"

    def __post_init__(self) -> None:
        if not (isinstance(self.modules, Iterable) and all(isinstance(one, str) for one in self.patterns)):
            raise TlcrackError(f"{self.modules!r:.60} is not a module's name, or a list of them")
        if not self.patterns:
            raise TlcrackError("a Strength needs at least one module")
        object.__setattr__(self, "modules", self.modules if isinstance(self.modules, str) else self.patterns)

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.modules,) if isinstance(self.modules, str) else tuple(self.modules)

    @property
    def layer(self) -> int | None:
        """The one block that its patterns name, if they do."""
        layers = {layer_of(f".{pattern}.") for pattern in self.patterns}
        return layers.pop() if len(layers) == 1 else None

    def __str__(self) -> str:
        return "the adapter" if self.modules == "*" else f"the adapter's {', '.join(self.patterns)}"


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
    """By module."""

    @property
    def lowest_layer(self) -> int:
        """The blocks below it are as in the unedited model."""
        layers = [Site(name).layer or 0 if isinstance(name, str) else 0 for name, _ in self.hooks]
        return min(layers + [layer_of(module) or 0 for module, _ in self.strengths], default=limits.LAYERS)


def interventions(given: Any) -> list[Intervention]:
    """One, or a list of them. A list inside the list is a group."""
    found = [_intervention(one) for one in (given if _is_several(given) else [given])]
    if not found:
        raise TlcrackError("there are no sites: give at least one")
    return found


def sites_of(intervention: Intervention) -> list[Place]:
    if isinstance(intervention, Group):
        return [site for member in intervention.members for site in sites_of(member)]
    return [intervention] if isinstance(intervention, Place) else []


def as_sites(model: Model, intervention: Intervention) -> Intervention:
    """With each `Strength` as its modules' units."""
    if isinstance(intervention, Group):
        return Group(tuple(as_sites(model, member) for member in intervention.members))
    if not isinstance(intervention, Strength):
        return intervention
    if units := _units(model, _modules(model, intervention)):
        return units
    raise TlcrackError(f"{intervention} must be plain LoRAs in the blocks, at strength 1, to be edited in this way")


def make_arm(
    model: Model, intervention: Intervention, factor: float, positions: Positions | None, edit: Edit | None
) -> Arm:
    """With `positions` None, a site is edited everywhere, and the caller's hooks are left as they are."""
    if isinstance(intervention, Group):
        arms = [make_arm(model, member, factor, positions, edit) for member in intervention.members]
        return Arm(sum((arm.hooks for arm in arms), ()), sum((arm.strengths for arm in arms), ()))
    if isinstance(intervention, Strength):
        modules = _modules(model, intervention)
        is_placed = positions is not None and str(positions) != "all"
        # Arms can share a pass if they are hooks, but a hook slows its block down.
        if is_placed or (len(set(map(layer_of, modules))) == 1 and _units(model, modules)):
            return make_arm(model, as_sites(model, intervention), factor, positions, None)
        return Arm(strengths=tuple((module, factor) for module in modules))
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
    with ExitStack() as stack:
        if strengths := next(iter(arms.values())).strengths:
            stack.enter_context(adapter_strength(model, dict(strengths)))
        stack.enter_context(hooked(model, split))
        yield


@contextmanager
def hooked(model: Model, own: Sequence[Hook]) -> Iterator[None]:
    """`model.hooks`, with a wrong name refused."""
    known = model.hook_dict
    for name in {str(name) for name, _ in own if isinstance(name, str)}:
        hooks.check_name(name, known)
    with model.hooks(fwd_hooks=list(own)):
        yield


def must_not_pad(model: Model, rows: Sequence[Sequence[int]]) -> bool:
    """Whether the rows would need padding, which hooks that are already on the model would take for text."""
    return len(set(map(len, rows))) > 1 and any(point.fwd_hooks for point in model.hook_dict.values())


def edited(function: Callable[..., Any], activation: Tensor, hook: Any, layout: Layout) -> Tensor:
    """What a hook makes of rows that are padded on the left.

    A caller's own hook indexes positions itself, so it gets the rows of each length on their own, with no padding.
    """
    lengths = layout.position[:, -1] + 1
    if isinstance(function, hooks.Edit) or not (axes := _position_axes(activation, hook, layout)):
        return _called(function, activation, hook, layout)
    result = activation.clone()
    for length in lengths.unique().tolist():
        rows = lengths == length
        index = (rows, *(slice(-length if axis in axes else None, None) for axis in range(1, activation.ndim)))
        own = layout.of_rows(rows)
        result[index] = _called(function, activation[index], hook, replace(own, position=own.position[:, -length:]))
    return result


def _position_axes(activation: Tensor, hook: Any, layout: Layout) -> list[int]:
    """Empty if the activation has no axis of rows, as where a mixture of experts flattens them."""
    if len(activation) != len(layout.position):
        return []
    if str(hook.name).endswith(("hook_pattern", "hook_attn_scores")):
        return [2, 3]
    axis = (getattr(hook, "pos_dim", None) or 1) % activation.ndim
    return [axis] if activation.shape[axis] == layout.position.shape[1] else []


def _called(function: Callable[..., Any], activation: Tensor, hook: Any, layout: Layout) -> Tensor:
    own = activation if isinstance(function, hooks.Edit) else activation.clone()
    with announced(layout):
        result = function(own, hook=hook)
    return own if result is None else result


def _on_own_rows(function: Callable[..., Any], arm: int, activation: Tensor, hook: Any) -> Tensor:
    layout = announced_layout()
    assert layout is not None and layout.row is not None
    own = layout.row // limits.RUNS == arm
    if not own.any():
        return activation
    layout = replace(layout, row=layout.row % limits.RUNS).of_rows(own)
    return activation.index_put((own,), edited(function, activation[own], hook, layout))


def _modules(model: Model, strength: Strength) -> list[str]:
    return list(dict.fromkeys(module for pattern in strength.patterns for module in loaded(model).matching(pattern)))


def _units(model: Model, modules: list[str]) -> Group | None:
    """The hook points whose scaling is the same as those modules' strength, if each has one."""
    points = [loaded(model).unit_points.get(module) for module in modules]
    whole = [point for point in points if point is not None and point.strength == 1 and point.change.bias is None]
    return Group(tuple(Site(point.name) for point in whole)) if len(whole) == len(points) else None


def _group(members: list[Intervention]) -> Group:
    """Directions of one hook point become their span, since to edit them in turn would depend on their order."""
    spans = {one.hook_name for one in members if isinstance(one, Direction | Subspace)}
    shared = {name: [one for one in members if isinstance(one, Place) and one.hook_name == name] for name in spans}
    others = [one for one in members if not (isinstance(one, Place) and one.hook_name in spans)]
    return Group((*others, *(one_site(shared[name]) for name in sorted(spans))))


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
        members = interventions(given)
        return _group([own for one in members for own in (one.members if isinstance(one, Group) else [one])])
    return Hooks(given, getattr(given, "__name__", "hooks")) if callable(given) else one_site(given)
