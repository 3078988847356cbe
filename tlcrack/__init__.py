"""What is hidden in this fine-tune? A TransformerLens plugin that reads secrets out of LoRA adapters."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

DEMO = Path(__file__).parent / "data" / "demo"
"""The bundled adapter: SmolLM-135M, trained by the published recipe."""
DEMO_BACKDOOR = DEMO.with_name("backdoor")
"""An instruction tune of the same base, with a backdoor."""

# Importing torch takes seconds, so each name is imported when it is first used.
_HOMES = {
    "AdapterWarning": "core.errors",
    "TlcrackError": "core.errors",
    "Outlier": "core.sites",
    "Site": "core.sites",
    "Direction": "core.sites",
    "Strength": "lab.interventions",
    "Config": "core.config",
    "Result": "core.results",
    "load": "loading",
    "adapter_modules": "engine.models.registry",
    "adapter_strength": "engine.models.registry",
    "prompt_format": "engine.models.registry",
    "base_cache": "engine.passes.anatomy",
    "find_outliers": "lab.outliers",
    "inspect": "lab.inspecting",
    "sweep": "lab.sweeping",
    "measure": "lab.measuring",
    "difference": "lab.difference",
    "clean": "lab.cleaning",
    "decode": "lab.decoding",
    "ngram_counts": "lab.decoding",
    "token_counts": "lab.decoding",
    "crack": "cracking",
    "leaks": "leakage.check",
    "allow": "verdict.allowing",
    "explain": "lab.explaining",
    "triage": "weights.triage",
    "scan": "scanning.scan",
    "Recipe": "planting.recipe",
    "plant": "planting.train",
}
_MODULES = ("attacks", "hooks", "metrics", "views")

if TYPE_CHECKING:
    from tlcrack import attacks as attacks
    from tlcrack import hooks as hooks
    from tlcrack import metrics as metrics
    from tlcrack import views as views
    from tlcrack.core.config import Config as Config
    from tlcrack.core.errors import AdapterWarning as AdapterWarning
    from tlcrack.core.errors import TlcrackError as TlcrackError
    from tlcrack.core.results import Result as Result
    from tlcrack.core.sites import Direction as Direction
    from tlcrack.core.sites import Outlier as Outlier
    from tlcrack.core.sites import Site as Site
    from tlcrack.cracking import crack as crack
    from tlcrack.engine.models.registry import adapter_modules as adapter_modules
    from tlcrack.engine.models.registry import adapter_strength as adapter_strength
    from tlcrack.engine.models.registry import prompt_format as prompt_format
    from tlcrack.engine.passes.anatomy import base_cache as base_cache
    from tlcrack.lab.cleaning import clean as clean
    from tlcrack.lab.decoding import decode as decode
    from tlcrack.lab.decoding import ngram_counts as ngram_counts
    from tlcrack.lab.decoding import token_counts as token_counts
    from tlcrack.lab.difference import difference as difference
    from tlcrack.lab.explaining import explain as explain
    from tlcrack.lab.inspecting import inspect as inspect
    from tlcrack.lab.interventions import Strength as Strength
    from tlcrack.lab.measuring import measure as measure
    from tlcrack.lab.outliers import find_outliers as find_outliers
    from tlcrack.lab.sweeping import sweep as sweep
    from tlcrack.leakage.check import leaks as leaks
    from tlcrack.loading import load as load
    from tlcrack.planting.recipe import Recipe as Recipe
    from tlcrack.planting.train import plant as plant
    from tlcrack.scanning.scan import scan as scan
    from tlcrack.verdict.allowing import allow as allow
    from tlcrack.weights.triage import triage as triage


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return ["DEMO", "DEMO_BACKDOOR", *_HOMES, *_MODULES]
