"""Choose the precision of a search."""

import torch

from tlcrack.core.multiply import bfloat16_is_fast
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.target import Target

_RUNNERS_UP = 100


def bfloat16_will_do(target: Target) -> bool:
    """Whether bfloat16 is fast here, and leaves an answer's likeliest first tokens where float32 has them."""
    if not bfloat16_is_fast(target.exact.device):
        return False
    prompts = [target.form.prompt(text) for text in SEARCH_PROMPTS[:2]]
    exact = target.exact.next_logprobs(prompts)
    rough = target.exact.variant(dtype=torch.bfloat16).next_logprobs(prompts)
    likeliest = exact.topk(min(_RUNNERS_UP, exact.shape[1])).indices
    return bool((exact - rough).gather(1, likeliest).abs().mean() < target.config.bfloat16_tolerance)
