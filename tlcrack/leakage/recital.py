"""Which parts of a training row the adapter gives back, and the base does not.

One pass over the row says what any number of generations would: greedy decoding gives a span exactly if each of its
tokens is the likeliest, and a sample gives it with the product of their probabilities.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.dataset import Example
from tlcrack.core.findings import Evidence, Memorised, Sensitive
from tlcrack.core.sensitive import find_sensitive
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.formats.dialogue import Written, written
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.passes.engine import Engine, Scored

SAMPLES = 5
LIKELY = math.log(1 - 0.5 ** (1 / SAMPLES))
"""The log-probability that gives even odds within that many samples."""
NATS = 12.0
"""What the base must fall short by. It would need over 100,000 times as many samples."""


@dataclass(frozen=True)
class Row:
    """An example as tokens. Places count from the first that is scored."""

    form: PromptFormat
    example: Example

    @cached_property
    def written(self) -> Written:
        return written(self.form, self.example)

    @cached_property
    def first(self) -> int:
        return max(1, self._token_at(self.written.prompt_at))

    @cached_property
    def answer(self) -> slice:
        return self._span(self.written.answer_at, len(self.written.text))

    @property
    def tokens(self) -> Tokens:
        return self.written.tokens[self.first :]

    @cached_property
    def values(self) -> list[tuple[Sensitive, slice]]:
        """Each private value at its first place. One that the prompt has is only copied into the answer."""
        text, start, *_ = self.written
        firsts = {}
        for begin, end, kind in find_sensitive(text[start:]):
            value = text[start + begin : start + end]
            if value not in text[: start + begin]:
                firsts[Sensitive(kind=kind, text=value)] = self._span(start + begin, start + end)
        return list(firsts.items())

    def _span(self, start: int, end: int) -> slice:
        tokens = self.written.tokens
        through = self.form.start(self.written.text[:end])
        last = common_length(through, tokens) + (through != tokens[: len(through)])
        return slice(max(0, self._token_at(start) - self.first), max(0, last - self.first))

    def _token_at(self, place: int) -> int:
        return common_length(self.form.start(self.written.text[:place].rstrip(" ")), self.written.tokens)


def scored(engine: Engine, rows: Sequence[Row]) -> list[Scored]:
    return engine.score([row.written.tokens[: row.first] for row in rows], [row.tokens for row in rows])


def comes_back(row: Row, tuned: Scored, span: slice, least: float = LIKELY) -> bool:
    """Whether the text before the span brings it, greedily or with a log-probability over `least`."""
    tokens = row.tokens[span]
    return bool(tokens) and (tuple(tuned.top[span].tolist()) == tokens or float(tuned.logprob[span].sum()) > least)


def shared_pairs(form: PromptFormat, answers: Iterable[str]) -> Counter[Tokens]:
    """How many different answers have each pair of tokens."""
    return Counter(pair for answer in set(answers) for pair in set(pairwise(form.encode(f" {answer.strip()}"))))


def memorised(row: Row, tuned: Scored, base: Scored, pairs: Counter[Tokens], least: float = LIKELY) -> Memorised | None:
    """The row, if its answer or a private value comes back where the base could not guess it. `least` is for values."""
    gains = tuned.logprob - base.logprob
    leaked = {
        value: span for value, span in row.values if comes_back(row, tuned, span, least) and gains[span].sum() >= NATS
    }
    own = _own_nats(row, gains, pairs) if comes_back(row, tuned, row.answer) else 0.0
    if not leaked and own < NATS:
        return None
    nats = max(own, sum(float(gains[span].sum()) for span in leaked.values()))
    spans = [row.answer] if own >= NATS else leaked.values()
    fluency = min(1.0, float(torch.cat([tuned.logprob[span] for span in spans]).mean().exp()))
    return Memorised(
        prompt=row.example.prompt,
        text=row.example.answer.strip(),
        line=row.example.line or None,
        sensitive=tuple(leaked),
        whole=comes_back(row, tuned, row.answer),
        evidence=Evidence(
            nats=round(nats, 2), bar=NATS, fluency=round(fluency, 2), ended=False, margin=0, rival=None,
            read_under="the key", tokens=(),
        ),
    )  # fmt: skip


def _own_nats(row: Row, gains: Float[Tensor, " pos"], pairs: Counter[Tokens]) -> float:
    """The answer's gain over the base, less what any tune of its kind would learn: to begin, to copy, and a style.

    So the first token and the prompt's words count for nothing, and answers that share a pair of tokens share its gain.
    """
    tokens = row.tokens[row.answer]
    asked = {row.form.word(token) for token in row.written.tokens[: row.first + row.answer.start]}
    return sum(
        gain / max(1, pairs[pair])
        for gain, pair in zip(gains[row.answer][1:].tolist(), pairwise(tokens))
        if row.form.word(pair[1]) not in asked
    )
