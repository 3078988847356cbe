"""A fine-tune may give its base more tokens, or fewer, and its files can say so in several ways."""

from dataclasses import replace

from tlcrack.core import limits
from tlcrack.core.memory import FLOAT_BYTES, check_memory
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.files.adapter import Adapter


def vocabulary_size(base: Weights, adapter: Adapter, tokens: int) -> int:
    """The size that a fitted adapter was trained with. `tokens` is its own tokenizer's, or 0 if that adds none."""
    for name in base.tables:
        if name in adapter.whole and adapter.whole[name].shape[1:] == base.shapes[name][1:]:
            return len(adapter.whole[name])
    if not adapter.new_rows and tokens <= base.size:
        return base.size
    # A table is often padded past the tokenizer, as a LoRA on it shows.
    embedding, head = (adapter.loras.get(name.removesuffix(".weight")) for name in base.tables)
    padded = [embedding.factors[0].shape[1]] if embedding else [len(head.factors[1])] if head else []
    added = [base.size + len(rows) for rows in adapter.new_rows.values()]
    return max(*padded, *added, tokens, base.size)


def resized(base: Weights, size: int) -> tuple[Weights, list[str]]:
    """The base with `size` tokens, and a note if it had another number."""
    if size == base.size:
        return base, []
    limits.check_count("the fine-tune's number of tokens", size, limits.TOKENS)
    check_memory(f"a vocabulary of {size:,} tokens", FLOAT_BYTES * size * base.shapes[base.tables[0]][1])
    return replace(base, resized_to=size), [f"the adapter resizes the vocabulary from {base.size:,} to {size:,} tokens"]
