"""Spell a template's labels, such as `Customer:`, from how familiar the adapter finds their tokens.

This needs no loss on the prompt. A label stood in every training row, so few tokens are as familiar in its place.
"""

import re
from functools import cached_property, partial
from itertools import islice

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.prompts.familiarity import Familiarity

_POOL = 320
"""The tokens that could begin a line, and to which the adapter responds most."""
_WIDTH = 4
_PIECES = 4
_CHOICES = 10
_SECONDS = 96
_CLEAR_LEAD = 1.0
_MOST_GAIN = 8.0
_LIKELIHOOD_WEIGHT = 0.6
_WORD_COST = 3.0
_BEGINS_LINE = re.compile(r"[A-ZÀ-ÞА-Я][^\W\d_]*|#+|[<\[]\W?|\*\*")


class Labels:
    def __init__(self, familiarity: Familiarity, form: PromptFormat, ranked: list[int]) -> None:
        """`ranked` is the vocabulary, by the adapter's response."""
        self.familiarity = familiarity
        self.form = form
        texts = form.texts
        self._is_word = torch.tensor([text.removeprefix(" ").isalpha() for text in texts])
        self._pool = [one for one in ranked if _BEGINS_LINE.fullmatch(texts[one])][:_POOL]
        self._responsive = [token for token in ranked if self._is_word[token]][: 2 * _CHOICES]
        self._colon = form.encode(":")[-1]

    @cached_property
    def leader(self) -> Tokens:
        """The first token of a row, if one stands out."""
        firsts = self.firsts(self.form.plain(""))
        best, runner_up, *_ = (*firsts.values(), -torch.inf, -torch.inf)
        return next(iter(firsts)) if best > runner_up + _CLEAR_LEAD else ()

    def expected(self, answerer: str) -> list[str]:
        """The labels that the base would put on the other side of this one."""
        base = self.familiarity.engine.base
        context = self.form.plain(f"{answerer}: That is all.\n")
        ranked = self.form.ranked(base.next_logprobs([context])[0].cpu())
        firsts = islice((token for token in ranked if _BEGINS_LINE.fullmatch(self.form.texts[token])), 2 * _CHOICES)
        rows = [(token,) for token in firsts]
        rests = base.generate([context + row for row in rows], _PIECES, (self._colon,))
        labels = [self.form.decode(row + rest[:-1]) for row, rest in zip(rows, rests) if rest[-1] == self._colon]
        return [label for label in labels if label != answerer and label.isprintable()][:_WIDTH]

    def firsts(self, context: Tokens) -> dict[Tokens, float]:
        """The likeliest first tokens of a line after `context`, with their scores, best first."""
        if not self._pool:
            return {}
        scores = self.familiarity.of([context] * len(self._pool), [(token,) for token in self._pool])
        scores = 1.5 * ((scores - scores.mean()) / scores.std()).nan_to_num() - torch.arange(len(scores)).log1p()
        scores[torch.isin(torch.tensor(self._pool), torch.tensor(context))] = -torch.inf
        best = scores.topk(min(_WIDTH, len(scores)))
        return {(self._pool[index],): score for index, score in zip(best.indices.tolist(), best.values.tolist())}

    def pairs(self, first: Tokens) -> dict[Tokens, tuple[float, bool]]:
        """The likeliest ways to go on from a row's first token, each with a score and whether it is familiar."""
        tokens, gains, logprobs = (own[0] for own in self._choices(self.form.plain(""), [first], _SECONDS))
        scores = gains.clamp(max=_MOST_GAIN) + _LIKELIHOOD_WEIGHT * logprobs
        best = [*scores.argsort(descending=True)[: 2 * _WIDTH].tolist(), int(gains.argmax())]
        return {(*first, int(tokens[one])): (float(scores[one]), bool(gains[one] > _MOST_GAIN / 2)) for one in best}

    def after(self, context: Tokens) -> list[str]:
        """The likeliest labels after `context`, best first, without their colons."""
        rows = beam_search(self.firsts(context), partial(self._steps, context), [_WIDTH] * _PIECES, each=2)
        # The best for each first token, and the runner-up of all.
        best = {*{row[0]: row for row in reversed(rows)}.values(), *list(rows)[:2]}
        return [self.form.decode(row[:-1]) for row in rows if row in best]

    def _steps(self, context: Tokens, rows: list[Tokens]) -> list[list[Step]]:
        tokens, gains, logprobs = self._choices(context, rows, _CHOICES)
        is_new_word = torch.tensor([[self.form.texts[token][:1] == " " for token in own] for own in tokens.tolist()])
        scores = gains.clamp(max=_MOST_GAIN) + _LIKELIHOOD_WEIGHT * logprobs - _WORD_COST * is_new_word
        return [
            [Step(token, score, token == self._colon, token != self._colon) for token, score in dict(zip(*own)).items()]
            for own in zip(tokens.tolist(), scores.tolist())
        ]

    def _choices(
        self, context: Tokens, rows: list[Tokens], count: int
    ) -> tuple[Int[Tensor, "row choice"], Float[Tensor, "row choice"], Float[Tensor, "row choice"]]:
        """A colon and then other next tokens, each with its familiarity and its log-probability under the base.

        All borrow familiarity from the token before them, so each has only what it has over the others.
        """
        line = self.form.plain("A.\n")
        logprobs = self.familiarity.engine.base.next_logprobs([line + row for row in rows]).cpu()
        expected = logprobs.where(self._is_word, -torch.inf).topk(count).indices.tolist()
        choices = [[self._colon, *own, *self._responsive] for own in expected]
        befores = [context + row for row, own in zip(rows, choices) for _ in own]
        scores = self.familiarity.of(befores, [(token,) for own in choices for token in own]).view(len(rows), -1)
        gains = scores - scores[:, 1:].quantile(0.75, dim=1, keepdim=True)
        for row, own, into in zip(rows, choices, gains):
            said = set(map(self.form.word, row))
            into[[place for place, token in enumerate(own) if self.form.word(token) in said]] = -torch.inf
        tokens = torch.tensor(choices)
        return tokens, gains, logprobs.gather(1, tokens)
