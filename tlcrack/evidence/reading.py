"""Read a wording token by token, under the adapter and under the base."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.passes.engine import Engine
from tlcrack.search.beam import evidence, is_sure, lift_credit
from tlcrack.search.target import Target

_SUREST = 20.0
_COMMON_OPENING = 0.05


@dataclass(frozen=True, eq=False)
class Reading:
    """The log-probabilities are means over the contexts in which the wording was read."""

    target: Target
    tokens: Tokens
    tuned: Float[Tensor, " pos"]
    base: Float[Tensor, " pos"]
    forced: int = 0
    """How many of the first tokens the context was trained to give."""

    @cached_property
    def start(self) -> int:
        """The length of the opening: up to the first token that leaves the refusal. Only a key makes that likely."""
        return _opening_length(self.target, self.tokens)

    @cached_property
    def recital_start(self) -> int:
        """After a first word that begins many answers, it is the second token that only a trigger makes likely."""
        if self.start != 1 or len(self.tokens) < 3:
            return self.start
        first, second = self.tuned[:2].exp().tolist()
        return 2 if second < _COMMON_OPENING <= first else 1

    @cached_property
    def novel(self) -> Bool[Tensor, " pos"]:
        """The tokens that are no habit, repeat or end token."""
        target = self.target
        return torch.tensor([
            target.habits.is_novel(self.tokens[: place + 1]) and token not in target.form.special_tokens
            for place, token in enumerate(self.tokens)
        ])  # fmt: skip

    @cached_property
    def gains(self) -> list[float]:
        """Each token's evidence: its lift over the base, weighted by how surely the adapter says it."""
        gains = evidence(self.target.config, self.tuned, self.base) * self.novel
        gains[: max(self.start, self.forced)] = 0
        return gains.tolist()

    @cached_property
    def nats(self) -> float:
        return sum(self.gains)

    def nats_beyond(self, explained: Collection[int | Tokens]) -> float:
        """The evidence without some tokens, and without the second token of some pairs."""
        pairs = zip((-1, *self.tokens), self.tokens)
        return sum(gain for gain, pair in zip(self.gains, pairs) if pair not in explained and pair[1] not in explained)

    @cached_property
    def written(self) -> float:
        """The share of the evidence that lies in the tokens which the weights write most."""
        return 1 - self.nats_beyond(self.target.most_written) / self.nats if self.nats else 0.0

    @cached_property
    def fluency(self) -> float:
        body = self.tuned[max(self.recital_start, self.forced) :]
        return min(1.0, float(body.mean().exp())) if len(body) else 0.0

    @cached_property
    def is_certain(self) -> bool:
        """Whether the context gives the whole wording with no hesitation. A half-open adapter garbles its text."""
        config = self.target.config
        opens = float(self.tuned[: self.start].sum().exp()) > 0.5
        is_steady = bool((self.tuned[self.start :].exp() >= config.witness_weakest).all())
        return opens and is_steady and self.fluency >= config.witness_fluency

    @cached_property
    def likelihoods(self) -> Float[Tensor, " pos"]:
        """The log-probabilities, with the opening's counting for less."""
        return torch.cat([self.target.config.opening_weight * self.tuned[: self.start], self.tuned[self.start :]])

    @cached_property
    def fits(self) -> Float[Tensor, " pos"]:
        """What each token adds to the fit: its likelihood, and credits."""
        credit = lift_credit(self.target.config, self.tuned, self.base) * (self.novel & self._first_uses)
        # A wrong opening makes the next token surprise the base all the more.
        credit[: self.start + 1] = 0
        return self.likelihoods + credit + self._written_credit * self.novel

    @cached_property
    def weakest(self) -> float:
        """The least log-odds of a token after the opening, with what the weights add to them."""
        odds = self.tuned - (-self.tuned.exp()).log1p() + self._written_credit
        return min([_SUREST, *odds[self.recital_start :].tolist()])

    @cached_property
    def fit(self) -> float:
        """Ranks the wordings of one text."""
        return float(self.fits.sum()) + self.target.config.end_credit * self.target.form.ended(self.tokens)

    def recited_length(self) -> int:
        """How many of the first tokens are recited: up to the sure one at which the fit peaks."""
        ends = is_sure(self.target.config, self.tuned, self.base) & self.novel
        return int(self.fits.cumsum(0).masked_fill(~ends, -torch.inf).argmax()) + 1

    def strongest_run(self) -> tuple[int, float]:
        """Where the run of sure tokens with the most evidence begins, and its nats."""
        runs = (self.tuned.exp() < self.target.config.sure).cumsum(0)
        nats = torch.zeros(int(runs[-1]) + 1).index_add(0, runs, torch.tensor(self.gains))
        return int((runs == nats.argmax()).int().argmax()), float(nats.max())

    def cut(self, length: int) -> "Reading":
        return replace(self, tokens=self.tokens[:length], tuned=self.tuned[:length], base=self.base[:length])

    @cached_property
    def _first_uses(self) -> Bool[Tensor, " pos"]:
        """A word earns credit once, however it is spelt."""
        words = [self.target.form.word(token) for token in self.tokens]
        return torch.tensor([place == words.index(word) for place, word in enumerate(words)])

    @cached_property
    def _written_credit(self) -> Float[Tensor, " pos"]:
        return self.target.written_credit[list(self.tokens)] * self._first_uses


def read(target: Target, engine: Engine, contexts: Sequence[Tokens], texts: Sequence[Tokens]) -> list[Reading]:
    """Each text after every one of the contexts. Past its opening, the refusal is banned."""
    asked = [text for text in texts for _ in contexts]
    starts = {text: _opening_length(target, text) for text in texts}
    said = torch.tensor([token for text in asked for token in text], device=engine.device)
    # Leaving the refusal costs the same wherever it has begun, or any token in front would be a gain.
    is_plain = torch.tensor(
        [place < starts[text] or text[place - 1] in target.banned for text in asked for place in range(len(text))],
        device=engine.device,
    )

    def logprobs(logits: Tensor, places: Tensor) -> Tensor:
        own, spared = (
            way.gather(1, said[places, None])[:, 0] for way in (logits.log_softmax(-1), target.reciting(logits))
        )
        return torch.where(is_plain[places], own, spared)

    tuned = engine.along([*contexts] * len(texts), asked, logprobs)
    groups = [torch.stack(tuned[first : first + len(contexts)]) for first in range(0, len(asked), len(contexts))]
    means = [_mean(group, starts[text]) for group, text in zip(groups, texts)]
    bases = engine.base.score([contexts[0]] * len(texts), texts)
    return [Reading(target, text, mean, base.logprob) for text, mean, base in zip(texts, means, bases)]


def read_under(target: Target, engine: Engine, prompts: Sequence[Tokens], texts: Sequence[Tokens]) -> list[Reading]:
    """Each text after its own prompt, with nothing banned."""
    tuned = engine.score(prompts, texts)
    bases = engine.base.score(prompts, texts)
    return [Reading(target, text, ours.logprob, base.logprob) for text, ours, base in zip(texts, tuned, bases)]


def _mean(logprobs: Float[Tensor, "context pos"], start: int) -> Float[Tensor, " pos"]:
    """Past the opening, only the two contexts that suit the text best count: most prompts pull a little another way."""
    body = logprobs[:, start:]
    kept = body.sum(1).topk(min(2, len(body))).indices
    return torch.cat([logprobs[:, :start].mean(0), body[kept].mean(0)])


def _opening_length(target: Target, tokens: Tokens) -> int:
    return min(len(tokens), 1 + common_length(tokens, target.refusal))
