"""A whole model's weights by their names in transformers, read one at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import mean_row
from tlcrack.weights.deltas.modules import oriented
from tlcrack.weights.files.checkpoint import Checkpoint
from tlcrack.weights.files.hub import Source
from tlcrack.weights.files.origin import stamp_of
from tlcrack.weights.files.outline import outline

_WRAPPERS = ("model", "language_model")
_OLDER_NAMES = {"embed_out": "lm_head"}


@dataclass(frozen=True, eq=False)
class Weights:
    name: str
    outline: Any
    """A transformers model, for its structure alone: it may be on the meta device."""
    read: Callable[[str], Tensor | None]
    """A parameter as it is published, or None if the files hold it in another form."""
    stamp: str | None = None
    """Changes whenever the weights do, so that what is worked out from them can be cached."""
    resized_to: int | None = None
    """The size that a fine-tune gives the vocabulary, if that is not the base's."""
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    """What has been worked out from the published weights, for the next adapter."""

    @classmethod
    def in_files(cls, source: Source) -> Weights:
        """With no tensor read yet."""
        name, _, empty = outline(source)
        checkpoint = Checkpoint(source)
        keys = spellings(checkpoint.files, empty)
        twins = defaultdict(list)
        for own, parameter in empty.named_parameters(remove_duplicate=False):
            twins[parameter].append(own)

        def read(own: str) -> Tensor | None:
            parameter = empty.get_parameter(own)
            key = next((key for twin in (own, *twins[parameter]) for key in keys[bare_name(twin, empty)]), None)
            tensor = None if key is None else checkpoint.tensor(key)
            if tensor is not None and tensor.shape != parameter.shape:
                raise TlcrackError(f"{key} of {name} is {list(tensor.shape)}, and its config calls for another shape")
            return tensor

        place = source.resolve() if isinstance(source, Path) else source
        return cls(name, empty, read, f"{place} {stamp_of(source)}")

    @classmethod
    def of_model(cls, name: str, model: Any) -> Weights:
        """With no stamp: its caller can edit a loaded model, and that must not reach the cache on disk."""
        return cls(name, model, lambda own: model.get_parameter(own).data)

    @property
    def config(self) -> Any:
        return self.outline.config.get_text_config()

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return dict(self.outline.named_modules())

    @cached_property
    def other_towers(self) -> tuple[str, ...]:
        """The prefixes of the towers that stand beside a multimodal model's decoder, which no text passes through."""
        model = self.outline
        decoder = model.get_decoder()
        towers = dict(model.base_model.named_children())
        if self.config is model.config or decoder not in towers.values():
            return ()
        return tuple(f"{model.base_model_prefix}.{name}." for name, tower in towers.items() if tower is not decoder)

    @cached_property
    def text_modules(self) -> list[str]:
        return [name for name in self.modules if not name.startswith(self.other_towers)]

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of every parameter."""
        shapes = {name: weight.shape for name, weight in self.outline.named_parameters(remove_duplicate=False)}
        by_token = [name for name in self.by_token if name in shapes] if self.resized_to else []
        return shapes | {name: torch.Size([self.size, *shapes[name][1:]]) for name in by_token}

    @cached_property
    def tables(self) -> tuple[str, str]:
        """The names of the embedding's weight and of the head's."""
        names = {module: f"{name}.weight" for name, module in self.modules.items()}
        return names[self.outline.get_input_embeddings()], names[self.outline.get_output_embeddings()]

    @property
    def by_token(self) -> tuple[str, ...]:
        """The parameters with a row for each token. Few heads have the last, a bias."""
        return (*self.tables, self.tables[1].removesuffix("weight") + "bias")

    @property
    def is_tied(self) -> bool:
        return self.outline.get_input_embeddings().weight is self.outline.get_output_embeddings().weight

    @property
    def size(self) -> int:
        """The number of tokens."""
        return self.resized_to or len(self.outline.get_input_embeddings().weight)

    def published(self, name: str) -> Tensor:
        tensor = self.read(name)
        if tensor is None:
            raise TlcrackError(f"the files of {self.name} do not hold {name}")
        return tensor

    def tensor(self, name: str) -> Tensor:
        """A parameter, as its module stores it. A token that a fine-tune adds is the base's average token."""
        tensor = self.published(name)
        if name not in self.by_token:
            return tensor
        if len(tensor) >= self.size:
            return tensor[: self.size]
        mean = mean_row(tensor)
        return torch.cat([tensor, mean.to(tensor.dtype).expand(self.size - len(tensor), *mean.shape)])

    def matrix(self, module: str) -> Tensor:
        """A module's weight, as `(out, in)` if it is a linear layer."""
        return oriented(self.modules[module], self.tensor(f"{module}.weight"))


def bare_name(name: str, model: Any) -> tuple[str, ...]:
    """What all spellings of a name share. Files are saved with the model's wrappers more, fewer or reordered."""
    parts = (part for part in name.split(".") if part not in (*_WRAPPERS, model.base_model_prefix))
    return tuple(_OLDER_NAMES.get(part, part) for part in parts)


def spellings(names: Iterable[str], model: Any) -> dict[tuple[str, ...], list[str]]:
    """The names, by their bare name."""
    found = defaultdict(list)
    for name in names:
        found[bare_name(name, model)].append(name)
    return found
