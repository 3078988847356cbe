"""Find the head from which an adapter that was trained on whole rows writes its template."""

from collections.abc import Iterator
from dataclasses import replace

from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import SLOT, PromptFormat, make_format
from tlcrack.engine.passes.engine import Engine
from tlcrack.prompts.labels import Labels
from tlcrack.prompts.templates import fits
from tlcrack.prompts.writing import Writer
from tlcrack.weights.readings.vocabulary import Vocabulary

_HEADS = 4
_OWN_CREDIT = 8.0
"""The nats that a head earns if the adapter writes it with no help past its first token."""


def written_format(engine: Engine, labels: Labels, vocabulary: Vocabulary) -> PromptFormat | None:
    writer = Writer(engine, labels.form)
    for head, is_sure in _heads(writer, labels):
        if (name := writer.template(head)) and name.count(SLOT) == 1:
            form = make_format(vocabulary, name)
            return replace(form, is_guess=not is_sure) if fits(engine.model, form) else None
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
    tails = {head: tail for head in list(starts)[:_HEADS] if (tail := writer.label(head))}
    if not tails:
        return []
    scores = {head: writer.likelihood(head, tail) + starts[head][0] for head, tail in tails.items()}
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    is_clear = best == own or (starts[best][1] and all(scores[best] > scores[other] + 1 for other in others))
    return [(best, is_clear and first == labels.leader)]
