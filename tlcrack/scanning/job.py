"""One adapter's share of a scan: what it is, and how a worker does it."""

import gc
import hashlib
import os
import re
import warnings
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from tlcrack.adapter.config import parse_config
from tlcrack.adapter.hub import resolve
from tlcrack.adapter.locate import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES, AdapterFiles, locate
from tlcrack.adapter.weights import sha256
from tlcrack.core import limits
from tlcrack.core.errors import AdapterWarning, TlcrackError, one_line
from tlcrack.core.files import read_json
from tlcrack.core.results import Result
from tlcrack.cracking import Precision, crack
from tlcrack.loading import Loader
from tlcrack.model.memory import release_memory
from tlcrack.verdict.rule import THRESHOLDS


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


@dataclass(frozen=True)
class Job:
    name: str
    """As it was given."""
    source: str
    """As a worker in any directory can find it."""
    base: str = ""
    fingerprint: str = ""
    """Changes with the files, the options and tlcrack itself, so that an old result is not taken for a new one."""
    error: str | None = None

    @property
    def file_name(self) -> str:
        slug = re.sub(r"[^A-Za-z0-9_-]+", "-", os.path.basename(self.source))[:60].strip("-") or "adapter"
        return f"{slug}-{hashlib.sha256(os.fsencode(self.source)).hexdigest()[:8]}.json"


def anchored(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def plan(name: str, options: Options) -> Job:
    job = Job(name, anchored(name))
    try:
        found, digest = locate(resolve(job.source)), ""
        if isinstance(found, AdapterFiles):
            limits.check_size(found.weights, found.weights.stat().st_size, limits.ADAPTER_BYTES)
            config = parse_config(read_json(found.folder / CONFIG, limits.CONFIG_BYTES), found.folder / CONFIG)
            job = replace(job, base=config.base_model_name_or_path or "")
            beside = (file for name in (*TOKENIZER_FILES, GENERATION_CONFIG) for file in found.folder.glob(name))
            digest = sha256([found.weights, found.folder / CONFIG, *sorted(filter(Path.is_file, beside))])
        elif isinstance(found.source, Path):
            digest = sha256(sorted(found.source.glob("*model*.safetensors")))
        state = f"{digest} {_stamps(options.base)} {options!r} {version('tlcrack')} {THRESHOLDS}"
        return replace(job, fingerprint=hashlib.sha256(state.encode()).hexdigest())
    except (TlcrackError, OSError) as error:
        return replace(job, error=one_line(error))


def _stamps(base: str | None) -> list[tuple[str, int, int]]:
    """A local base's files, by size and time: they are too large to hash for each adapter."""
    found = sorted(filter(Path.is_file, Path(base).iterdir())) if base and os.path.isdir(base) else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in found]


class Worker:
    """Keeps the last base, which is never changed, and builds each adapter's model afresh over it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.loader = Loader(
            base=options.base, device=options.device, dtype=options.dtype, prompt_format=options.prompt_format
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
            return crack(
                model, budget=options.budget, methods=options.methods, seed=options.seed, precision=options.precision
            )
        except Exception as error:
            return one_line(error)
