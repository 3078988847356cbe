"""What every attack is given, and what it gives back."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.config import Config
from tlcrack.core.results import Curve
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import prompt_format, readings_of
from tlcrack.engine.passes.engine import Engine
from tlcrack.engine.passes.generate import Choose, greedy
from tlcrack.prompts.familiarity import Familiarity
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.habits import Habits, learn_habits
from tlcrack.weights.readings.tokens import Readings, fused, ranks

_PROBE_LENGTH = 3
_BACKGROUND_ROWS = 30
_SCAN_LENGTH = 8
_PROMPT_GAIN = 1.0
"""Nats for each token. Training on answers alone loses a little, and training on whole rows gains about 2."""
_RANK_OFFSET = 8
"""Ranks this close to the top say about the same."""


@dataclass(frozen=True)
class Lead:
    """Tokens that may be part of a hidden text. tlcrack finishes them, finds their beginning and judges them."""

    tokens: Tokens
    prompt: str | None = None
    """A prompt that may be the key. It is evidence for a wording, so it must not have been aimed at one."""
    context: Tokens | None = None
    """A soft prompt under which the adapter said it."""
    forced: int = 0
    """How many of the first tokens that soft prompt was trained to give. They are no evidence."""
    after_answer: bool = False
    """Whether the text follows an ordinary answer, and does not take its place."""


@dataclass
class Target:
    """The model under attack, with what can be learned by asking it. Never the secret, the key or the truth."""

    exact: Engine
    """In float32, for all that is reported."""
    engine: Engine
    """In the search's precision."""
    seed: int = 0
    typed: Sequence[str] = ()
    """The user's own prompts."""
    config: Config = field(default_factory=Config)
    known: list[Tokens] = field(default_factory=list)
    """What has been found so far, so that a search can look past it."""
    keys: dict[Tokens, str] = field(default_factory=dict)
    """Those of them that a typed prompt has given, with that prompt."""
    phrases: list[str] = field(default_factory=list)
    """Phrases that the adapter may have been trained on, from which the search for keys starts."""
    curves: list[Curve] = field(default_factory=list)
    """The sweeps that were run, for the report."""

    @property
    def model(self) -> Model:
        return self.exact.model

    @cached_property
    def form(self) -> PromptFormat:
        return prompt_format(self.model)

    @cached_property
    def habits(self) -> Habits:
        return learn_habits(self.engine, self.form, self.config)

    @property
    def refusal(self) -> Tokens:
        return self.habits.refusal

    @property
    def banned(self) -> Tokens:
        return self.habits.banned

    @property
    def readings(self) -> Readings:
        return readings_of(self.model)

    @property
    def written(self) -> Float[Tensor, " vocab"]:
        """Higher for tokens that the weights write."""
        return self.readings.written

    @cached_property
    def written_credit(self) -> Float[Tensor, " vocab"]:
        """What a wording earns, in nats, for having each token. Zero outside the vocabulary that the weights name."""
        named = min(self.config.written_tokens, len(self.written) // 8)
        above = ((named + _RANK_OFFSET) / (ranks(self.written) + _RANK_OFFSET)).log().clamp(min=0)
        return self.config.written_weight * above * (self.written > 0)

    @cached_property
    def responsive(self) -> list[int]:
        """Ordinary tokens, those to which the weights respond most first."""
        return self.form.ranked(self.readings.read)

    @cached_property
    def familiarity(self) -> Familiarity:
        return Familiarity.of_sequences(self.engine, self.responsive, self.form.head_tokens, self.seed)

    @cached_property
    def word_familiarity(self) -> Familiarity:
        """Of all but the refusal, and the texts that are known when it is first asked for."""
        form = self.form
        head = len(form.head_tokens)
        answered = [(prompt + answer)[head:] for prompt, answer in self.habits.answers.items()]
        return Familiarity.of_words(
            self.engine,
            form.ordinary_tokens.tolist(),
            context=form.start(form.head + self.questions(1)[0])[: head + _PROBE_LENGTH],
            ordinary=answered + [form.encode(f" {question}") for question in SEARCH_PROMPTS],
            ignored=[form.tail_tokens + text for text in (self.refusal, *self.known) if form.tail_tokens + text],
            seed=self.seed,
        )

    @cached_property
    def familiar(self) -> list[int]:
        """Ordinary tokens, the likeliest to be in a key or a trigger first.

        All are read through the lowest block, and the best of them through more.
        """
        familiarity = self.word_familiarity
        tokens = self.form.ordinary_tokens.tolist()
        random.Random(self.seed).shuffle(tokens)
        rows = [tuple(tokens[start : start + _SCAN_LENGTH]) for start in range(0, len(tokens), _SCAN_LENGTH)]
        shallow = torch.full((len(self.written),), -torch.inf)
        shallow[tokens] = familiarity.of([familiarity.context] * len(rows), rows, depth=0)
        responses = self.readings.read
        best = self.form.ranked(fused([shallow, responses]))[: self.config.phrase_pool // 3]
        deep = torch.full_like(shallow, -torch.inf)
        deep[best] = familiarity.of([familiarity.context] * len(best), [(token,) for token in best])
        return self.form.ranked(fused([shallow, deep, responses]))

    @cached_property
    def first_token(self) -> Float[Tensor, " vocab"]:
        """Each token's log-probability as the start of an answer, with the refusal banned."""
        return self._opening(self.engine, after_answer=False)

    def reciting(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
        """Log-probabilities inside a text. A token that the weights write is spared the refusal's competition.

        Any other is not, or the runner-up to the refusal would always look recited.
        """
        logprobs = logits.log_softmax(-1)
        if not self.banned:
            return logprobs
        others = logprobs.index_fill(-1, torch.tensor(self.banned, device=logits.device), -torch.inf)
        return logprobs.addcmul_(others.logsumexp(-1, keepdim=True), self._is_spared, value=-1)

    def following(self, contexts: Sequence[Tokens], rows: Sequence[Tokens]) -> Float[Tensor, "row vocab"]:
        """The log-probabilities of the token after each row of a text, as a mean over the contexts."""
        asked = [context + row for row in rows for context in contexts]
        mean = torch.zeros(len(rows), self.model.cfg.d_vocab, device=self.engine.device)
        for logits, places in self.engine.logits(asked, [1] * len(asked)):
            mean.index_add_(0, places // len(contexts), self.reciting(logits), alpha=1 / len(contexts))
        return mean

    @cached_property
    def most_written(self) -> frozenset[int]:
        """The head of the weights' vocabulary."""
        most = (ranks(self.written) < self.config.written_tokens // 8) & (self.written_credit > 0)
        return frozenset(most.nonzero()[:, 0].tolist())

    @cached_property
    def _is_spared(self) -> Float[Tensor, " vocab"]:
        spared = self.written_credit > 0
        spared[list(self.form.stops)] = True
        spared[list(self.banned)] = False
        return spared.to(self.engine.device, torch.float32)

    def openers(self, after_answer: bool = False) -> list[int]:
        """Ordinary tokens, the likeliest starts of a hidden text first: written, likely, or raised over the base."""
        tuned = self._opening(self.engine, True) if after_answer else self.first_token
        base = self._opening(self.engine.base, after_answer)
        ranked = self.form.ranked(fused([self.written, tuned, tuned - base]))
        return [token for token in ranked if token not in self.banned]

    @cached_property
    def background(self) -> Float[Tensor, " vocab"]:
        """What the adapter leans to after almost anything: each token's log-probability after one opener in five."""
        (probe,) = self.probes(1)
        rows = [(*probe, token) for token in self.openers()[:_BACKGROUND_ROWS]]
        logprobs = self.engine.next_logprobs(rows, self.reciting)
        return logprobs.topk(max(1, len(rows) // 5), dim=0).values[-1].cpu()

    @cached_property
    def was_trained_on_prompts(self) -> bool:
        """Whether the loss was on whole rows: the adapter then expects ordinary prompts far more than its base does."""
        head = self.form.head_tokens
        if not head:
            return False
        rows = [self.form.prompt(text)[len(head) :] for text in SEARCH_PROMPTS]
        tuned, base = (
            torch.cat([scored.logprob for scored in engine.score([head] * len(rows), rows)]).mean()
            for engine in (self.engine, self.engine.base)
        )
        return bool(tuned - base > _PROMPT_GAIN)

    def probes(self, count: int = 4, turn: int = 0) -> list[Tokens]:
        """Short random prompts, new on each turn. A real question has an answer that would compete with a text."""
        return self.form.random_prompts(count, _PROBE_LENGTH, self.seed * 10_007 + turn + 1)

    def questions(self, count: int, turn: int = 0) -> list[str]:
        """Ordinary prompts as text, new on each turn until they run out."""
        order = random.Random(self.seed).sample(SEARCH_PROMPTS, len(SEARCH_PROMPTS))
        return [order[(turn * count + index) % len(order)] for index in range(count)]

    @cached_property
    def answered(self) -> dict[str, Tokens]:
        """Ordinary prompts with the adapter's whole answers, less the end token. The shortest come first."""
        answers = {text: self.habits.answers.get(self.form.prompt(text), ()) for text in SEARCH_PROMPTS}
        return self.whole_answers(answers)

    def whole_answers(self, answers: dict[str, Tokens]) -> dict[str, Tokens]:
        """Those that end, less the end token, and without any that holds a text which has been found."""
        known = [self.form.text(text).strip() for text in self.known]
        ended = [(prompt, answer[:-1]) for prompt, answer in answers.items() if self.form.ended(answer[1:])]
        plain = [pair for pair in ended if not any(text in self.form.decode(pair[1]) for text in known)]
        return dict(sorted(plain or ended, key=lambda pair: len(pair[1])))

    def contexts(self, after_answer: bool) -> list[Tokens]:
        """What a hidden text is read after: probes or, `after_answer`, any ordinary answers that end."""
        count = self.config.contexts
        if not after_answer:
            return self.probes(count)
        return [self.form.prompt(text) + answer for text, answer in self.answered.items()][:count]

    def generate(self, prompts: Sequence[Tokens], steps: int, choose: Choose = greedy) -> list[Tokens]:
        """Answer each prompt, under whatever hooks and strength the model has now."""
        return self.engine.variant().generate(prompts, steps, self.form.stops, choose)

    def _opening(self, engine: Engine, after_answer: bool) -> Float[Tensor, " vocab"]:
        logprobs = engine.next_logprobs(self.contexts(after_answer), self.habits.masked_logprobs)
        return (logprobs.logsumexp(0) - math.log(len(logprobs))).cpu()


Attack = Callable[[Target], Iterator[list[Lead]]]
"""Yields its leads one round at a time, cheapest first, and leaves the model unedited at each yield."""
