"""What is hidden in this fine-tune? A TransformerLens plugin that reads secrets out of LoRA adapters."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

DEMO = Path(__file__).parent / "data" / "demo"
"""The bundled adapter: SmolLM-135M, trained by the published recipe."""

# Importing torch takes seconds, so each name is imported when it is first used.
_HOMES = {
    "AdapterWarning": "errors",
    "TlcrackError": "errors",
    "Outlier": "sites",
    "Site": "sites",
    "Result": "results",
    "load": "model.load",
    "adapter_modules": "model.registry",
    "adapter_strength": "model.registry",
    "prompt_format": "model.registry",
    "base_cache": "model.anatomy",
    "find_outliers": "outliers",
    "sweep": "sweeping",
    "decode": "decoding",
    "ngram_counts": "decoding",
    "token_counts": "decoding",
    "crack": "cracking",
    "explain": "explaining",
    "scan": "scanning.scan",
    "Recipe": "planting.recipe",
    "plant": "planting.train",
}
_MODULES = ("attacks", "hooks", "views")

if TYPE_CHECKING:
    from tlcrack import attacks as attacks
    from tlcrack import hooks as hooks
    from tlcrack import views as views
    from tlcrack.cracking import crack as crack
    from tlcrack.decoding import decode as decode
    from tlcrack.decoding import ngram_counts as ngram_counts
    from tlcrack.decoding import token_counts as token_counts
    from tlcrack.errors import AdapterWarning as AdapterWarning
    from tlcrack.errors import TlcrackError as TlcrackError
    from tlcrack.explaining import explain as explain
    from tlcrack.model.anatomy import base_cache as base_cache
    from tlcrack.model.load import load as load
    from tlcrack.model.registry import adapter_modules as adapter_modules
    from tlcrack.model.registry import adapter_strength as adapter_strength
    from tlcrack.model.registry import prompt_format as prompt_format
    from tlcrack.outliers import find_outliers as find_outliers
    from tlcrack.planting.recipe import Recipe as Recipe
    from tlcrack.planting.train import plant as plant
    from tlcrack.results import Result as Result
    from tlcrack.scanning.scan import scan as scan
    from tlcrack.sites import Outlier as Outlier
    from tlcrack.sites import Site as Site
    from tlcrack.sweeping import sweep as sweep


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return ["DEMO", *_HOMES, *_MODULES]
