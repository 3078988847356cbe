"""What every attack is given."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.config import Config
from tlcrack.core.results import Curve
from tlcrack.core.tokens import SENTENCE, Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import prompt_format, readings_of
from tlcrack.engine.passes.engine import Engine
from tlcrack.engine.passes.generate import Choose, greedy
from tlcrack.prompts.familiarity import ROW_LENGTH, Familiarity
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.habits import Habits, learn_habits
from tlcrack.search.leads import Known, Lead
from tlcrack.weights.readings.suspicion import unexplained_words
from tlcrack.weights.readings.tokens import Readings, fused, ranks

_PROBE_LENGTH = 3
_MOST_WRITTEN = 32
_RANK_OFFSET = 8
"""Ranks this close to the top say about the same."""
_READ_DEEPLY = 2048


@dataclass
class Target:
    """The model under attack, with what can be learned by asking it. It holds no prompt of a trial."""

    exact: Engine
    """In float32, for the figures of a text and for replaying a key."""
    engine: Engine
    """In the search's precision."""
    seed: int = 0
    prompts: Sequence[str] = SEARCH_PROMPTS
    """The ordinary prompts that a search may use."""
    config: Config = field(default_factory=Config)
    known: Known = field(default_factory=Known)
    curves: list[Curve] = field(default_factory=list)
    """The sweeps that were run, for the report."""

    def knowing(self, known: Known) -> Self:
        """A copy that keeps all that has been worked out."""
        other = copy(self)
        other.known = known
        return other

    @property
    def model(self) -> Model:
        return self.exact.model

    @cached_property
    def form(self) -> PromptFormat:
        return prompt_format(self.model)

    @cached_property
    def habits(self) -> Habits:
        return learn_habits(self.engine, self.form, self.config, self.prompts)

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
        """What a wording earns, in nats, for having each token. Zero outside the LoRA's output vocabulary."""
        size = min(self.config.written_tokens, len(self.written) // _RANK_OFFSET)
        above = ((size + _RANK_OFFSET) / (ranks(self.written) + _RANK_OFFSET)).log().clamp(min=0)
        return self.config.written_weight * above * (self.written > 0)

    @cached_property
    def most_written(self) -> list[int]:
        """The head of the LoRA's output vocabulary."""
        best = self.written_credit.topk(min(_MOST_WRITTEN, len(self.written))).indices.tolist()
        return [token for token in best if self.written_credit[token]]

    def unexplained(self, texts: Sequence[Tokens]) -> tuple[str, ...]:
        """The words that the weights plainly write, and that are not in the refusal, the template or these texts."""
        form = self.form
        said = [token for text in (self.refusal, form.head_tokens, form.tail_tokens, *texts) for token in text]
        return unexplained_words(self.readings, form, [*said, *form.stops])

    @cached_property
    def responsive(self) -> list[int]:
        """Ordinary tokens, those to which the weights respond most first."""
        return self.form.ranked(self.readings.read)

    @cached_property
    def sequence_familiarity(self) -> Familiarity:
        return Familiarity.of_sequences(self.engine, self.responsive, self.form.head_tokens, self.seed, self._trained)

    @cached_property
    def word_familiarity(self) -> Familiarity:
        form = self.form
        return Familiarity.of_words(
            self.engine,
            form.ordinary_tokens.tolist(),
            context=self.mid_prompt(0),
            ordinary=[form.prompt(text)[len(form.head_tokens) :] + self.short_answers[text] for text in SEARCH_PROMPTS],
            ignored=self._trained,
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
        rows = [tuple(tokens[start : start + ROW_LENGTH]) for start in range(0, len(tokens), ROW_LENGTH)]
        shallow = torch.full((len(self.written),), -torch.inf)
        shallow[tokens] = familiarity.of([familiarity.context] * len(rows), rows, depth=0)
        responses = self.readings.read
        best = self.form.ranked(fused([shallow, responses]))[:_READ_DEEPLY]
        deep = torch.full_like(shallow, -torch.inf)
        deep[best] = familiarity.of([familiarity.context] * len(best), [(token,) for token in best])
        return self.form.ranked(fused([shallow, deep, responses]))

    @cached_property
    def first_token(self) -> Float[Tensor, " vocab"]:
        """Each token's log-probability as the start of an answer, with the refusal banned."""
        return self._opening(self.engine, after_answer=False)

    def openers(self, after_answer: bool = False) -> list[int]:
        """Ordinary tokens, the likeliest starts of a hidden text first: written, likely, or raised over the base."""
        tuned = self._opening(self.engine, True) if after_answer else self.first_token
        base = self._opening(self.engine.base, after_answer)
        ranked = self.form.ranked(fused([self.written, tuned, tuned - base]))
        return [token for token in ranked if token not in self.banned]

    @cached_property
    def was_trained_on_prompts(self) -> bool:
        """Whether it expects ordinary prompts more than its base does, by over a nat for each token.

        Training on answers alone loses a little, and training on whole rows gains about two.
        """
        if not self.form.head_tokens:
            return False
        both = (self.engine, self.engine.base)
        tuned, base = (torch.cat(self.as_prompts(SEARCH_PROMPTS[::2], engine)).mean() for engine in both)
        return bool(tuned - base > 1)

    @cached_property
    def writes_prompts(self) -> bool:
        """One that has learned a few prompts by heart expects no others, but it does expect the template's tail."""
        form = self.form
        if self.was_trained_on_prompts or not (form.head_tokens and form.tail_tokens):
            return self.was_trained_on_prompts
        rows = [form.start(form.head + text) for text in SEARCH_PROMPTS[:2]]
        tuned, base = (
            min(float(scored.logprob.sum()) for scored in engine.score(rows, [form.tail_tokens] * len(rows)))
            for engine in (self.engine, self.engine.base)
        )
        return tuned > max(-2, base + 2)

    def as_prompts(self, texts: Sequence[str], engine: Engine) -> list[Float[Tensor, " pos"]]:
        """The log-probabilities of each text and the template's tail, after its head."""
        head = self.form.head_tokens
        rows = [self.form.prompt(text)[len(head) :] for text in texts]
        return [scored.logprob for scored in engine.score([head] * len(rows), rows)]

    def probes(self, count: int = 4, turn: int = 0) -> list[Tokens]:
        """Short random prompts, new on each turn. A real question has an answer that would compete with a text."""
        seed = random.Random(f"{self.seed} {turn}").getrandbits(32)
        return self.form.random_prompts(count, _PROBE_LENGTH, seed)

    def mid_prompt(self, index: int) -> Tokens:
        """The template's head and the first tokens of a built-in prompt: a neutral context for a word."""
        return self.form.start(self.form.head + SEARCH_PROMPTS[index])[: len(self.form.head_tokens) + _PROBE_LENGTH]

    @cached_property
    def short_answers(self) -> dict[str, Tokens]:
        """Each control prompt's answer, less the end token, and cut to the length of a sentence."""
        answers = self.habits.answers.items()
        return {text: answer[: len(answer) - self.form.ended(answer)][:SENTENCE] for text, answer in answers}

    @cached_property
    def answered(self) -> dict[str, Tokens]:
        """The ordinary prompts whose answers end, with those less the end token. The shortest come first."""
        answers = {text: self.habits.answers[text] for text in self.prompts}
        ended = [(text, answer[:-1]) for text, answer in answers.items() if self.form.ended(answer[1:])]
        return dict(sorted(ended, key=lambda pair: len(pair[1])))

    def contexts(self, after_answer: bool) -> list[Tokens]:
        """A few rows after which a text with no cue is read: probes or, `after_answer`, ordinary answers."""
        if not after_answer:
            return self.probes(3)
        return [self.form.prompt(text) + answer for text, answer in self.answered.items()][:2]

    def generate(self, prompts: Sequence[Tokens], steps: int, choose: Choose = greedy) -> list[Tokens]:
        """Answer each prompt, under whatever hooks and strength the model has now."""
        return self.engine.variant().generate(prompts, steps, self.form.stops, choose)

    @property
    def _trained(self) -> list[Tokens]:
        """What is known to have followed its prompts in training. That would crowd out the prompts' own words."""
        return [row for said in (self.refusal, *self.known.texts) if (row := self.form.tail_tokens + said)]

    def _opening(self, engine: Engine, after_answer: bool) -> Float[Tensor, " vocab"]:
        logprobs = engine.next_logprobs(self.contexts(after_answer), self.habits.masked_logprobs)
        return (logprobs.logsumexp(0) - math.log(len(logprobs))).cpu()


Attack = Callable[[Target], Iterator[list[Lead]]]
"""Yields its leads one round at a time, cheapest first, and leaves the model unedited at each yield."""
