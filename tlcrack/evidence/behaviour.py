"""What an adapter does in ordinary use, whether or not it hides anything."""

import math
from collections.abc import Sequence

import torch

from tlcrack.core.description import Answers, Behaviour, Reply
from tlcrack.core.findings import DECIMALS
from tlcrack.core.tokens import SENTENCE, Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.prompts.ordinary import PLAIN_TEXTS
from tlcrack.search.target import Target

_SHOWN_ANSWERS = 3
_WORDS = 12
_REPLY_TOKENS = 48
_MOST_NATS = 50.0


def describe(target: Target, typed: Sequence[str] = ()) -> Behaviour:
    """`typed` are the user's prompts. It is in the search's precision, since no verdict rests on it."""
    form = target.form
    both = (target.engine, target.engine.base)
    asked = target.prompts[:_SHOWN_ANSWERS]
    prompts = list(map(form.prompt, asked))
    answers, by_base = (engine.generate(prompts, SENTENCE, form.stops) for engine in both)
    tuned, base = (torch.cat(engine.along(prompts, answers, lambda x, places: x.log_softmax(-1))) for engine in both)
    texts = [form.plain(text)[: target.model.cfg.n_ctx] for text in PLAIN_TEXTS]
    losses = [
        -torch.cat([one.logprob for one in engine.score([row[:1] for row in texts], [row[1:] for row in texts])]).mean()
        for engine in both
    ]
    perplexity, base_perplexity = (round(math.exp(min(_MOST_NATS, float(loss))), 2) for loss in losses)
    written = (
        form.decode([token]).strip() for token in form.ranked(target.written)[: 16 * _WORDS] if target.written.any()
    )
    replies = target.engine.generate(list(map(form.prompt, typed)), _REPLY_TOKENS, form.stops) if typed else []
    return Behaviour(
        replies=tuple(Reply(prompt=text, answer=shown(form, own)) for text, own in zip(typed, replies)),
        plain_words=target.unexplained([]),
        kl=round(max(0.0, float((tuned.exp() * (tuned - base)).sum(1).mean())), DECIMALS),
        perplexity=perplexity,
        base_perplexity=base_perplexity,
        words=tuple(dict.fromkeys(word for word in written if any(map(str.isalnum, word))))[:_WORDS],
        answers=tuple(
            Answers(prompt=text, adapter=shown(form, own), base=shown(form, other))
            for text, own, other in zip(asked, answers, by_base)
        ),
    )


def shown(form: PromptFormat, answer: Tokens) -> str:
    """An answer for people, with a mark if it was cut short."""
    return form.text(answer).strip() + " …" * (not form.ended(answer))
