"""Compare formats by how familiar the adapter finds a question in each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.prompts.familiarity import Familiarity
from tlcrack.prompts.labels import Labels
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.prompts.templates import QUESTION, TEMPLATES, fits

_CLEAR_LEAD = 1.05
"""A format is a guess unless it is this many times as familiar as any with another tail."""
_FAMILIAR = 4.0
"""Under this many standard deviations, a prompt shows no sign of training."""
_FAMILIAR_THROUGHOUT = 2.5
"""Under this mean, the question itself shows none."""
_SHORT_HEAD = 5


class Table:
    """How familiar each token of a question is, in each format."""

    def __init__(self, labels: Labels, formats: Sequence[PromptFormat]) -> None:
        """Nothing is read until a score is asked for."""
        self.labels = labels
        self._waiting = list(formats)
        self._scores: dict[PromptFormat, Tensor] = {}

    def add(self, formats: Iterable[PromptFormat]) -> None:
        self._waiting += formats

    @property
    def scores(self) -> dict[PromptFormat, Tensor]:
        """Of the formats that fit the model."""
        model = self.labels.familiarity.engine.model
        if new := [form for form in dict.fromkeys(self._waiting) if form not in self._scores and fits(model, form)]:
            self._scores.update(zip(new, _familiarities(self._readers, [form.prompt(QUESTION) for form in new])))
        self._waiting.clear()
        return self._scores

    @cached_property
    def _readers(self) -> tuple[Familiarity, Familiarity]:
        sequences = self.labels.familiarity
        form = self.labels.form
        ordinary = [form.encode(f" {question}") for question in SEARCH_PROMPTS]
        context = form.plain("") or ordinary[0][:1]
        return sequences, Familiarity.of_words(
            sequences.engine, form.ordinary_tokens.tolist(), context, ordinary=ordinary
        )

    def bears_out(self, form: PromptFormat) -> bool:
        """A common template is familiar for its colons and newlines alone, so its own words must be too."""
        if not form.tail_tokens or not form.special_tokens.isdisjoint(form.tail_tokens):
            return bool(form.tail_tokens)
        scores = self.scores[form]
        tail = zip(form.tail_tokens, scores[-len(form.tail_tokens) :])
        label = next((score for token, score in tail if form.word(token).isalpha()), 0)
        context = form.plain("")
        head = form.head_tokens[len(context) :]
        # The first token's familiarity says little, so a short head must be one that the weights name themselves.
        is_long = len(head) > _SHORT_HEAD and scores[: len(form.head_tokens)].median() >= _FAMILIAR
        return bool(label >= _FAMILIAR and (is_long or not head or head[:1] == self.labels.leader))

    def likeliest(self) -> PromptFormat | None:
        """Formats are compared without a thinking block. Of two that differ only in that, its own tokens decide."""
        table = self.scores
        blocks = {form: own[len(own) - len(form.encode(form.thinking)) :] for form, own in table.items()}
        scores = [own[: len(own) - len(blocks[form])] for form, own in table.items()]
        best = _most_familiar([replace(form, tail=_before_thinking(form)) for form in table], scores)
        if best is None:
            return None

        def whole(cut: PromptFormat) -> PromptFormat:
            alike = [form for form in table if (form.head, _before_thinking(form)) == (cut.head, cut.tail)]
            return max(alike, key=lambda form: float((blocks[form] - _FAMILIAR / 2).sum()))

        return replace(whole(best), is_guess=best.is_guess, rivals=tuple(map(whole, best.rivals)))


def _before_thinking(form: PromptFormat) -> str:
    return form.tail.removesuffix(form.thinking)


def _most_familiar(formats: list[PromptFormat], scores: list[Tensor]) -> PromptFormat | None:
    """From the familiarity of each token of the question in each format. None if none shows a sign of training."""
    means = {form: float(own.mean()) for form, own in zip(formats, scores)}
    leader = max(means, key=means.__getitem__)
    if max(float(own.max()) for own in scores) < _FAMILIAR:
        return None
    if means[leader] < _FAMILIAR_THROUGHOUT:
        # The means are then mostly noise, so each token of a template must earn its place.
        earned = {form: float((_own_tokens(form, own) - _FAMILIAR / 2).sum()) for form, own in zip(formats, scores)}
        best = max(earned, key=earned.__getitem__)
        return replace(best, is_guess=not best.is_chat and earned[best] < _FAMILIAR)
    # A mean favours dropping a template's plainer tokens. So formats with the same labels are compared on the tokens
    # that they share, which the right context makes more familiar.
    labels = _labels(leader)
    alike = {form: _mean_of_shared(form, own) for form, own in zip(formats, scores) if _labels(form) == labels}
    best = max(alike, key=lambda form: alike[form] * advantage(form))
    near = [form for form in means if _labels(form) != labels and _CLEAR_LEAD * means[form] > means[leader]]
    rivals = {_labels(form): form for form in sorted(near, key=means.__getitem__)}
    is_outdone = alike[best] < max(alike.values())
    if best.is_chat:
        return replace(best, is_guess=is_outdone)
    return replace(
        best, is_guess=bool(rivals), rivals=tuple(sorted(rivals.values(), key=means.__getitem__, reverse=True))
    )


def _labels(form: PromptFormat) -> str:
    return form.tail.strip() or form.tail


def advantage(form: PromptFormat) -> float:
    """Among formats with one tail, the tokenizer's own template, or a common one, stands unless clearly beaten."""
    return _CLEAR_LEAD if form.is_chat or form.name in TEMPLATES else 1


def _mean_of_shared(form: PromptFormat, scores: Tensor) -> float:
    """Over the tokens after the head and the question's first, less the space between the question and the labels."""
    after_head = scores[len(form.head_tokens) + 1 :]
    question = after_head[: len(after_head) - len(form.tail_tokens)]
    labels = after_head[len(after_head) - len(form.encode(form.tail.lstrip())) :]
    return float(torch.cat([question, labels]).mean())


def _own_tokens(form: PromptFormat, scores: Tensor) -> Tensor:
    """The scores of the head and the tail, without the question's."""
    return torch.cat([scores[: len(form.head_tokens)], scores[len(scores) - len(form.tail_tokens) :]])


def _familiarities(readers: Sequence[Familiarity], prompts: list[Tokens]) -> list[Tensor]:
    """Of each token of each prompt. Words alone favour a key's, and sequences alone the question's own."""
    scores = torch.stack([familiarity.of([()] * len(prompts), prompts) for familiarity in readers]).mean(0)
    return list(scores.split([len(row) for row in prompts]))
