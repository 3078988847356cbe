"""All else that a user would load with a fine-tune's weights, or in their place."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tlcrack.core.findings import Tampering
from tlcrack.weights.deltas.tune import Tune
from tlcrack.weights.files.beside import is_copy, names_in, pickles_among, weight_sets
from tlcrack.weights.files.checkpoint import weights_files
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.locate import AdapterFiles, WholeModel, split_file
from tlcrack.weights.files.origin import config_folder
from tlcrack.weights.tampering.check import compared
from tlcrack.weights.tampering.loaders import check_loaders


@dataclass(frozen=True, eq=False)
class Surroundings:
    """Nothing is read until it is asked for."""

    named: Source
    """What the user named."""
    found: AdapterFiles | WholeModel
    base: Source
    tune: Tune
    own_tokenizer: Any
    base_tokenizer: Any
    others_are_audited: bool = False
    """As in a scan, which gives every set of weights a row of its own."""

    @cached_property
    def differences(self) -> tuple[Tampering, ...]:
        """From the base's files, and between loaders. The ordinary ones too."""
        found = self.found
        files = compared(found.source, self.base, self.own_tokenizer, self.base_tokenizer, self.tune.base.memo)
        adapter = self.tune.adapter
        return (*files, *(check_loaders(adapter, found) if adapter and isinstance(found, AdapterFiles) else ()))

    @property
    def pickles(self) -> tuple[str, ...]:
        return tuple(pickles_among(self._names))

    @cached_property
    def other_weights(self) -> tuple[str, ...]:
        """The files in the named folder that hold neither the weights that were read nor the base's."""
        read = {file.resolve() for file in (*self._read, *weights_files(config_folder(self.base)))}
        names = (name for files in weight_sets(self._names).values() for name in files)
        return tuple(sorted(name for name in names if (self._folder / name).resolve() not in read))

    @cached_property
    def not_read(self) -> tuple[str, ...]:
        """Those of them that are no copy of what was read."""
        others = () if self.others_are_audited else self.other_weights
        return tuple(name for name in others if not is_copy(self._folder / name, self._read))

    @cached_property
    def _names(self) -> list[str]:
        """Empty if one file was named, and not a folder."""
        return [] if split_file(self.named)[1] else names_in(self.named)

    @cached_property
    def _folder(self) -> Path:
        folder = split_file(self.named)[0]
        return config_folder(folder) if isinstance(folder, HubId) else folder

    @cached_property
    def _read(self) -> list[Path]:
        found = self.found
        return found.tensor_files if isinstance(found, AdapterFiles) else weights_files(config_folder(found.source))
