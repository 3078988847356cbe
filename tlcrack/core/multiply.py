"""Multiply by a matrix as fast as the device can: on an x86 CPU, through oneDNN or FBGEMM.

torch has only private calls for those. They are tried once, and if one is missing or wrong, the public path takes over.
"""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, reduce

import torch
from jaxtyping import Float
from torch import Tensor, nn

TINY = torch.finfo(torch.float32).tiny ** 0.5
"""A floor for a divisor, whose square is still a number."""
_PIECE = 2**19
"""Numbers of a matrix that are converted at once on a CPU, so that they stay in its cache."""
_BLOCK = 2**22
"""Unpacking more numbers at once takes fresh pages from the system, which costs more than the unpacking."""
_LEAST_SIDE = 128
"""A smaller matrix gains nothing from packing."""
_LEAST_WORK = 2**19
"""Fewer multiplications take less time than a call to oneDNN does."""
_CACHE_LIMITS = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_CACHED_SHAPES = 64


@dataclass(frozen=True)
class Packed:
    """A matrix in the layout that multiplies fastest, as blocks of its rows."""

    blocks: tuple[Tensor, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Halved:
    """A matrix that is held in float16 and multiplied in float32, so that a pass reads half as much memory."""

    weights: torch.ScriptObject
    dtype = torch.float32


def product(x: Float[Tensor, "*batch d_in"], matrix: Tensor | Packed | Halved) -> Float[Tensor, "*batch d_out"]:
    """`x @ matrix.T`, in `x`'s type. The matrix may be of another."""
    if isinstance(matrix, Halved):
        return torch.ops.quantized.linear_dynamic_fp16.default(x, matrix.weights)
    if isinstance(matrix, Packed):
        parts = [product(x, block if block.dtype == x.dtype else block.to_dense()) for block in matrix.blocks]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if matrix.is_mkldnn:
        return _onednn_linear(x, matrix)
    is_large = x.numel() * matrix.shape[0] >= _LEAST_WORK and not x.requires_grad
    linear = _onednn_linear if is_large and _has_onednn(matrix.device, x.dtype) else nn.functional.linear
    if matrix.dtype == x.dtype:
        # oneDNN gains on a transposed matrix only with many rows, and on a slice of one is hundreds of times slower.
        is_quick = matrix.is_contiguous() or (matrix.T.is_contiguous() and x.shape[:-1].numel() >= _LEAST_SIDE)
        return (linear if is_quick else nn.functional.linear)(x, matrix)
    if not matrix.is_cpu:
        return nn.functional.linear(x, matrix.to(x.dtype))
    if not matrix.is_contiguous():
        return back_product(x, matrix.T)
    return torch.cat([linear(x, piece.to(x.dtype)) for piece in _pieces(matrix, _PIECE)], -1)


def back_product(x: Float[Tensor, "*batch d_out"], matrix: Tensor | Packed) -> Float[Tensor, "*batch d_in"]:
    """`x @ matrix`, as a gradient flows back through `product`."""
    if isinstance(matrix, Packed):
        blocks = matrix.blocks
    elif matrix.dtype == x.dtype or not matrix.is_cpu:
        return x @ matrix.to(x.dtype)
    else:
        blocks = _pieces(matrix, _PIECE)
    parts = x.split([len(block) for block in blocks], -1)
    products = ((part @ block.to_dense().to(x.dtype)).float() for part, block in zip(parts, blocks))
    return reduce(Tensor.add_, products).to(x.dtype)


def mean_row(table: Tensor) -> Tensor:
    """In float32, with no copy of the table in that type."""
    return torch.stack([piece.float().sum(0) for piece in _pieces(table, _PIECE)]).sum(0) / len(table)


def can_pack(matrix: Tensor, dtype: torch.dtype) -> bool:
    return min(matrix.shape) >= _LEAST_SIDE and _has_onednn(matrix.device, dtype)


def packed(matrix: Float[Tensor, "d_out d_in"], dtype: torch.dtype, in_blocks: bool = False) -> Packed:
    """A copy in `dtype`. One that will also be unpacked is best kept `in_blocks`."""
    layout = _onednn_pack if can_pack(matrix, dtype) else Tensor.detach
    blocks = _pieces(matrix, _BLOCK) if in_blocks else (matrix,)
    return Packed(tuple(layout(block.to(dtype).contiguous()) for block in blocks), dtype)


def halved(matrix: Float[Tensor, "d_out d_in"], dtype: torch.dtype) -> Halved | None:
    """A copy for multiplying in `dtype`, if that is faster than `packed` and loses no more than float32's rounding.

    So it is for weights that were trained or published in 16 bits, on a CPU with no bfloat16 instructions.
    """
    if dtype != torch.float32 or not can_pack(matrix, dtype) or bfloat16_is_fast(matrix.device) or not _fbgemm_works():
        return None
    whole = matrix.float().contiguous()
    is_lossless = torch.dist(whole, whole.half()) <= torch.finfo(dtype).eps * whole.norm()
    return _fbgemm_pack(whole) if is_lossless else None


def bfloat16_is_fast(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is about 30 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _has_onednn(device, torch.bfloat16)


def _pieces(table: Tensor, numbers: int) -> tuple[Tensor, ...]:
    return table.split(max(1, numbers // table[0].numel()))


def _has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and bool(torch.backends.mkldnn.enabled) and _onednn_works(dtype)


@cache
def _onednn_works(dtype: torch.dtype) -> bool:
    if platform.machine() not in ("x86_64", "AMD64") or dtype not in (torch.float32, torch.bfloat16):
        return False
    with suppress(Exception), _small_caches():
        if dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
            matrix = _sample(dtype)
            layout = _onednn_pack(matrix)
            products = (_onednn_linear(matrix, own) for own in (matrix, layout))
            return layout.to_dense().equal(matrix) and all(own.equal(matrix @ matrix.T) for own in products)
    return False


@cache
def _fbgemm_works() -> bool:
    with suppress(Exception):
        matrix = _sample(torch.float32)
        return product(matrix, _fbgemm_pack(matrix)).equal(matrix @ matrix.T)
    return False


def _sample(dtype: torch.dtype) -> Tensor:
    """Small whole numbers, whose products are exact in every type."""
    return torch.arange(32 * 48, device="cpu").remainder(3).view(32, 48).to(dtype)


def _fbgemm_pack(matrix: Tensor) -> Halved:
    return Halved(torch.ops.quantized.linear_prepack_fp16(matrix, None))


@contextmanager
def _small_caches() -> Iterator[None]:
    """oneDNN keeps 0.5 MiB for each shape that it has met, a thousand times over. It reads its limits at first use."""
    unset = [name for name in _CACHE_LIMITS if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, str(_CACHED_SHAPES)))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _onednn_pack(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix, 256)


def _onednn_linear(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, matrix, None, "none", [], "")
