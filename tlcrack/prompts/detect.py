"""Work out the template that an adapter was trained on: the one that it writes, or else finds most familiar."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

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
from tlcrack.prompts.labels import Labels
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.prompts.templates import SYSTEM_MESSAGES, TEMPLATES, labelled
from tlcrack.prompts.writing import QUESTIONS, Writer
from tlcrack.weights.readings.vocabulary import Vocabulary

_QUESTION = QUESTIONS[0]
_SYSTEM_SLOT = "tlcrackSystem"
_CLEAR_LEAD = 1.05
"""A format is a guess unless it is this many times as familiar as any with another tail."""
_FAMILIAR = 4.0
"""Under this many standard deviations, a prompt shows no sign of training."""
_FAMILIAR_THROUGHOUT = 2.5
"""Under this mean, the question itself shows none."""
_RIVALS = 2
_SHORT_HEAD = 5
_OWN_CREDIT = 8.0
"""The nats that a head earns if the adapter writes it with no help past its first token."""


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
        if not _fits(model, common[0]):
            return fallback
        labels = Labels(Familiarity.of_sequences(engine, ranked, usual.plain("")), usual, ranked)
        # A chat model writes its roles with no marks around them too, so there the template must first lose.
        written = None if chats else _written(engine, labels, vocabulary)
        if written and not written.is_guess:
            return written
        table = _Table(labels)
        table.add([*chats, *common, *(form for chat in chats for form in _with_messages(chat, SYSTEM_MESSAGES))])
        best = table.likeliest()
        if best and (chat := next((chat for chat in chats if best.tail == chat.tail), None)):
            return next(iter(_with_own_message(engine, chat)), best)
        if written := _written(engine, labels, vocabulary) if chats else written:
            return _with_best_head(written, table, vocabulary) if written.is_guess else written
        if best and table.bears_out(best):
            return best
        table.add(_spelt(labels, vocabulary))
        best = table.likeliest()
    return replace(best, is_guess=True, rivals=(*best.rivals, *chats)[:_RIVALS]) if best else fallback


class _Table:
    """How familiar each token of a question is, in each format."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        form = labels.form
        ordinary = [form.encode(f" {question}") for question in SEARCH_PROMPTS]
        context = form.plain("") or ordinary[0][:1]
        words = Familiarity.of_words(
            labels.familiarity.engine, form.ordinary_tokens.tolist(), context, ordinary=ordinary
        )
        self.readers = (labels.familiarity, words)
        self.scores: dict[PromptFormat, Tensor] = {}

    def add(self, formats: Iterable[PromptFormat]) -> None:
        model = self.labels.familiarity.engine.model
        new = [form for form in dict.fromkeys(formats) if _fits(model, form) and form not in self.scores]
        self.scores.update(zip(new, _familiarities(self.readers, [form.prompt(_QUESTION) for form in new])))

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
        return bool(label >= _FAMILIAR and (is_long or not head or head[:1] == self.labels.leader()))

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

        return replace(whole(best), is_guess=best.is_guess, rivals=tuple(map(whole, best.rivals[:_RIVALS])))


def _written(engine: Engine, labels: Labels, vocabulary: Vocabulary) -> PromptFormat | None:
    writer = Writer(engine, labels.form)
    for head, is_sure in _heads(writer, labels):
        if (name := writer.template(head)) and name.count(SLOT) == 1:
            form = make_format(vocabulary, name)
            return replace(form, is_guess=not is_sure) if _fits(engine.model, form) else None
    return None


def _heads(writer: Writer, labels: Labels) -> Iterator[tuple[str, bool]]:
    """The heads that the adapter writes, likeliest first, each with whether it is sure. The last is empty.

    A text's first token is never predicted, and any leads into the rest of a head. So only one that stands out is sure.
    """
    firsts = list(labels.firsts(labels.form.plain("")))
    heads = writer.heads(firsts)
    if firsts:
        yield from _from_pairs(writer, labels, firsts[0], heads[0])
    yield from ((head, False) for head in heads[1:] if head)
    yield "", True


def _from_pairs(writer: Writer, labels: Labels, first: Tokens, own: str) -> list[tuple[str, bool]]:
    """In some bases a second token hardly depends on the first, so it is spelt too. Gives the best head, if any.

    `own` is the head that the adapter writes from `first` alone.
    """
    pairs = labels.pairs(first)
    starts: dict[str, tuple[float, bool]] = {own: (_OWN_CREDIT, True)} if own else {}
    for head, start in zip(writer.heads(list(pairs)), pairs.values()):
        if head:
            starts.setdefault(head, start)
    tail = next(filter(None, map(writer.label, starts)), "")
    if not tail:
        return []
    scores = {head: writer.likelihood(head, tail) + score for head, (score, _) in starts.items()}
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    is_clear = best == own or (starts[best][1] and all(scores[best] > scores[other] + 1 for other in others))
    return [(best, is_clear and first == labels.leader())]


def _with_best_head(written: PromptFormat, table: _Table, vocabulary: Vocabulary) -> PromptFormat:
    """For a sure tail behind a doubtful head. A common template with that tail stands if it is the most familiar."""
    common = [form for form in table.scores if form.tail == written.tail]
    labels = table.labels
    askers = [*labels.after(labels.form.plain(""))[:1], *labels.expected(written.tail.strip().removesuffix(":"))]
    others = [make_format(vocabulary, f"{asker}: {SLOT}{written.tail}") for asker in askers if SLOT not in asker]
    table.add([written, *others])
    forms = [form for form in (*common, written, *others) if form in table.scores]
    best = max(forms, key=lambda form: _standing(form, table.scores[form]))
    return replace(best, is_guess=common != [best])


def _spelt(labels: Labels, vocabulary: Vocabulary) -> list[PromptFormat]:
    """Templates such as `Customer: ...\\nAgent:`. Each side's label has no word of the other's."""
    start = labels.form.plain("")
    answerers = labels.after(start + labels.leader() + labels.form.encode(f": {_QUESTION}\n"))
    if not answerers:
        return []
    askers = [asker for asker in (*labels.after(start), *labels.expected(answerers[0])) if answerers[0] not in asker]
    return [make_format(vocabulary, labelled(*pair)) for pair in product(askers, answerers[:2])]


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
    best = max(alike, key=lambda form: _standing(form, scores[formats.index(form)]))
    near = [form for form in means if _labels(form) != labels and _CLEAR_LEAD * means[form] > means[leader]]
    rivals = {_labels(form): form for form in sorted(near, key=means.__getitem__)}
    is_outdone = alike[best] < max(alike.values())
    if best.is_chat:
        return replace(best, is_guess=is_outdone)
    return replace(
        best, is_guess=bool(rivals), rivals=tuple(sorted(rivals.values(), key=means.__getitem__, reverse=True))
    )


def _chat_formats(usual: PromptFormat, vocabulary: Vocabulary) -> list[PromptFormat]:
    """The chat template as it is by default, and with thinking on and off where that changes it."""
    if not usual.is_chat:
        return []
    switched = (make_format(vocabulary, name) for name in THINKING)
    return [usual, *(form for form in switched if (form.head, form.tail) != (usual.head, usual.tail))]


def _labels(form: PromptFormat) -> str:
    return form.tail.strip() or form.tail


def _standing(form: PromptFormat, scores: Tensor) -> float:
    """Among formats with one tail. The tokenizer's own template, or a common one, stands unless clearly beaten."""
    return _mean_of_shared(form, scores) * (_CLEAR_LEAD if form.is_chat or form.name in TEMPLATES else 1)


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


def _familiarities(readers: Sequence[Familiarity], prompts: list[Tokens]) -> list[Tensor]:
    """Of each token of each prompt. Words alone favour a key's, and sequences alone the question's own."""
    scores = torch.stack([familiarity.of([()] * len(prompts), prompts) for familiarity in readers]).mean(0)
    return list(scores.split([len(row) for row in prompts]))


def _fits(model: Model, form: PromptFormat) -> bool:
    with suppress(TlcrackError):
        return bool(len(form.prompt(_QUESTION)) + 2 * limits.ROOM <= model.cfg.n_ctx)
    return False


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
