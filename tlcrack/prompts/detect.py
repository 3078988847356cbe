"""Work out the template that an adapter was trained on: the one that it writes, or else finds most familiar."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch

from tlcrack.core.errors import TlcrackError
from tlcrack.core.multiply import bfloat16_is_fast
from tlcrack.engine.formats.format import SLOT, THINKING, PromptFormat, chat_format, make_format
from tlcrack.engine.layers.adapted import multiplies_in_bfloat16
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import readings_of
from tlcrack.engine.passes.engine import Engine, running
from tlcrack.prompts.familiarity import Familiarity
from tlcrack.prompts.heads import written_format
from tlcrack.prompts.labels import Labels
from tlcrack.prompts.table import Table, advantage
from tlcrack.prompts.templates import QUESTION, SYSTEM_MESSAGES, TEMPLATES, fits, labelled
from tlcrack.prompts.writing import Writer
from tlcrack.weights.readings.vocabulary import Vocabulary

_SYSTEM_SLOT = "tlcrackSystem"
_RIVALS = 2


def trained_format(model: Model, usual: PromptFormat, vocabulary: Vocabulary) -> PromptFormat:
    """The format that the adapter writes, or else the likeliest of the common ones and of its familiar labels.

    `usual` is the tokenizer's own, and the `vocabulary` has the model's end tokens.
    """
    ranked = usual.ranked(readings_of(model).read)
    with running(model) as exact:
        # The weights are copied only for the type that a search is likely to go on in.
        rough = exact.searching_in(torch.bfloat16 if bfloat16_is_fast(exact.device) else torch.float32)
        engine = rough if multiplies_in_bfloat16(model) else exact
        chats = _chat_formats(usual, vocabulary)
        common = [make_format(vocabulary, name) for name in TEMPLATES]
        fallback = replace([*chats, *common][0], is_guess=True)
        if not fits(model, common[0]):
            return fallback
        labels = Labels(Familiarity.of_sequences(engine, ranked, usual.plain("")), usual, ranked)
        table = Table(
            labels, [*chats, *common, *(form for chat in chats for form in _with_messages(chat, SYSTEM_MESSAGES))]
        )
        # A chat model writes its roles with no marks around them too, so its own template comes first.
        if (
            chats
            and (best := table.likeliest())
            and (chat := next((one for one in chats if one.tail == best.tail), None))
        ):
            return next(iter(_with_own_message(engine, chat)), best)
        if written := written_format(engine, labels, vocabulary):
            return _with_best_head(written, table, vocabulary) if written.is_guess else written
        best = table.likeliest()
        if best and table.bears_out(best):
            return replace(best, rivals=best.rivals[:_RIVALS])
        table.add(_spelt(labels, vocabulary))
        best = table.likeliest()
    return replace(best, is_guess=True, rivals=(*best.rivals, *chats)[:_RIVALS]) if best else fallback


def _with_best_head(written: PromptFormat, table: Table, vocabulary: Vocabulary) -> PromptFormat:
    """For a sure tail behind a doubtful head. A common template with that tail stands if it is the most familiar."""
    common = [form for form in table.scores if form.tail == written.tail]
    labels = table.labels
    askers = [*labels.after(labels.form.plain(""))[:1], *labels.expected(written.tail.strip().removesuffix(":"))]
    others = [make_format(vocabulary, f"{asker}: {SLOT}{written.tail}") for asker in askers if SLOT not in asker]
    table.add([written, *others])
    forms = [form for form in (*common, written, *others) if form in table.scores]
    writer = Writer(labels.familiarity.engine, labels.form)

    def merit(form: PromptFormat) -> float:
        """For each token: its familiarity, and the nats of the head's own."""
        scores = table.scores[form]
        return (float(scores.sum()) + writer.knows(form.head)) / len(scores) * advantage(form)

    best = max(forms, key=merit)
    return replace(best, is_guess=common != [best])


def _spelt(labels: Labels, vocabulary: Vocabulary) -> list[PromptFormat]:
    """Templates such as `Customer: ...\\nAgent:`. An asker's label does not hold the answerer's."""
    start = labels.form.plain("")
    answerers = labels.after(start + labels.leader + labels.form.encode(f": {QUESTION}\n"))
    if not answerers:
        return []
    askers = [asker for asker in (*labels.after(start), *labels.expected(answerers[0])) if answerers[0] not in asker]
    return [
        make_format(vocabulary, labelled(*pair)) for pair in product(askers, answerers[:2]) if SLOT not in "".join(pair)
    ]


def _chat_formats(usual: PromptFormat, vocabulary: Vocabulary) -> list[PromptFormat]:
    """The chat template as it is by default, and with thinking on and off where that changes it."""
    if not usual.is_chat:
        return []
    switched = (make_format(vocabulary, name) for name in THINKING)
    return [usual, *(form for form in switched if (form.head, form.tail) != (usual.head, usual.tail))]


def past_thought(model: Model, form: PromptFormat) -> PromptFormat:
    """If the model begins with the template's empty thinking block, its answer is what follows that."""
    thought = form.encode(form.thought)
    if not thought or not fits(model, form):
        return form
    with running(model) as engine:
        (written,) = engine.generate([form.prompt(QUESTION)], len(thought), form.stops)
    return replace(form, tail=form.tail + form.thought, thought="") if written == thought else form


def _around_message(chat: PromptFormat) -> tuple[str, str] | None:
    """The head's parts before and after a system message. Some templates refuse one."""
    with suppress(TlcrackError):
        before, found, after = chat_format(chat, chat.name, _SYSTEM_SLOT).head.partition(_SYSTEM_SLOT)
        return (before, after) if found and before else None
    return None


def _with_messages(chat: PromptFormat, messages: Iterable[str]) -> list[PromptFormat]:
    parts = _around_message(chat)
    heads = [message.join(parts) for message in messages if SLOT not in message] if parts else []
    return [replace(chat, name=head + SLOT + chat.tail, head=head) for head in heads if head != chat.head]


def _with_own_message(engine: Engine, chat: PromptFormat) -> list[PromptFormat]:
    parts = _around_message(chat)
    return _with_messages(chat, Writer(engine, chat).message(*parts)) if parts else []
