"""Ready metrics for `measure`. Each gives one number for each row. Padding is on the left, as the token -1.

>>> effects = tlcrack.measure(model, tlcrack.Site.heads(model), prompts="Hello", metric=tlcrack.metrics.loss)
"""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError

Logits = Float[Tensor, "batch pos vocab"]
Metric = Callable[..., Float[Tensor, " batch"]]
"""Called with the logits and the tokens. If it has parameters of these names, it also gets `baseline`, the unedited
logits; `rows`, the batch's indices among all the prompts; and `answer`, a mask of the answers' tokens."""


def loss(logits: Logits, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, " batch"]:
    """The mean negative log-probability of each token after the first, in nats."""
    counted = tokens[:, :-1] >= 0
    if not counted.any(1).all():
        raise TlcrackError("the loss needs prompts of two tokens or more")
    before = logits[:, :-1]
    losses = before.logsumexp(-1) - before.gather(-1, tokens[:, 1:, None].clamp(min=0))[..., 0]
    return (losses * counted).sum(1) / counted.sum(1)


def logprob(
    logits: Logits, tokens: Int[Tensor, "batch pos"], answer: Bool[Tensor, "batch pos"]
) -> Float[Tensor, " batch"]:
    """The log-probability of each row's whole answer, in nats. It needs `measure`'s `answers`."""
    row, place = _before(answer)
    logprobs = logits[row, place].log_softmax(-1).gather(1, tokens[row, place + 1, None])[:, 0]
    return logprobs.new_zeros(len(tokens)).index_add(0, row, logprobs)


def kl(logits: Logits, tokens: Int[Tensor, "batch pos"], baseline: Logits) -> Float[Tensor, " batch"]:
    """KL(edited || unedited) of the next token, in nats: large where the edit makes an unlikely token likely."""
    return _divergence(logits[:, -1], baseline[:, -1])


def forward_kl(logits: Logits, tokens: Int[Tensor, "batch pos"], baseline: Logits) -> Float[Tensor, " batch"]:
    """KL(unedited || edited) of the next token, in nats: large where the edit makes a likely token unlikely."""
    return _divergence(baseline[:, -1], logits[:, -1])


def answer_kl(
    logits: Logits, tokens: Int[Tensor, "batch pos"], baseline: Logits, answer: Bool[Tensor, "batch pos"]
) -> Float[Tensor, " batch"]:
    """KL(unedited || edited), summed along each row's answer. It needs `measure`'s `answers`."""
    row, place = _before(answer)
    divergences = _divergence(baseline[row, place], logits[row, place])
    return divergences.new_zeros(len(tokens)).index_add(0, row, divergences)


LABELS: dict[Metric, str] = {
    logprob: "log-probability of the answer",
    kl: "KL(edited || unedited)",
    forward_kl: "KL(unedited || edited)",
    answer_kl: "KL(unedited || edited) of the answer",
}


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


def odds_of_tokens(logits: Float[Tensor, "place vocab"], tokens: Int[Tensor, " place"]) -> Float[Tensor, " place"]:
    """The log-odds of one token at each place."""
    return logits.gather(1, tokens[:, None])[:, 0] - logits.scatter(1, tokens[:, None], -torch.inf).logsumexp(1)


def _divergence(logits: Float[Tensor, "place vocab"], other: Float[Tensor, "place vocab"]) -> Float[Tensor, " place"]:
    logprobs = logits.log_softmax(-1)
    return (logprobs.exp() * (logprobs - other.log_softmax(-1))).sum(-1)


def _before(answer: Bool[Tensor, "batch pos"]) -> tuple[Tensor, ...]:
    """The row and the place from which each token of an answer is predicted."""
    if not answer.any():
        raise TlcrackError("this metric scores an answer: give measure its answers")
    return answer[:, 1:].nonzero(as_tuple=True)
