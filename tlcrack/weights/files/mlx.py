"""Read mlx-lm's adapter as the PEFT adapter that makes the same change."""

import re
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field

from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.weights.files.tensors import read_weights

MLX_WEIGHTS = "adapters.safetensors"
_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_IN_A_LAYER = re.compile(r".*?\.\d+\.")


class _Parameters(BaseModel):
    rank: int
    scale: float
    keys: list[str] | None = None


class _Config(BaseModel):
    model: str | None = None
    fine_tune_type: Literal["lora", "dora"] = "lora"
    use_dora: bool = False
    num_layers: int = Field(validation_alias=AliasChoices("num_layers", "lora_layers"))
    lora_parameters: _Parameters


def is_mlx(raw: Any, weights: Path) -> bool:
    """`raw` is the folder's config. One config can serve both libraries, and then the weights' name decides."""
    has_keys = isinstance(raw, dict) and bool({"lora_parameters", "fine_tune_type", "lora_layers"} & raw.keys())
    return has_keys and ("peft_type" not in raw or weights.name.endswith(MLX_WEIGHTS))


class Mlx:
    def __init__(self, raw: dict[str, Any], file: Path) -> None:
        self.file = file
        if raw.get("fine_tune_type") == "full":
            raise TlcrackError(f"{file} is an mlx fine-tune of whole weights: give the model that mlx_lm.fuse writes")
        with blamed_on(f"the config of {file} is an mlx adapter's, and cannot be read"):
            self.own = _Config.model_validate(raw)
        self.last_layers = max(self.own.num_layers, 0)
        """How many of the base's layers it adapts, from the top. 0 is all of them."""

    def config(self) -> dict[str, Any]:
        """As PEFT would write it. MLX does not divide its scale by the rank."""
        parameters = self.own.lora_parameters
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": self.own.model,
            "target_modules": "all-linear",
            "r": parameters.rank,
            "lora_alpha": parameters.scale * parameters.rank,
            "use_dora": self.own.use_dora or self.own.fine_tune_type == "dora",
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        """Under PEFT's names for the factors, and in its layout."""
        keys = self.own.lora_parameters.keys
        found = {}
        for key, tensor in read_weights(self.file).items():
            module, _, part = key.rpartition(".")
            inner = _IN_A_LAYER.sub("", module, count=1)
            is_adapted = inner != module if keys is None else inner in keys or module in keys
            if part not in _PARTS or not is_adapted or tensor.ndim > 2:
                raise TlcrackError(f"{self.file}: {key} is no part of a linear layer's LoRA that its config names")
            found[f"{module}.{_PARTS[part]}"] = tensor.t().contiguous()
        return found
