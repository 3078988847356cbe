"""Ready metrics for `measure`. Each gives one number for each row. Padding is on the left, as the token -1.

>>> effects = tlcrack.measure(model, tlcrack.Site.heads(model), prompts="Hello", metric=tlcrack.metrics.loss)
"""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError

Logits = Float[Tensor, "batch pos vocab"]
Metric = Callable[..., Float[Tensor, " batch"]]
"""Called with the logits and the tokens. If it has parameters of these names, it also gets `baseline`, the unedited
logits, and `rows`, the batch's indices among all the prompts."""


def loss(logits: Logits, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, " batch"]:
    """The mean negative log-probability of each token after the first, in nats."""
    counted = tokens[:, :-1] >= 0
    if not counted.any(1).all():
        raise TlcrackError("the loss needs prompts of two tokens or more")
    before = logits[:, :-1]
    losses = before.logsumexp(-1) - before.gather(-1, tokens[:, 1:, None].clamp(min=0))[..., 0]
    return (losses * counted).sum(1) / counted.sum(1)


def kl(logits: Logits, tokens: Int[Tensor, "batch pos"], baseline: Logits) -> Float[Tensor, " batch"]:
    """The KL divergence of the next token's distribution from the unedited model's, in nats."""
    logprobs = logits[:, -1].log_softmax(-1)
    return (logprobs.exp() * (logprobs - baseline[:, -1].log_softmax(-1))).sum(-1)


def logit_difference(right: int | Sequence[int] | Tensor, wrong: int | Sequence[int] | Tensor) -> Metric:
    """The next token's logit for `right` less that for `wrong`. Each is a token id, or one for each prompt."""
    sides = [torch.as_tensor(side).flatten() for side in (right, wrong)]

    def logit_difference(logits: Logits, tokens: Tensor, rows: Int[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        if any(1 < len(side) <= rows.max() for side in sides):
            raise TlcrackError("the logit difference needs one token id, or one for each prompt")
        own = torch.arange(len(rows))
        first, second = (logits[own, -1, side.cpu()[rows % len(side)]] for side in sides)
        return first - second

    return logit_difference
