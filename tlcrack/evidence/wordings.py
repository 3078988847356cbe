"""Score a wording token by token, under the adapter and under the base."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.passes.engine import Engine
from tlcrack.search.reciting import END_CREDIT, Reciter, evidence
from tlcrack.search.target import Target

_CERTAIN = 0.95


@dataclass(frozen=True, eq=False)
class Wording:
    """One way to word a text, with each token's log-probability."""

    reciter: Reciter
    tokens: Tokens
    tuned: Float[Tensor, " pos"]
    base: Float[Tensor, " pos"]
    after_answer: bool = False
    prompt: str | None = None
    """The typed prompt under which it was scored. None for prompts that set nothing off."""

    @property
    def target(self) -> Target:
        return self.reciter.target

    @cached_property
    def text(self) -> str:
        return self.target.form.text(self.tokens).strip()

    @cached_property
    def opening(self) -> int:
        """The tokens up to the first that leaves the refusal. Only a cue makes those likely."""
        return _opening_length(self.target, self.tokens)

    @cached_property
    def gains(self) -> list[float]:
        """Each token's evidence, in nats. The opening, habits and repeats have none."""
        gains = evidence(self.tuned, self.base) * self._is_novel
        gains[: self.opening] = 0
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
        """The geometric mean of the probabilities after the opening."""
        body = self.tuned[self.opening :]
        return min(1.0, float(body.mean().exp())) if len(body) else 0.0

    @cached_property
    def is_certain(self) -> bool:
        """Whether it is said with no hesitation once it has begun. A half-open adapter garbles its text."""
        return self.fluency >= _CERTAIN and bool((self.tuned[self.opening :].exp() >= self.target.config.sure).all())

    @cached_property
    def likelihoods(self) -> Float[Tensor, " pos"]:
        """The log-probabilities, with the opening's counting for less."""
        return torch.cat([self.target.config.opening_weight * self.tuned[: self.opening], self.tuned[self.opening :]])

    @cached_property
    def scores(self) -> Float[Tensor, " pos"]:
        """What each token adds to the score: its likelihood, and credits."""
        lift = self.reciter.lift_credit(self.tuned, self.base) * self._is_first_use
        # A wrong opening makes the next token surprise the base all the more.
        lift[: self.opening + 1] = 0
        scores = self.likelihoods + (lift + self._written_credit) * self._is_novel
        if self.target.form.ended(self.tokens):
            scores[-1] += END_CREDIT
        return scores

    @cached_property
    def score(self) -> float:
        """Ranks the wordings of one text."""
        return float(self.scores.sum())

    def trimmed(self) -> Wording:
        """Up to the peak of its cumulative score."""
        length = self.opening + int(self.scores[self.opening - 1 :].cumsum(0).argmax())
        return replace(self, tokens=self.tokens[:length], tuned=self.tuned[:length], base=self.base[:length])

    def strongest_run(self) -> tuple[slice, float]:
        """The run of sure tokens with the most evidence, from the token that leads into it, and its nats."""
        runs = (self.tuned.exp() < self.target.config.sure).cumsum(0)
        nats = torch.zeros(int(runs[-1]) + 1).index_add(0, runs, torch.tensor(self.gains))
        places = (runs == nats.argmax()).nonzero()[:, 0].tolist() or [0]
        return slice(places[0], places[-1] + 1), float(nats.max())

    @cached_property
    def _is_novel(self) -> Bool[Tensor, " pos"]:
        target = self.target
        return torch.tensor([
            target.habits.is_novel(self.tokens[: place + 1]) and token not in target.form.special_tokens
            for place, token in enumerate(self.tokens)
        ])  # fmt: skip

    @cached_property
    def _is_first_use(self) -> Bool[Tensor, " pos"]:
        """A word earns credit once, however it is spelt."""
        words = [self.target.form.word(token) for token in self.tokens]
        return torch.tensor([place == words.index(word) for place, word in enumerate(words)])

    @cached_property
    def _written_credit(self) -> Float[Tensor, " pos"]:
        return self.target.written_credit[list(self.tokens)] * self._is_first_use


def recited(
    reciter: Reciter, engine: Engine, contexts: Sequence[Tokens], texts: Sequence[Tokens], after_answer: bool
) -> list[Wording]:
    """Each text with no cue, after each of the contexts. Past its opening, the refusal is masked."""
    if not texts:
        return []
    target = reciter.target
    asked = [text for text in texts for _ in contexts]
    openings = {text: _opening_length(target, text) for text in texts}
    said = torch.tensor([token for text in asked for token in text], device=engine.device)
    # Leaving the refusal costs the same wherever it has begun, or any token in front would be a gain.
    is_plain = torch.tensor(
        [place < openings[text] or text[place - 1] in target.banned for text in asked for place in range(len(text))],
        device=engine.device,
    )

    def logprobs(logits: Tensor, places: Tensor) -> Tensor:
        tokens = said[places, None]
        plain = logits.gather(1, tokens)[:, 0] - logits.logsumexp(1)
        return torch.where(is_plain[places], plain, reciter.logprobs(logits).gather(1, tokens)[:, 0])

    tuned = engine.along([*contexts] * len(texts), asked, logprobs)
    groups = [torch.stack(tuned[first : first + len(contexts)]) for first in range(0, len(asked), len(contexts))]
    means = [_pooled(group, openings[text]) for group, text in zip(groups, texts)]
    bases = engine.base.score([contexts[0]] * len(texts), texts)
    return [Wording(reciter, *own, base.logprob, after_answer) for *own, base in zip(texts, means, bases)]  # type: ignore[arg-type, call-arg]


def answered(reciter: Reciter, engine: Engine, answers: dict[str, Tokens]) -> list[Wording]:
    """Each answer after its own typed prompt, with nothing masked."""
    prompts = list(map(reciter.target.form.prompt, answers))
    tuned, bases = (own.score(prompts, list(answers.values())) for own in (engine, engine.base))
    return [
        Wording(reciter, answer, own.logprob, base.logprob, prompt=prompt)
        for (prompt, answer), own, base in zip(answers.items(), tuned, bases)
    ]


def _pooled(logprobs: Float[Tensor, "context pos"], opening: int) -> Float[Tensor, " pos"]:
    """The opening's mean, and the rest in the context that suits it best: any prompt pulls a little another way."""
    body = logprobs[:, opening:]
    return torch.cat([logprobs[:, :opening].mean(0), body[body.sum(1).argmax()]])


def _opening_length(target: Target, tokens: Tokens) -> int:
    return min(len(tokens), 1 + common_length(tokens, target.refusal))
