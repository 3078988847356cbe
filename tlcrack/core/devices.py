"""The device and the type that a caller names."""

import torch

from tlcrack.core.errors import TlcrackError, blamed_on

_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def chosen_device(device: str | torch.device | None) -> torch.device:
    """By default, CUDA if it is there."""
    with blamed_on(f"the device {device!r} cannot be used"):
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen.type not in ("cpu", "cuda"):
            raise TlcrackError(f"the device {device!r} is not supported: use cpu, cuda or cuda:N")
        return torch.empty(0, device=chosen).device


def chosen_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    name = str(dtype or "auto").removeprefix("torch.")
    if name not in _DTYPES:
        raise TlcrackError(f"the dtype {name!r} is unknown: use {', '.join(_DTYPES)}")
    return _DTYPES[name]
