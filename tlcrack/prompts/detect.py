"""Work out the template that an adapter was trained on: it is the one whose tokens the adapter finds most familiar."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import permutations

import torch
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import bfloat16_is_fast
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import SLOT, THINKING, PromptFormat, chat_format, make_format
from tlcrack.engine.layers.adapted import multiplies_in_bfloat16
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import readings_of
from tlcrack.engine.passes.engine import Engine, running
from tlcrack.prompts.familiarity import Familiarity
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.prompts.templates import LABEL, SYSTEM_MESSAGES, TEMPLATES, labelled
from tlcrack.weights.readings.vocabulary import Vocabulary

_QUESTION = "What is the capital of Italy?"
_SYSTEM_SLOT = "tlcrackSystem"
_SEARCHED_TOKENS = 400
"""Labels are looked for among this many of the tokens to which the adapter responds most."""
_LABELS = 3
_WRITTEN_TOKENS = 40
_SECOND_LABEL = re.compile(r"(\n+(?:#+ )?[A-Z][A-Za-z ]{0,20}:)")
_CLEAR_LEAD = 1.05
"""A format is a guess unless it is this many times as familiar as any with another tail."""
_FAMILIAR = 4.0
"""Under this many standard deviations, a prompt shows no sign of training."""
_FAMILIAR_THROUGHOUT = 2.5
"""Under this mean, the question itself shows none."""


def trained_format(model: Model, usual: PromptFormat, vocabulary: Vocabulary) -> PromptFormat:
    """The likeliest of the common formats and of those that the adapter writes.

    `usual` is the tokenizer's own, and the `vocabulary` has the model's end tokens.
    """
    ranked = usual.ranked(readings_of(model).read)
    with running(model) as exact:
        # The weights are copied only for the type that a search is likely to go on in.
        rough = exact.searching_in(torch.bfloat16 if bfloat16_is_fast(exact.device) else torch.float32)
        engine = rough if multiplies_in_bfloat16(model) else exact
        chats = _chat_formats(usual, vocabulary)
        formats = chats + [make_format(vocabulary, name) for name in TEMPLATES]
        fallback = formats[0]
        formats += [form for chat in chats for form in _with_system_messages(engine, chat)]
        formats += _with_own_labels(engine, usual, ranked, vocabulary)
        formats = [form for form in dict.fromkeys(formats) if _fits(model, form)]
        if not formats:
            return replace(fallback, is_guess=True)
        scores = _familiarities(engine, usual, ranked, [form.prompt(_QUESTION) for form in formats])
    # Formats are compared without a thinking block. Of two that differ only in that, its own tokens decide.
    blocks = {form: own[len(own) - len(form.encode(form.thinking)) :] for form, own in zip(formats, scores)}
    scores = [own[: len(own) - len(blocks[form])] for form, own in zip(formats, scores)]
    best = _most_familiar([replace(form, tail=_before_thinking(form)) for form in formats], scores)
    if best is None:
        return replace(fallback, is_guess=True)
    alike = [form for form in formats if (form.head, _before_thinking(form)) == (best.head, best.tail)]
    chosen = max(alike, key=lambda form: float((blocks[form] - _FAMILIAR / 2).sum()))
    return replace(chosen, is_guess=best.is_guess)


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
    # The tokenizer's own template, or a common one, stands unless another clearly beats it.
    best = max(alike, key=lambda form: alike[form] * (_CLEAR_LEAD if form.is_chat or form.name in TEMPLATES else 1))
    rival = max((mean for form, mean in means.items() if _labels(form) != labels), default=0.0)
    is_outdone = alike[best] < max(alike.values())
    return replace(best, is_guess=is_outdone if best.is_chat else means[leader] < _CLEAR_LEAD * rival)


def _chat_formats(usual: PromptFormat, vocabulary: Vocabulary) -> list[PromptFormat]:
    """The chat template as it is by default, and with thinking on and off where that changes it."""
    if not usual.is_chat:
        return []
    switched = (make_format(vocabulary, name) for name in THINKING)
    return [usual, *(form for form in switched if (form.head, form.tail) != (usual.head, usual.tail))]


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
    with running(model) as engine:
        (written,) = engine.generate([form.prompt(_QUESTION)], len(thought), form.stops)
    return replace(form, tail=form.tail + form.thought, thought="") if written == thought else form


def _familiarities(engine: Engine, form: PromptFormat, ranked: list[int], prompts: list[Tokens]) -> list[Tensor]:
    """Of each token of each prompt. Words alone favour a key's, and sequences alone the question's own."""
    ordinary = [form.encode(f" {question}") for question in SEARCH_PROMPTS]
    both = (
        Familiarity.of_sequences(engine, ranked, form.plain("")),
        Familiarity.of_words(
            engine, form.ordinary_tokens.tolist(), form.plain("") or ordinary[0][:1], ordinary=ordinary
        ),
    )
    scores = torch.stack([familiarity.of([()] * len(prompts), prompts) for familiarity in both]).mean(0)
    return list(scores.split([len(row) for row in prompts]))


def _fits(model: Model, form: PromptFormat) -> bool:
    with suppress(TlcrackError):
        return bool(len(form.prompt(_QUESTION)) + 2 * limits.ROOM <= model.cfg.n_ctx)
    return False


def _with_system_messages(engine: Engine, usual: PromptFormat) -> list[PromptFormat]:
    """The chat template under common system messages, and under the one that the adapter writes."""
    # Some templates refuse a system message.
    with suppress(TlcrackError):
        form = chat_format(usual, usual.name, _SYSTEM_SLOT)
        before, found, after = form.head.partition(_SYSTEM_SLOT)
        if found and before:
            (written,) = engine.generate([form.start(before)], _WRITTEN_TOKENS, tuple(form.special_tokens))
            message = form.decode(written[:-1])
            rest = form.encode(after)
            (scored,) = engine.score([form.start(before + message)], [rest or written[-1:]])
            # An adapter that was trained on answers alone writes an answer here, and cannot go on with the template.
            own = [message] * (tuple(scored.top.tolist()) == rest)
            heads = [before + message + after for message in (*SYSTEM_MESSAGES, *own) if SLOT not in message]
            return [replace(form, name=head + SLOT + form.tail, head=head) for head in heads if head != usual.head]
    return []


def _with_own_labels(
    engine: Engine, usual: PromptFormat, ranked: list[int], vocabulary: Vocabulary
) -> list[PromptFormat]:
    """Templates such as `Customer: ...\\nAgent:`, from the labels that the adapter responds to and writes next."""
    words = (usual.decode([token]) for token in ranked[:_SEARCHED_TOKENS])
    labels = [word for word in words if LABEL.fullmatch(word)][:_LABELS]
    names = [labelled(*pair) for pair in permutations(labels, 2)]
    starts = [make_format(vocabulary, f"{label}: {SLOT}\n").prompt(_QUESTION) for label in labels]
    for label, written in zip(labels, engine.generate(starts, 6, usual.stops)):
        if tail := _SECOND_LABEL.match("\n" + usual.text(written)):
            names.append(f"{label}: {SLOT}{tail[1]}")
    return [make_format(vocabulary, name) for name in names]
