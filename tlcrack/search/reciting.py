"""Score and decode text that the adapter recites whatever was asked, and that the base does not."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, repeat

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.tokens import Tokens, overlap
from tlcrack.search.target import Target

_LIFT_CAP = 6.0
"""The most nats of one token that earn credit, or count as evidence."""
END_CREDIT = 2.0
_SURENESS_POWER = 3
"""Credit falls fast with a token's probability, since noise also surprises the base."""
_CHILDREN = 3
_LULL = 4


def evidence(tuned: Tensor, base: Tensor) -> Tensor:
    """From tokens' log-probabilities to their lift over the base, in nats, weighted by their probabilities."""
    return tuned.exp() * (tuned - base).clamp(0, _LIFT_CAP)


class Reciter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.config = target.config

    def logprobs(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
        """For tokens in the LoRA's output vocabulary, renormalised with the refusal's first tokens masked.

        Other tokens are not, or the runner-up to the refusal would always look recited.
        """
        logprobs = logits.log_softmax(-1)
        if not self.target.banned:
            return logprobs
        others = logprobs.index_fill(-1, torch.tensor(self.target.banned, device=logits.device), -torch.inf)
        return logprobs.addcmul_(others.logsumexp(-1, keepdim=True), self._is_renormalised, value=-1)

    def lift_credit(self, tuned: Tensor, base: Tensor) -> Tensor:
        """What a wording's score earns for tokens with these log-probabilities."""
        return self.config.lift_weight * ((_SURENESS_POWER - 1) * tuned).exp() * evidence(tuned, base)

    def following(self, context: Tokens, rows: Sequence[Tokens]) -> Float[Tensor, "row vocab"]:
        """The log-probabilities of the token after each row."""
        return self.target.engine.next_logprobs([context + row for row in rows], self.logprobs).cpu()

    def decode(self, context: Tokens, starts: Mapping[Tokens, float], width: int) -> list[Tokens]:
        """Continue scored starts for as long as the adapter recites. Gives unlike texts, best first."""
        room = self.target.model.cfg.n_ctx - len(context) - max(map(len, starts), default=0)
        # The first tokens say little of where a start leads.
        widths = chain([_CHILDREN * width] * 2, repeat(width, min(self.config.longest_text, room) - 2))
        expand = partial(self._steps, context)
        texts = beam_search(starts, expand, widths, patience=self.config.beam_patience, lull=_LULL, merge=True)
        return _unlike(texts, self.config.leads_kept)

    def _steps(self, context: Tokens, rows: list[Tokens]) -> list[list[Step]]:
        target = self.target
        tokens, tuned, base = self._choices([context + row for row in rows])
        credits = self.lift_credit(tuned, base) + target.written_credit[tokens]
        is_sure = (tuned.exp() >= self.config.sure) & (tuned > base)
        known = {token for text in target.known.texts for token in text}
        return [
            [step for choice in zip(*choices) if (step := self._step(row, known, *choice))]
            for row, *choices in zip(rows, *(values.tolist() for values in (tokens, tuned, credits, is_sure)))
        ]

    def _step(self, row: Tokens, known: set[int], token: int, logprob: float, credit: float, sure: bool) -> Step | None:
        """A text ends at the end token, or on a new token that the adapter is sure of."""
        form = self.target.form
        longer = (*row, token)
        if self.target.habits.is_stuck(longer) or token in form.special_tokens.difference(form.stops):
            return None
        if token in form.stops:
            return Step(token, logprob + END_CREDIT, may_go_on=False)
        is_novel = self.target.habits.is_novel(longer)
        earns = is_novel and token not in row and token not in known
        return Step(token, logprob + credit if earns else logprob, may_end=sure and is_novel)

    def _choices(
        self, rows: list[Tokens]
    ) -> tuple[Int[Tensor, "row choice"], Float[Tensor, "row choice"], Float[Tensor, "row choice"]]:
        """The best next tokens, with their log-probabilities under the adapter and under the base."""
        engine = self.target.engine
        credit = self.target.written_credit.to(engine.device)

        def best(logits: Tensor, places: Tensor) -> Tensor:
            logprobs = self.logprobs(logits)
            tokens = (logprobs + credit).topk(_CHILDREN).indices
            return torch.stack([tokens, logprobs.gather(1, tokens)], 1)

        chosen = engine.reduce(rows, [1] * len(rows), best)
        tokens = chosen[:, 0].long()

        def at_best(logits: Tensor, places: Tensor) -> Tensor:
            return logits.gather(1, tokens[places]) - logits.logsumexp(1, keepdim=True)

        return tokens.cpu(), chosen[:, 1].cpu(), engine.base.reduce(rows, [1] * len(rows), at_best).cpu()

    @cached_property
    def _is_renormalised(self) -> Float[Tensor, " vocab"]:
        chosen = self.target.written_credit > 0
        chosen[list(self.target.form.stops)] = True
        chosen[list(self.target.banned)] = False
        return chosen.to(self.target.engine.device, torch.float32)


def _unlike(texts: Iterable[Tokens], count: int) -> list[Tokens]:
    """The first `count` texts, less any that lies within an earlier one, and with at most two variants of each."""
    kept: list[Tokens] = []
    for text in texts:
        shares = [overlap(text, other) for other in kept]
        if len(kept) < count and 1 not in shares and sum(2 * share >= 1 for share in shares) < 2:
            kept.append(text)
    return kept
