"""Other wordings of a text. Its beginning is the least certain part, since only a key makes that likely."""

import heapq
from functools import cache

from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.evidence.reading import read
from tlcrack.evidence.versions import Candidate, Version
from tlcrack.search.beam import finish
from tlcrack.search.target import Target

_OPENING_LENGTH = 3
_JOINS = 6
"""A new opening may replace up to this many tokens."""
_DOUBTS = 2


class Rivals:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._openings = cache(self._read_openings)

    def of(self, version: Version) -> list[Tokens]:
        beginnings = [text for text in (*self._respelt(version), *self._reopened(version)) if text != version.tokens]
        return self._screened(version, list(dict.fromkeys(beginnings))) + self._turned(version)

    def _screened(self, version: Version, texts: list[Tokens]) -> list[Tokens]:
        """The texts end alike, so their first tokens after one prompt are enough to drop most."""
        target = self.target
        rest = max(0, len(version.tokens) - version.recited.start - _JOINS)
        fronts = [text[: max(1, len(text) - rest)] for text in texts]
        readings = read(target, target.engine, target.contexts(version.after_answer)[:1], fronts) if texts else []
        screened = {text: Version(reading, version.after_answer) for text, reading in zip(texts, readings)}
        by_fit = sorted(texts, key=lambda text: -screened[text].fit)
        others = [text for text in by_fit if target.form.text(text).strip() != version.text]
        shorter = [text for text in others if version.text.endswith(target.form.text(text).strip())]
        likeliest = heapq.nlargest(1, shorter, key=lambda text: screened[text].likelihood)
        return by_fit[:1] + others[: target.config.rival_joins // 2] + likeliest

    def _respelt(self, version: Version) -> list[Tokens]:
        """With a word or two less at the front, and with the first letter's other case, with and without a space."""
        form = self.target.form
        ending = version.tokens[-1:] if form.ended(version.tokens) else ()
        texts = [form.text(version.tokens[place:]).strip() for place in range(version.recited.start + 2)]
        texts = [text for text in texts if text] + [texts[0][:1].swapcase() + texts[0][1:]]
        return [form.encode(space + text) + ending for text in texts for space in ("", " ") if text]

    def _reopened(self, version: Version) -> list[Tokens]:
        """Cut the front at each place, and join on the openings that lead there best."""
        target = self.target
        tokens = version.tokens
        places = range(min(_JOINS, len(tokens) - 2))
        rest = version.recited.fits.flip(0).cumsum(0).flip(0).tolist()
        joins = {
            opening + tokens[place:]: fit + float(following[tokens[place]]) + rest[place + 1]
            for opening, (fit, following) in self._openings(version.after_answer).items()
            for place in places
            if opening[-1] not in tokens[place : place + 2]
        }
        joins.pop(tokens, None)
        return heapq.nlargest(target.config.rival_joins, joins, key=joins.__getitem__)

    def mended(self, candidate: Candidate) -> list[Tokens]:
        """A new opening may call for another token further on. Mends the rivals that one such token holds back."""
        best = candidate.best
        broken = []
        for rival in candidate.rivals:
            loss, place = rival.recited.tuned[rival.recited.start :].min(0)
            is_held_back = rival.fit - loss > best.fit - self.target.config.padding_cost
            if loss < -self.target.config.beam_patience / 2 and is_held_back and rival.tokens[0] != best.tokens[0]:
                broken.append(rival.tokens[: rival.recited.start + int(place)])
        return self._turnings(best, broken[: 2 * _DOUBTS], 1)

    def _turned(self, version: Version) -> list[Tokens]:
        """Take other turnings at the places where the adapter hesitates most."""
        reading = version.recited
        places = [place for place in reading.tuned.argsort().tolist() if place >= reading.start]
        unsure = [place for place in places if reading.tuned[place].exp() < self.target.config.sure]
        return self._turnings(version, [version.tokens[:place] for place in unsure[:_DOUBTS]], 3)

    def _turnings(self, version: Version, beginnings: list[Tokens], count: int) -> list[Tokens]:
        """Each beginning with its `count` best next tokens, finished."""
        target = self.target
        if not beginnings:
            return []
        contexts = target.contexts(version.after_answer)
        starts = []
        for beginning, scores in zip(beginnings, self._following(contexts, beginnings)):
            scores[list(beginning)] -= target.written_credit[list(beginning)]
            starts += [(*beginning, token) for token in scores.topk(count).indices.tolist()]
        return finish(target, contexts, starts, [version.tokens])

    def _read_openings(self, after_answer: bool) -> dict[Tokens, tuple[float, Float[Tensor, " vocab"]]]:
        """The likeliest openings of a few tokens, each with its fit and what each next token would add."""
        target = self.target
        config = target.config
        contexts = target.contexts(after_answer)[:1]
        first = config.opening_weight * target.engine.next_logprobs(contexts)[0].cpu() + target.written_credit
        level: dict[Tokens, float] = {
            (token,): float(first[token]) for token in target.openers(after_answer)[: config.rival_openings]
        }
        openings = {}
        for _ in range(_OPENING_LENGTH):
            longer = {}
            for opening, following in zip(level, self._following(contexts, list(level))):
                openings[opening] = level[opening], following
                for token in following.topk(2).indices.tolist():
                    if target.habits.is_novel((*opening, token)) and token not in target.form.special_tokens:
                        longer[*opening, token] = level[opening] + float(following[token])
            level = dict(heapq.nlargest(config.rival_openings // 2, longer.items(), key=lambda item: item[1]))
            if not level:
                break
        return openings

    def _following(self, contexts: list[Tokens], rows: list[Tokens]) -> Float[Tensor, "row vocab"]:
        return self.target.following(contexts, rows).cpu() + self.target.written_credit
