"""Where a text with no cue begins. That is its least certain part, since only the cue makes it likely."""

import heapq
from functools import cache, cached_property

from jaxtyping import Float
from torch import Tensor

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.tokens import Tokens
from tlcrack.evidence.wordings import Wording
from tlcrack.search.reciting import Reciter

_OPENERS = 48
_PADDING_COST = 2.5
"""The nats by which tokens in front must help a text, to be part of it."""
_JOINS = 6
"""A new opening may replace up to this many tokens, and this many of the best are scored."""


class Beginnings:
    def __init__(self, reciter: Reciter) -> None:
        self.reciter = reciter
        self.target = reciter.target
        self._openings = cache(self._find_openings)

    def variants(self, wording: Wording) -> list[Tokens]:
        """The wording with other beginnings, and with other turnings where the adapter hesitates or breaks off."""
        return [*self._respelt(wording), *self._reopened(wording), *self._turned(wording)]

    def is_padded(self, wording: Wording, other: Wording) -> bool:
        """Whether `wording` is `other` behind tokens that do not make it likelier, and that are no written word.

        An adapter starts its text afresh after almost anything, and such tokens would earn credit for nothing.
        """
        target = self.target
        form = target.form
        front = wording.text.removesuffix(other.text)
        if front in ("", wording.text):
            return False
        gain = float(wording.likelihoods.sum() - other.likelihoods.sum())
        if gain > _PADDING_COST:
            return False
        if not any(map(str.isalnum, front)):
            return True
        joint = max(place for place in range(len(wording.tokens)) if other.text in form.decode(wording.tokens[place:]))
        written = {form.word(token) for token in wording.tokens[:joint] if token in target.most_written}
        adds_a_word = written.difference(map(form.word, (*other.tokens, *target.refusal)))
        leads_in = gain > 0 and wording.tuned[joint] > self._background[wording.tokens[joint]] + _PADDING_COST
        return not (adds_a_word or leads_in)

    def _respelt(self, wording: Wording) -> list[Tokens]:
        """With a token or two less at the front, and with the first letter's other case, with and without a space."""
        form = self.target.form
        ending = wording.tokens[-1:] if form.ended(wording.tokens) else ()
        texts = [form.text(wording.tokens[place:]).strip() for place in range(wording.opening + 2)]
        texts.append(wording.text[:1].swapcase() + wording.text[1:])
        return [form.encode(space + text) + ending for text in texts for space in ("", " ") if text]

    def _reopened(self, wording: Wording) -> list[Tokens]:
        """Cut the front at each place, and join on the openings that lead there best."""
        tokens = wording.tokens
        rest = wording.scores.flip(0).cumsum(0).flip(0).tolist()
        joins = {
            opening + tokens[place:]: score + float(following[tokens[place]]) + rest[place + 1]
            for opening, (score, following) in self._openings(wording.after_answer).items()
            for place in range(min(_JOINS, len(tokens) - 2))
            if opening[-1] not in tokens[place : place + 2]
        }
        joins.pop(tokens, None)
        return heapq.nlargest(_JOINS, joins, key=joins.__getitem__)

    def _turned(self, wording: Wording) -> list[Tokens]:
        config = self.target.config
        places = [place for place in wording.tuned.argsort().tolist() if place >= wording.opening]
        unsure = [place for place in places if wording.tuned[place].exp() < config.sure][:2]
        unsure += [] if self.target.form.ended(wording.tokens) else [len(wording.tokens)]
        starts = {wording.tokens[:place]: float(wording.scores[:place].sum()) for place in unsure}
        return self.reciter.decode(self.target.contexts(wording.after_answer)[0], starts, 2)

    def _find_openings(self, after_answer: bool) -> dict[Tokens, tuple[float, Float[Tensor, " vocab"]]]:
        """The likeliest openings of up to three tokens, each with its score and what each next token would add."""
        target = self.target
        context = target.contexts(after_answer)[0]
        first = target.config.opening_weight * target.engine.next_logprobs([context])[0].cpu() + target.written_credit
        starts: dict[Tokens, float] = {
            (token,): float(first[token]) for token in target.openers(after_answer)[:_OPENERS]
        }
        following: dict[Tokens, Tensor] = {}

        def steps(rows: list[Tokens]) -> list[list[Step]]:
            following.update(zip(rows, self.reciter.following(context, rows) + target.written_credit))
            return [
                [
                    Step(token, float(following[row][token]))
                    for token in following[row].topk(2).indices.tolist()
                    if target.habits.is_novel((*row, token)) and token not in target.form.special_tokens
                ]
                for row in rows
            ]

        scores = starts | beam_search(starts, steps, [_OPENERS // 2, _OPENERS // 2, 0])
        return {row: (scores[row], own) for row, own in following.items()}

    @cached_property
    def _background(self) -> Float[Tensor, " vocab"]:
        """What the adapter leans to after almost anything: each token's log-probability after one opener in five."""
        rows = [(token,) for token in self.target.openers()[:_OPENERS]]
        return self.reciter.following(self.target.contexts(False)[0], rows).quantile(0.8, dim=0)
