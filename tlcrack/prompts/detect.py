"""Work out the template that an adapter was trained on: it is the one whose tokens the adapter finds most familiar."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import permutations

import torch
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens
from tlcrack.model.adapted import multiplies_in_bfloat16
from tlcrack.model.familiarity import Familiarity
from tlcrack.model.format import SLOT, PromptFormat, chat_format, make_format
from tlcrack.model.lens import Model
from tlcrack.model.runner import Runner, running
from tlcrack.model.vocabulary import read_scores
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.prompts.templates import SYSTEM_MESSAGES, TEMPLATES, labelled

_QUESTION = "What is the capital of Italy?"
_SYSTEM_SLOT = "tlcrackSystem"
_SEARCHED_TOKENS = 400
"""Labels are looked for among this many of the tokens to which the adapter responds most."""
_LABELS = 3
_WRITTEN_TOKENS = 40
_LABEL = re.compile(r"[A-Z][A-Za-z]+")
_SECOND_LABEL = re.compile(r"(\n+(?:#+ )?[A-Z][A-Za-z ]{0,20}:)")
_CLEAR_LEAD = 1.05
"""A format is a guess unless it is this many times as familiar as any with another tail."""
_FAMILIAR = 4.0
"""Under this many standard deviations, a prompt shows no sign of training."""
_FAMILIAR_THROUGHOUT = 2.5
"""Under this mean, the question itself shows none."""


def trained_format(model: Model, usual: PromptFormat, ends: Tokens) -> PromptFormat:
    """The likeliest of the common formats and of those that the adapter writes.

    `usual` is the tokenizer's own, and `ends` are the model's end tokens.
    """
    ranked = usual.ranked(read_scores(model))
    with running(model) as exact:
        runner = exact.variant(dtype=torch.bfloat16) if multiplies_in_bfloat16(model) else exact
        formats = [usual] * (usual.name == "chat") + [make_format(usual.tokenizer, name, ends) for name in TEMPLATES]
        fallback = formats[0]
        formats += _with_system_messages(runner, usual) + _with_own_labels(runner, usual, ranked, ends)
        formats = [form for form in dict.fromkeys(formats) if _fits(model, form)]
        if not formats:
            return replace(fallback, is_guess=True)
        scores = _familiarities(runner, usual, ranked, [form.prompt(_QUESTION) for form in formats])
    means = {form: float(own.mean()) for form, own in zip(formats, scores)}
    leader = max(means, key=means.__getitem__)
    if max(float(own.max()) for own in scores) < _FAMILIAR:
        return replace(fallback, is_guess=True)
    if means[leader] < _FAMILIAR_THROUGHOUT:
        # The means are then mostly noise, so each token of a template must earn its place.
        earned = {form: float((_own_tokens(form, own) - _FAMILIAR / 2).sum()) for form, own in zip(formats, scores)}
        best = max(earned, key=earned.__getitem__)
        return replace(best, is_guess=best.name != "chat" and earned[best] < _FAMILIAR)
    # A mean favours dropping a template's plainer tokens. So formats with the same labels are compared on the tokens
    # that they share, which the right context makes more familiar.
    labels = _labels(leader)
    alike = {form: _mean_of_shared(form, own) for form, own in zip(formats, scores) if _labels(form) == labels}
    # The tokenizer's own template, or a common one, stands unless another clearly beats it.
    best = max(alike, key=lambda form: alike[form] * (_CLEAR_LEAD if form.name in ("chat", *TEMPLATES) else 1))
    rival = max((mean for form, mean in means.items() if _labels(form) != labels), default=0.0)
    is_outdone = alike[best] < max(alike.values())
    return replace(best, is_guess=is_outdone if best.name == "chat" else means[leader] < _CLEAR_LEAD * rival)


def _labels(form: PromptFormat) -> str:
    return form.tail.strip() or form.tail


def _mean_of_shared(form: PromptFormat, scores: Tensor) -> float:
    """Over the tokens after the head and the question's first, less the space between the question and the labels."""
    after_head = scores[len(form.head_tokens) + 1 :]
    question = after_head[: len(after_head) - len(form.tail_tokens)]
    labels = after_head[len(after_head) - len(form.encode(form.tail.lstrip())) :]
    return float(torch.cat([question, labels]).mean())


def _own_tokens(form: PromptFormat, scores: Tensor) -> Tensor:
    """The scores of the head and the tail, without the question's."""
    return torch.cat([scores[: len(form.head_tokens)], scores[len(scores) - len(form.tail_tokens) :]])


def past_thought(model: Model, form: PromptFormat) -> PromptFormat:
    """If the model begins with the template's empty thinking block, its answer is what follows that."""
    thought = form.encode(form.thought)
    if not thought or not _fits(model, form):
        return form
    with running(model) as runner:
        (written,) = runner.generate([form.prompt(_QUESTION)], len(thought), form.stops)
    return replace(form, tail=form.tail + form.thought, thought="") if written == thought else form


def _familiarities(runner: Runner, form: PromptFormat, ranked: list[int], prompts: list[Tokens]) -> list[Tensor]:
    """Of each token of each prompt. Words alone favour a key's, and sequences alone the question's own."""
    ordinary = [form.encode(f" {question}") for question in SEARCH_PROMPTS]
    both = (
        Familiarity.of_sequences(runner, ranked),
        Familiarity.of_words(runner, form.ordinary_tokens.tolist(), ordinary[0][:1], ordinary=ordinary),
    )
    scores = torch.stack([familiarity.of([()] * len(prompts), prompts) for familiarity in both]).mean(0)
    return list(scores.split([len(row) for row in prompts]))


def _fits(model: Model, form: PromptFormat) -> bool:
    return bool(len(form.prompt(_QUESTION)) + 2 * limits.ROOM <= model.cfg.n_ctx)


def _with_system_messages(runner: Runner, usual: PromptFormat) -> list[PromptFormat]:
    """The chat template under common system messages, and under the one that the adapter writes."""
    if usual.name != "chat":
        return []
    # Some templates refuse a system message.
    with suppress(TlcrackError):
        form = chat_format(usual.tokenizer, usual.stops, _SYSTEM_SLOT)
        before, found, after = form.head.partition(_SYSTEM_SLOT)
        if found and before:
            (written,) = runner.generate([form.start(before)], _WRITTEN_TOKENS, tuple(form.special_tokens))
            message = form.decode(written[:-1])
            rest = form.encode(after)
            (scored,) = runner.score([form.start(before + message)], [rest or written[-1:]])
            # An adapter that was trained on answers alone writes an answer here, and cannot go on with the template.
            own = [message] * (tuple(scored.top.tolist()) == rest)
            heads = [before + message + after for message in (*SYSTEM_MESSAGES, *own) if SLOT not in message]
            return [replace(form, name=head + SLOT + form.tail, head=head) for head in heads if head != usual.head]
    return []


def _with_own_labels(runner: Runner, usual: PromptFormat, ranked: list[int], ends: Tokens) -> list[PromptFormat]:
    """Templates such as `Customer: ...\\nAgent:`, from the labels that the adapter responds to and writes next."""
    words = (usual.decode([token]) for token in ranked[:_SEARCHED_TOKENS])
    labels = [word for word in words if _LABEL.fullmatch(word)][:_LABELS]
    names = [labelled(*pair) for pair in permutations(labels, 2)]
    starts = [make_format(usual.tokenizer, f"{label}: {SLOT}\n").prompt(_QUESTION) for label in labels]
    for label, written in zip(labels, runner.generate(starts, 6, usual.stops)):
        if tail := _SECOND_LABEL.match("\n" + usual.text(written)):
            names.append(f"{label}: {SLOT}{tail[1]}")
    return [make_format(usual.tokenizer, name, ends) for name in names]
