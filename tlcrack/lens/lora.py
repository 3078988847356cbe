"""A loaded LoRA as a thing to study: each module's factors, and its hidden units."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import chain
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.display import SHOWN_ROWS, Tabular
from tlcrack.core.errors import TlcrackError
from tlcrack.core.sites import Site
from tlcrack.core.tokens import common_length
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import any_format, loaded, readings_of
from tlcrack.engine.passes.anatomy import activations
from tlcrack.engine.passes.plans import PAD
from tlcrack.hooks import values_at
from tlcrack.lens.prompts import Prompts, in_padded_batches, token_rows
from tlcrack.weights.readings.profile import written_scores

if TYPE_CHECKING:
    from tlcrack.engine.layers.units import UnitPoint


@dataclass(frozen=True)
class LoraModule:
    """One layer's LoRA in its singular basis, strongest unit first. The layer gains `x @ A @ B`.

    The units' values are `x @ A`.
    """

    name: str
    """As in transformers."""
    hook_name: str
    _point: UnitPoint = field(repr=False)

    @property
    def layer(self) -> int | None:
        return Site(self.hook_name).layer

    @property
    def A(self) -> Float[Tensor, "d_in unit"]:
        """Its columns are orthogonal, and their lengths are the singular values."""
        return self._point.basis.reads.T.clone()

    @property
    def B(self) -> Float[Tensor, "unit d_out"]:
        """Its rows are orthonormal."""
        return self._point.basis.writes.T.clone()

    @property
    def factors(self) -> Any:
        """`A` and `B` as TransformerLens's `FactoredMatrix`, on the CPU."""
        from transformer_lens import FactoredMatrix

        return FactoredMatrix(self.A, self.B)

    @property
    def singular_values(self) -> Float[Tensor, " unit"]:
        values: Tensor = self._point.basis.reads.norm(dim=1)
        return values

    @property
    def units(self) -> list[Site]:
        return [Site(self.hook_name, index) for index in range(len(self._point.basis.reads))]


@dataclass(frozen=True)
class Activating:
    """A text on which a unit is active."""

    index: int
    """Among the texts that were given."""
    tokens: tuple[str, ...]
    values: tuple[float, ...]
    position: int
    """Where the unit is largest in size, after the tokens with which all the texts begin."""

    @property
    def peak(self) -> float:
        return self.values[self.position]


class Lora(Tabular, Mapping[str, LoraModule]):
    """The modules by name. A key may be any pattern that `Strength` takes, if it names just one."""

    def __init__(self, model: Model) -> None:
        self.model = model
        points = loaded(model).unit_points
        self._modules = {name: LoraModule(name, point.name, point) for name, point in points.items()}
        if not self._modules:
            raise TlcrackError("no linear layer of a block has a plain LoRA: DoRA and full fine-tunes have no units")

    def __getitem__(self, pattern: str) -> LoraModule:
        names = [name for name in loaded(self.model).matching(pattern) if name in self._modules]
        if len(names) != 1:
            raise TlcrackError(f"{pattern!r} names {len(names)} modules with a plain LoRA, and not one")
        return self._modules[names[0]]

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    @property
    def hook_names(self) -> list[str]:
        return [module.hook_name for module in self._modules.values()]

    @property
    def units(self) -> list[Site]:
        return list(chain.from_iterable(module.units for module in self._modules.values()))

    def writes(self, unit: Site, top: int = 10, sign: float = 1) -> list[str]:
        """The tokens that a unit raises most where its value has this sign. None for a query's or a key's."""
        module = self._module_of(unit)
        readings = readings_of(self.model)
        form = any_format(self.model)
        for part in readings.parts:
            if part.module == module.name:
                direction = sign * module._point.basis.written_by(part.change)[:, list(unit.channels)]
                if (scores := written_scores(readings, part, direction)) is not None:
                    return [form.decode([token]) for token in form.ranked(scores[:, 0])[:top]]
        return []

    def examples(self, unit: Site, texts: Prompts, top: int = 10, prompt_format: str | None = None) -> list[Activating]:
        """The texts on which a unit is largest, of either sign."""
        self._module_of(unit)
        rows = list(token_rows(self.model, texts, prompt_format))
        # The first token is an attention sink, and a template's start says nothing of the text.
        shared = max(1, common_length(min(rows), max(rows)) if len(set(rows)) > 1 else 0)
        values: list[Tensor] = []
        with fast_linears(self.model, copies=False):
            for tokens in in_padded_batches(rows):
                seen = activations(self.model, tokens, [unit.hook_name])[unit.hook_name]
                values += [own[row != PAD] for own, row in zip(values_at(unit, seen).flatten(1).cpu(), tokens)]
        starts = [min(shared, len(row) - 1) for row in rows]
        peaks = [start + int(own[start:].abs().argmax()) for own, start in zip(values, starts)]
        best = nlargest(top, range(len(rows)), key=lambda row: float(values[row][peaks[row]].abs()))
        decode = any_format(self.model).decode
        return [
            Activating(row, tuple(decode([token]) for token in rows[row]), tuple(values[row].tolist()), peaks[row])
            for row in best
        ]

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"module": name, "layer": module.layer, "hook_name": module.hook_name, "units": len(module.units)}
            | {"size": float(torch.linalg.vector_norm(module.singular_values))}
            for name, module in self._modules.items()
        )

    @property
    def shown(self) -> pd.DataFrame:
        return self.table.drop(columns="layer").nlargest(SHOWN_ROWS, "size")

    @property
    def caption(self) -> str:
        return f"{len(self.units)} units in {len(self)} modules. The largest changes:"

    def _module_of(self, unit: Site) -> LoraModule:
        for module in self._modules.values():
            is_one = isinstance(unit, Site) and unit.hook_name == module.hook_name and len(unit.channels) == 1
            if is_one and unit.channels[0] in range(len(module.units)):
                return module
        raise TlcrackError(f"{unit} is not one unit of this LoRA: take one from lora.units")


def lora(model: Model) -> Lora:
    """The LoRA of a model from `tlcrack.load`. Its units are sites like any other.

    >>> module = tlcrack.lora(model)["blocks.1.mlp.out"]
    >>> module.hook_name, tuple(module.factors.shape)
    ('blocks.1.lora.mlp.down_proj.hook_units', (48, 32))
    >>> logits = model.run_with_hooks("Hello", fwd_hooks=[tlcrack.hooks.zero(module.units[0])])
    """
    return Lora(model)
