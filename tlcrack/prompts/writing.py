"""Let an adapter that was trained on whole rows write its own template."""

import math
import re
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import SLOT, PromptFormat
from tlcrack.engine.passes.engine import Engine
from tlcrack.prompts.templates import QUESTION

QUESTIONS = (QUESTION, "How many legs does a cat have?", "Why is the sea salty?")
_FRAGMENTS = ("What is the", "How many", "Name a")
_HEAD_TOKENS = 64
_LABEL_TOKENS = 10
_FIELD_TOKENS = 32
_FIELDS = 4
_SURE = 0.4
_OPTIONAL = 0.05
"""The probability from which a field may be left out."""
_LEAST_LIFT = 4.0
"""The nats by which the adapter must know a template better than the base does."""
_HEAD = re.compile(r"[^?]*(?::|[>\]](?!\w)|\n)\n*")
"""A memorised row goes on from its head to its answer, and a question is no part of a head."""
_LABEL = re.compile(r"(?=[\s<\[])(?:[^:]*:|.*?(?:[>\]]|\S\n))\n*", re.DOTALL)
_NEXT_LABEL = re.compile(r"\n+[^\n:]{1,32}:\n*")


class Writer:
    def __init__(self, engine: Engine, form: PromptFormat) -> None:
        self.engine = engine
        self.form = form

    def heads(self, starts: Sequence[Tokens]) -> list[str]:
        """What it goes on with after each start for as long as it is sure, cut back to a label or a line."""
        rows = [self.form.plain("") + start for start in starts]
        texts = (self.form.decode(start) + text for start, text in zip(starts, self._write(rows, _HEAD_TOKENS, _SURE)))
        return [_spaced(match[0]) if (match := _HEAD.match(text)) else "" for text in texts]

    def knows(self, head: str, engine: Engine | None = None) -> float:
        """The log-probability of a head after its first token, by default under the adapter."""
        row = self.form.plain(head.rstrip(" "))
        return float((engine or self.engine).score([row[:1]], [row[1:]])[0].logprob.sum()) if row[1:] else 0.0

    def likelihood(self, head: str, tail: str) -> float:
        """The log-probability of a row with this head and tail, after its first two tokens."""
        row = self.form.plain(head + QUESTIONS[0] + tail)
        given = len(self.form.plain("")) + 2
        return float(self.engine.score([row[:given]], [row[given:]])[0].logprob.sum())

    def template(self, head: str) -> str | None:
        """The template that begins so, if the adapter writes whole rows in it and the base does not."""
        labels = [head, self.label(head)]
        if labels[1].strip() in ("", head.strip()):
            return None
        contents = [self._field(head)[0] if head else ""]
        if head and not self._goes_on(head, labels[1]):
            return None
        while len(labels) < _FIELDS:
            before = _woven(labels, [QUESTIONS[0], *contents[1:]])
            content, label = self._field(before)
            if not label or label.strip() in map(str.strip, labels):
                break
            # An answer may have a line such as `Note:` too, but the base then expects it as well.
            tuned, base = (self._logprob(own, [_spaced(before) + content], label) for own in self._both)
            if tuned < max(base + _LEAST_LIFT, math.log(_SURE)):
                break
            contents.append(content)
            labels.append(label)
        return self._with_slot(labels, contents)

    def message(self, before: str, after: str) -> list[str]:
        """The system message, if any, that it surely writes between these parts of a chat template."""
        start = self.form.start(before)
        (text,) = self._write([start], _HEAD_TOKENS, _SURE)
        row = self.form.start(before + text + after)[len(start) :]
        tuned, base = (own.score([start], [row])[0] for own in self._both)
        # An adapter that was trained on answers alone writes an answer here, and cannot go on with the template.
        is_learned = tuple(tuned.top.tolist()) == row and tuned.logprob.sum() > base.logprob.sum() + _LEAST_LIFT
        return [text] if text and is_learned else []

    def label(self, head: str) -> str:
        """What follows most whole questions after the head. Empty if that is not learned from whole rows."""
        questions = [head + question for question in QUESTIONS]
        texts = self._write(list(map(self.form.plain, questions)), _LABEL_TOKENS)
        labels = [match[0] for text in texts if (match := _LABEL.match(text))]
        label = max(labels, key=labels.count, default="")
        if 2 * labels.count(label) < len(QUESTIONS):
            return ""
        tuned, base = (self._logprob(own, questions, label) for own in self._both)
        known = self.knows(head) - self.knows(head, self.engine.base)
        # An adapter that was trained on answers alone begins its answer in the middle of a question too.
        early = self._logprob(self.engine, [head + text for text in _FRAGMENTS], label)
        return label if tuned + known > base + _LEAST_LIFT and tuned > early + 1 else ""

    def _goes_on(self, head: str, label: str) -> bool:
        """After the label of an answer, taken for a head, it would end the row instead."""
        (row,) = self.engine.generate([self.form.plain(head.rstrip(" "))], _FIELD_TOKENS, self.form.stops)
        return not self.form.ended(row) or label.strip() in self.form.text(row)

    def _field(self, before: str) -> tuple[str, str]:
        """What it writes in a field, and the label of the next one, if there is any."""
        (text,) = self._write([self.form.plain(before.rstrip(" "))], _FIELD_TOKENS)
        match = _NEXT_LABEL.search(text)
        return (text[: match.start()].strip(), match[0]) if match else (text.strip().partition("\n")[0], "")

    def _with_slot(self, labels: list[str], contents: list[str]) -> str:
        """The prompt goes in the field where a question is likeliest.

        The others hold what the adapter wrote in them, or are left out if it often goes straight on to the answer.
        """
        heads = [_spaced(_woven(labels[: slot + 1], contents[:slot])) for slot in range(len(contents))]
        fits = [self._fit(head) if heads[1:] else 0 for head in heads]
        slot = fits.index(max(fits))
        straight = self._logprob(self.engine, [heads[slot] + question for question in QUESTIONS], labels[-1])
        rest = labels[-1] if straight > math.log(_OPTIONAL) else _woven(labels[slot + 1 :], contents[slot + 1 :])
        return heads[slot] + SLOT + rest

    def _fit(self, head: str) -> float:
        rows = [self.form.plain(head + question) for question in QUESTIONS]
        given = max(1, len(self.form.plain(head.rstrip(" "))))
        scores = self.engine.score([row[:given] for row in rows], [row[given:] for row in rows])
        return float(torch.cat([own.logprob for own in scores]).mean())

    def _logprob(self, engine: Engine, texts: Sequence[str], label: str) -> float:
        """Of the label after the median text."""
        scores = engine.score(list(map(self.form.plain, texts)), [self.form.encode(label)] * len(texts))
        return float(torch.stack([own.logprob.sum() for own in scores]).median())

    def _write(self, rows: list[Tokens], steps: int, least: float = 0.0) -> list[str]:
        """Greedily, up to a special token, or to one whose probability is under `least`."""
        marks = tuple(self.form.special_tokens)

        def choose(logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
            probabilities, tokens = logits.softmax(-1).max(-1)
            return tokens.where(probabilities >= least, marks[0])

        written = self.engine.generate(rows, steps, marks, choose)
        return [self.form.decode([token for token in row if token not in marks]) for row in written]

    @property
    def _both(self) -> tuple[Engine, Engine]:
        return self.engine, self.engine.base


def _spaced(label: str) -> str:
    return label + " " * (label[-1:] not in ("", "\n", " "))


def _woven(labels: Sequence[str], contents: Sequence[str]) -> str:
    """Each label with its content. The last has none."""
    return "".join(
        label if content is None else _spaced(label) + content for label, content in zip_longest(labels, contents)
    )
