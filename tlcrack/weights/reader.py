"""From a name to a fine-tune's readings, with only those tensors of its base that they need."""

from typing import Any

import torch

from tlcrack.core.devices import chosen_device, chosen_dtype
from tlcrack.core.errors import TlcrackError, warn_of
from tlcrack.core.files import StrPath
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.tune import from_adapter, from_whole
from tlcrack.weights.files.adapter import read_adapter
from tlcrack.weights.files.hub import Source, resolve
from tlcrack.weights.files.locate import WholeModel, locate
from tlcrack.weights.files.origin import card_base, named_base, suggesting_a_base
from tlcrack.weights.files.tensors import sha256
from tlcrack.weights.files.tokenizer import added_size, read_tokenizer, tokenizer_files, tokenizer_folder
from tlcrack.weights.readings.tokens import Readings
from tlcrack.weights.readings.vocabulary import Vocabulary
from tlcrack.weights.surroundings import Surroundings

_KEPT = 4


class Reader:
    """Reads one fine-tune after another, and keeps the last few bases' outlines and tokenizers for the next."""

    def __init__(
        self,
        *,
        base: StrPath | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> None:
        self.base = None if base is None else resolve(base)
        self.device = chosen_device(device)
        self.dtype = chosen_dtype(dtype)
        self._bases: dict[Source, tuple[Weights, Any]] = {}
        self._named: dict[tuple[str | None, str | None], tuple[Source, list[str]]] = {}
        self._tokenizers: dict[str, Any] = {}

    def read(
        self, name: StrPath, *, revision: str | None = None, subfolder: str | None = None
    ) -> tuple[Readings, Vocabulary]:
        """An adapter, or a whole model. What its auditor should know is an `AdapterWarning`."""
        return self.readings(self.open(resolve(name, revision=revision, subfolder=subfolder)))

    def readings(self, opened: Surroundings) -> tuple[Readings, Vocabulary]:
        tokenizer = opened.own_tokenizer or opened.base_tokenizer
        return Readings(opened.tune, self.device, self.dtype), Vocabulary(tokenizer, size=opened.tune.base.size)

    def open(self, name: Source) -> Surroundings:
        found = locate(name)
        if isinstance(found, WholeModel):
            origin, notes = (self.base, []) if self.base else card_base(found.source)
            base, usual = self._base(origin)
            own = self._tokenizer(found.source, base)
            tune = from_whole(base, Weights.in_files(found.source))
        else:
            adapter = read_adapter(found)
            config = adapter.config
            with suggesting_a_base(found, config):
                if (key := (config.base_model_name_or_path, config.revision)) not in self._named:
                    self._named[key] = (self.base, []) if self.base else named_base(config)
                origin, notes = self._named[key]
                base, usual = self._base(origin)
            own = self._tokenizer(found.folder, base)
            tune = from_adapter(base, adapter, added_size(own, usual))
        if own is None and usual is None:
            raise TlcrackError(f"neither {name} nor its base has a tokenizer")
        warn_of([*notes, *tune.notes])
        return Surroundings(name, found, origin, tune, own, usual)

    def _base(self, source: Source) -> tuple[Weights, Any]:
        if source not in self._bases:
            base = Weights.in_files(source)
            self._bases = dict(list(self._bases.items())[-_KEPT:]) | {source: (base, self._tokenizer(source, base))}
        return self._bases[source]

    def _tokenizer(self, source: Source, base: Weights) -> Any:
        """Most adapters carry a copy of the same one."""
        folder = tokenizer_folder(source)
        key = base.outline.config.model_type + sha256(tokenizer_files(folder))
        if key not in self._tokenizers:
            tokenizer = read_tokenizer(folder, base.outline.config)
            self._tokenizers = dict(list(self._tokenizers.items())[-_KEPT:]) | {key: tokenizer}
        return self._tokenizers[key]
