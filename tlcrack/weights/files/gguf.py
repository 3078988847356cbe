"""Read llama.cpp's adapter file. Its modules keep llama.cpp's names until the base is known."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUFReader, Keys, ReaderTensor, dequantize

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.weights.files.tensors import check_not_a_pointer, check_weights

_MOST_READS = 100_000
"""Of a header's values. An adapter has a few for each tensor, and a whole model several for each token."""
_BASE_URL = Keys.General.BASE_MODEL_REPO_URL.format(id=0)


class _Reader(GGUFReader):
    """The library would read on past the file's end, for as long as a count in the header says."""

    reads = 0

    def _get(self, *args: Any, **options: Any) -> Any:
        self.reads += 1
        if self.reads > _MOST_READS:
            raise ValueError("its header is a whole model's, or is damaged")
        return super()._get(*args, **options)


class Gguf:
    def __init__(self, file: Path) -> None:
        self.file = file
        limits.check_size(file, file.stat().st_size, limits.ADAPTER_BYTES)
        check_not_a_pointer(file)
        with blamed_on(f"{file} is not a GGUF adapter"):
            self.reader = _Reader(file)
            self.fields = {name: field.contents() for name, field in self.reader.fields.items()}
        if self.fields.get(Keys.General.TYPE) != "adapter":
            raise TlcrackError(f"{file} is a whole model in GGUF, and only GGUF adapters load: give its safetensors")
        if self.fields.get(Keys.Adapter.TYPE) != "lora":
            raise TlcrackError(f"{file} is a GGUF adapter of another type than lora")
        self.architecture = str(self.fields.get(Keys.General.ARCHITECTURE))

    def config(self) -> dict[str, Any]:
        """As PEFT would write it. Each module has its own rank, and with no alpha the scale is 1."""
        ups = {_module(one): one for one in self.reader.tensors if one.name.endswith(".lora_b")}
        ranks = {name: int(one.shape[0]) for name, one in ups.items()}
        rank = max(ranks.values(), default=1)
        alpha = self.fields.get(Keys.Adapter.LORA_ALPHA)
        odd = {name: own for name, own in ranks.items() if own != rank}
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": str(self.fields.get(_BASE_URL, "")).removeprefix("https://huggingface.co/"),
            "target_modules": list(ups),
            "r": rank,
            "lora_alpha": alpha or rank,
            "rank_pattern": odd,
            "alpha_pattern": {} if alpha else odd,
            "alora_invocation_tokens": self.fields.get(Keys.Adapter.ALORA_INVOCATION_TOKENS),
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        """Under PEFT's names for the factors, and in its layout."""
        found = {}
        for one in self.reader.tensors:
            if not one.name.endswith((".weight.lora_a", ".weight.lora_b")) or len(one.shape) != 2:
                raise TlcrackError(f"{self.file}: {one.name} is no LoRA's matrix, and would go unused")
            with blamed_on(f"{self.file}: {one.name} cannot be read"):
                tensor = torch.from_numpy(np.array(dequantize(one.data, one.tensor_type), dtype=np.float32))
            factor = one.name[-1].upper()
            if _module(one) == "token_embd":
                found[f"token_embd.lora_embedding_{factor}"] = tensor.T.contiguous() if factor == "A" else tensor
            else:
                found[f"{_module(one)}.lora_{factor}.weight"] = tensor
        return check_weights(found, self.file)


def _module(tensor: ReaderTensor) -> str:
    return tensor.name.rpartition(".weight.")[0]
