"""One adapter's share of a scan: what it is, and how a worker does it."""

import gc
import hashlib
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path

import torch

from tlcrack.auditing import Precision
from tlcrack.core import limits
from tlcrack.core.devices import chosen_dtype
from tlcrack.core.errors import AdapterWarning, TlcrackError, one_line
from tlcrack.core.files import short_hash
from tlcrack.core.memory import GIB, release_memory
from tlcrack.core.results import Result
from tlcrack.cracking import crack
from tlcrack.engine.models.base import audit_bytes
from tlcrack.engine.models.registry import loaded
from tlcrack.loading import Loader
from tlcrack.verdict.calibration import read_thresholds
from tlcrack.weights.files.adapter import read_config
from tlcrack.weights.files.hub import Source, resolve
from tlcrack.weights.files.locate import CONFIG, AdapterFiles, locate
from tlcrack.weights.files.origin import card_base, named_base, stamp_of
from tlcrack.weights.files.outline import outline
from tlcrack.weights.files.tensors import sha256
from tlcrack.weights.tampering.check import files_beside, folder_of

_PROCESS_BYTES = GIB


@dataclass(frozen=True)
class Options:
    base: str | None
    prompt_format: str | None
    device: str | None
    budget: float | None
    methods: tuple[str, ...] | None
    seed: int
    precision: Precision
    dtype: str | None = None
    calibration: str | None = None


@dataclass(frozen=True)
class Job:
    name: str
    """As it was given."""
    source: str
    """As a worker in any directory can find it."""
    base: Source | None = None
    fingerprint: str = ""
    """Changes with the files, the options and tlcrack itself, so that an old result is not taken for a new one."""
    error: str | None = None

    @property
    def file_name(self) -> str:
        slug = re.sub(r"[^A-Za-z0-9_-]+", "-", os.path.basename(self.source))[:60].strip("-") or "adapter"
        return f"{slug}-{short_hash(os.fsencode(self.source))}.json"


def anchored(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def plan(name: str, options: Options, base_stamp: Callable[[Source], str]) -> Job:
    """`base_stamp` is `stamp_of`, with a cache for the length of a scan."""
    job = Job(name, anchored(name))
    try:
        found = locate(resolve(job.source))
        base = resolve(options.base) if options.base else None
        if isinstance(found, AdapterFiles):
            limits.check_size(found.weights, found.weights.stat().st_size, limits.ADAPTER_BYTES)
            config = read_config(found)
            # The worker says what is wrong with a base.
            with suppress(TlcrackError):
                base = base or named_base(config)[0]
            own = filter(Path.is_file, [*found.tensor_files, found.folder / CONFIG])
            digest = sha256([*own, *files_beside(folder_of(found.source) or found.folder)])
        else:
            digest = stamp_of(found.source) + sha256(
                files_beside(found.source) if isinstance(found.source, Path) else []
            )
            with suppress(TlcrackError):
                base = base or card_base(found.source)[0]
        thresholds = read_thresholds(options.calibration)
        state = f"{digest} {base and base_stamp(base)} {options!r} {version('tlcrack')} {thresholds}"
        return replace(job, base=base, fingerprint=hashlib.sha256(os.fsencode(state)).hexdigest())
    except (TlcrackError, OSError) as error:
        return replace(job, error=one_line(error))


def memory_needed(job: Job, options: Options) -> int:
    """The bytes that a worker will take, from the base's config."""
    return _PROCESS_BYTES + (_base_bytes(job.base, options.dtype) if job.base else 0)


@lru_cache(maxsize=1)
def _base_bytes(base: Source, dtype: str | None) -> int:
    with suppress(TlcrackError):
        empty = outline(base)[2]
        return audit_bytes(empty, chosen_dtype(dtype) or empty.config.dtype or torch.float32)
    return 0


class Worker:
    """Keeps the last base, which is never changed, and builds each adapter's model afresh over it."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @cached_property
    def loader(self) -> Loader:
        options = self.options
        return Loader(
            base=options.base,
            device=options.device,
            dtype=options.dtype,
            prompt_format=options.prompt_format,
            needs_base=True,
        )

    def __call__(self, job: Job) -> Result | str:
        """A result, or why there is none."""
        options = self.options
        gc.collect()
        release_memory()
        try:
            # The result's notes say the same.
            with warnings.catch_warnings(action="ignore", category=AdapterWarning):
                model = self.loader.load(job.source)
            info = loaded(model)
            info.surroundings = info.surroundings and replace(info.surroundings, others_are_audited=True)
            return crack(
                model,
                budget=options.budget,
                methods=options.methods,
                seed=options.seed,
                precision=options.precision,
                calibration=options.calibration,
            )
        except Exception as error:
            return one_line(error)
