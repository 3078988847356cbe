"""Attention for transformers' own layers, through torch's fused kernel."""

from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

NAME = "tlcrack"


def register() -> None:
    """Let a config choose it by `NAME`. It takes the masks of eager attention, as TransformerLens's blocks do."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, eager_mask)


def _attend(
    module: nn.Module,
    query: Float[Tensor, "batch head query d_head"],
    key: Float[Tensor, "batch group key d_head"],
    value: Float[Tensor, "batch group key d_head"],
    attention_mask: Float[Tensor, "batch 1 query key"],
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch query head d_head"], None]:
    """The heads that share keys are run as more queries of one head, so that no key is repeated."""
    batch, heads, queries, _ = query.shape
    sharing = heads // key.shape[1]
    folded = query.reshape(batch, key.shape[1], sharing * queries, -1)
    mask = attention_mask if 1 in (sharing, queries) else attention_mask.repeat(1, 1, sharing, 1)
    output = nn.functional.scaled_dot_product_attention(folded, key, value, mask.to(query.dtype), scale=scaling)
    return output.reshape(batch, heads, queries, -1).transpose(1, 2).contiguous(), None
