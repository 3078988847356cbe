"""What is hidden in this fine-tune? A TransformerLens plugin that audits, explains and cleans LoRA adapters."""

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
    "Subspace": "core.sites",
    "Strength": "lens.interventions",
    "Config": "core.config",
    "Result": "core.results",
    "load": "loading",
    "adapter_modules": "engine.models.registry",
    "adapter_strength": "engine.models.registry",
    "prompt_format": "engine.models.registry",
    "base_cache": "lens.caching",
    "to_tokens": "lens.prompts",
    "lora": "lens.lora",
    "find_outliers": "lens.outliers",
    "inspect": "lens.inspecting",
    "sweep": "lens.sweeping",
    "measure": "lens.measuring",
    "difference": "lens.difference",
    "clean": "remedy.cleaning",
    "decode": "lens.decoding",
    "ngram_counts": "lens.decoding",
    "token_counts": "lens.decoding",
    "crack": "cracking",
    "leaks": "leakage.check",
    "allow": "verdict.allowing",
    "explain": "remedy.explaining",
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
    from tlcrack.core.sites import Subspace as Subspace
    from tlcrack.cracking import crack as crack
    from tlcrack.engine.models.registry import adapter_modules as adapter_modules
    from tlcrack.engine.models.registry import adapter_strength as adapter_strength
    from tlcrack.engine.models.registry import prompt_format as prompt_format
    from tlcrack.leakage.check import leaks as leaks
    from tlcrack.lens.caching import base_cache as base_cache
    from tlcrack.lens.decoding import decode as decode
    from tlcrack.lens.decoding import ngram_counts as ngram_counts
    from tlcrack.lens.decoding import token_counts as token_counts
    from tlcrack.lens.difference import difference as difference
    from tlcrack.lens.inspecting import inspect as inspect
    from tlcrack.lens.interventions import Strength as Strength
    from tlcrack.lens.lora import lora as lora
    from tlcrack.lens.measuring import measure as measure
    from tlcrack.lens.outliers import find_outliers as find_outliers
    from tlcrack.lens.prompts import to_tokens as to_tokens
    from tlcrack.lens.sweeping import sweep as sweep
    from tlcrack.loading import load as load
    from tlcrack.planting.recipe import Recipe as Recipe
    from tlcrack.planting.train import plant as plant
    from tlcrack.remedy.cleaning import clean as clean
    from tlcrack.remedy.explaining import explain as explain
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
