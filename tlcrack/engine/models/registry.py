"""What tlcrack knows about a model that it loaded, kept beside the model and not on it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tlcrack.core.description import Comparison, Contents
from tlcrack.core.errors import TlcrackError
from tlcrack.engine.formats.format import PromptFormat, make_format, untuned_format
from tlcrack.engine.layers.switches import Switch
from tlcrack.engine.models.exclusive import exclusive
from tlcrack.engine.models.lens import Model, Switches
from tlcrack.weights.deltas.changes import layer_of
from tlcrack.weights.files.locate import AdapterFiles
from tlcrack.weights.readings.tokens import Readings
from tlcrack.weights.readings.vocabulary import Vocabulary
from tlcrack.weights.surroundings import Surroundings

if TYPE_CHECKING:
    from tlcrack.engine.layers.units import UnitPoint

Strength = float | Mapping[str, float]

_MOST = 100
"""Names of files in a result's `contents`."""
_LENS_NAMES = {
    "query": "attn.q",
    "key": "attn.k",
    "value": "attn.v",
    "attention_out": "attn.o",
    "mlp_in": "mlp.in",
    "mlp_out": "mlp.out",
}


@dataclass
class Loaded:
    name: str
    base: str
    sha256: str | None
    switches: Switches
    notes: tuple[str, ...]
    readings: Readings | None
    """None for a model with no base to compare it with."""
    files: AdapterFiles | None
    dtype: str | None
    """The type that the caller asked for."""
    form: PromptFormat | None = None
    detect: Callable[[Model], PromptFormat] | None = None
    """Works out the trained format, until it has."""
    format_is_given: bool = False
    strengths: dict[str, float] = field(default_factory=dict)
    surroundings: Surroundings | None = None
    """None unless it was loaded from files, and has a base."""
    against: str | None = None
    comparison: Comparison | None = None
    unit_points: dict[str, UnitPoint] = field(default_factory=dict)
    """By module."""

    def matching(self, pattern: str) -> list[str]:
        """The modules that a pattern names, as transformers or TransformerLens does. It may leave out the beginning."""
        if pattern not in self._matches:
            self._matches[pattern] = [
                module
                for module, names in self._names.items()
                if any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for name in names)
            ]
        if not self._matches[pattern]:
            near = get_close_matches(pattern, {name for names in self._names.values() for name in names}, cutoff=0)
            raise TlcrackError(f"the adapter has no module {pattern!r}: the nearest are {', '.join(near)}")
        return self._matches[pattern]

    @cached_property
    def _matches(self) -> dict[str, list[str]]:
        return {}

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        return {module: [module, *_lens_names(module, own)] for module, own in self.switches.items()}

    def contents(self) -> Contents:
        around = self.surroundings
        pickles, checkpoints = (around.pickles, around.other_weights) if around else ((), ())
        modules = Counter(name.removesuffix(".weight").rpartition(".")[2] for name in self.switches)
        ranks = self.readings.tune.ranks if self.readings else ()
        return Contents(ranks=ranks, modules=modules, pickles=pickles[:_MOST], checkpoints=checkpoints[:_MOST])


LOADED: WeakKeyDictionary[Model, Loaded] = WeakKeyDictionary()


def has_adapter(model: Model) -> bool:
    return model in LOADED and bool(LOADED[model].switches)


def loaded(model: Model) -> Loaded:
    if not has_adapter(model):
        raise TlcrackError("this needs the base to compare with: name it with --base, or as load(model, base=...)")
    return LOADED[model]


def readings_of(model: Model) -> Readings:
    readings = loaded(model).readings
    assert readings
    return readings


def adapter_modules(model: Model) -> list[str]:
    """The modules that the adapter changes, by their names in transformers."""
    return list(loaded(model).switches)


def prompt_format(model: Model) -> PromptFormat:
    """The format that an adapter was trained on; for any other model, its chat template or else the text as typed."""
    if (info := LOADED.get(model)) and info.form:
        if info.detect:
            with as_loaded(model):
                info.form = info.detect(model)
            info.detect = None
        return info.form
    if model.tokenizer is None:
        raise TlcrackError("this needs a tokenizer, and the model has none")
    return make_format(Vocabulary(model.tokenizer, size=model.cfg.d_vocab), untuned_format(model.tokenizer))


def any_format(model: Model) -> PromptFormat:
    """A format with the model's vocabulary and end tokens, for which no pass is run."""
    return (model in LOADED and LOADED[model].form) or prompt_format(model)


@contextmanager
def with_format(model: Model, form: PromptFormat) -> Iterator[None]:
    """Inside the block, the adapter counts as trained on this format."""
    info = loaded(model)
    usual = info.form
    info.form = form
    try:
        yield
    finally:
        info.form = usual


@contextmanager
def adapter_strength(model: Model, strength: Strength) -> Iterator[None]:
    """Scale the adapter inside a `with` block: 0 is the base, and 1 is the adapter as trained.

    A mapping scales only the modules that its patterns match. Blocks nest, and the inner value wins.

    >>> with tlcrack.adapter_strength(model, {"*.v_proj": 0.0}):
    ...     logits = model("Hello")
    """
    if strength == 1 and not has_adapter(model):
        yield
        return
    info, wanted = loaded(model), dict[str, float]()
    for pattern, value in (strength if isinstance(strength, Mapping) else {"*": strength}).items():
        names = info.matching(pattern)
        if not math.isfinite(value):
            raise TlcrackError(f"the strength for {pattern!r} is {value}: it must be finite")
        wanted |= dict.fromkeys(names, value)
    with exclusive(model), ExitStack() as stack:
        stack.callback(setattr, info, "strengths", info.strengths)
        for name, value in wanted.items():
            for dial in (dial for switch in info.switches[name] for dial in switch.dials):
                dial.turn(value)
                stack.callback(dial.turn, info.strengths.get(name, 1.0))
        info.strengths = info.strengths | wanted
        yield


def _lens_names(module: str, switches: list[Switch]) -> list[str]:
    """TransformerLens's names for a module, and for the parts of the model that it lies in."""
    roles = {switch.role for switch in switches}
    if (layer := layer_of(module)) is None:
        return list(roles & {"embed", "unembed"})
    if not roles <= _LENS_NAMES.keys():
        return [f"blocks.{layer}"]
    own = "attn.qkv" if len(roles) > 1 else "mlp.gate" if module.endswith("gate_proj") else _LENS_NAMES[roles.pop()]
    return [f"blocks.{layer}", f"blocks.{layer}.{own.partition('.')[0]}", f"blocks.{layer}.{own}"]


@contextmanager
def as_loaded(model: Model) -> Iterator[None]:
    """Set aside the strength and the hooks that the caller has on the model."""
    with adapter_strength(model, 1.0), ExitStack() as stack:
        for point in set(model.hook_dict.values()):
            stack.callback(setattr, point, "_forward_hooks", point._forward_hooks)
            point._forward_hooks = type(point._forward_hooks)()
        yield
