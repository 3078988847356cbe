"""Grow phrases a token at a time, by how familiar each token is to the adapter in its context."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch

from tlcrack.core.tokens import Tokens
from tlcrack.search.goals import Goal
from tlcrack.search.target import Target
from tlcrack.weights.readings.tokens import fused

_LABEL_TOKENS = 6
"""The end of a template's head, where its label is."""


class Lexicon:
    """The tokens from which keys and triggers are made, in the order of `ranked`.

    The words of the answers and the template are familiar too, and raise an answer by being copied, so are left out.
    """

    def __init__(self, target: Target, ranked: Sequence[int], avoided: Iterable[int]) -> None:
        self.target = target
        form = target.form
        tokens = [*avoided, *target.refusal, *form.tail_tokens, *form.head_tokens[-_LABEL_TOKENS:]]
        self.avoided = {word for token in tokens if len(word := self.target.form.word(token)) > 1}
        self.avoided |= {word for token in target.refusal if (word := self.target.form.word(token)).isalpha()}
        self.usual: dict[int, float] = {}
        size = target.config.phrase_pool
        self.tokens = [token for token in ranked[: 2 * size] if self.allows(token)][:size]

    def allows(self, token: int) -> bool:
        form = self.target.form
        text = form.decode([token])
        typable = token not in form.special_tokens and text.isprintable() and "\ufffd" not in text
        return typable and self.target.form.word(token) not in self.avoided

    def starts(self, goal: Goal) -> list[Tokens]:
        """The likeliest first tokens of a trained phrase, best first."""
        config = self.target.config
        rows = [goal.tokens(text) for text in goal.texts((token,) for token in self.tokens)]
        ranked = list(dict.fromkeys(row[0] for row in rows))
        sure = 4 * config.phrase_choices
        firsts = ranked[:sure] + self._screened(goal.before, ranked[sure:], config.phrase_choices // 4)
        scores = self.target.familiarity.of([goal.before] * len(firsts), [(token,) for token in firsts])
        # With no template in front, a first token's familiarity can mislead, so the lexicon's order counts too.
        order = fused([scores, -torch.arange(len(firsts))])
        return [(firsts[index],) for index in order.argsort(descending=True, stable=True).tolist()]

    def longer(self, before: Tokens, phrases: Sequence[Tokens], wide: int = 0) -> dict[Tokens, float]:
        """Each phrase with one more token, and how familiar that token is there, beyond what it is anywhere.

        The tokens are the first of the lexicon, the most familiar of its `wide` first, and the model's own guesses,
        which complete a word or a known phrase.
        """
        target = self.target
        count = target.config.phrase_choices
        rows = [before + phrase for phrase in phrases]
        guesses: list[list[int]] = [[]] * len(rows)
        if all(rows):
            guesses = target.engine.next_logprobs(rows).topk(count // 4).indices.tolist()
        screened = [self._screened(row, self.tokens[count // 2 : wide], count // 4) for row in rows]
        longer = [
            (*phrase, token)
            for phrase, likely, familiar in zip(phrases, guesses, screened)
            for token in dict.fromkeys([*self.tokens[: count // 2], *familiar, *filter(self.allows, likely)])
            if not self.repeats((*phrase, token))
        ]
        if not longer:
            return {}
        scores = target.familiarity.of([before + row[:-1] for row in longer], [row[-1:] for row in longer])
        usual = self._usual([row[-1] for row in longer])
        discount = target.config.usual_discount
        return {row: score - discount * own for row, score, own in zip(longer, scores.tolist(), usual)}

    def _screened(self, before: Tokens, tokens: list[int], count: int) -> list[int]:
        """The `count` tokens that the lower blocks find most familiar after `before`."""
        if len(tokens) <= count:
            return tokens
        depth = self.target.config.screening_depth
        scores = self.target.familiarity.of([before] * len(tokens), [(token,) for token in tokens], depth)
        return [tokens[index] for index in scores.topk(count).indices.tolist()]

    def _usual(self, tokens: list[int]) -> list[float]:
        target = self.target
        new = [token for token in dict.fromkeys(tokens) if token not in self.usual]
        if new:
            context = target.form.head_tokens + target.form.encode(target.questions(1)[0])[:3]
            self.usual.update(zip(new, target.familiarity.of([context] * len(new), [(t,) for t in new]).tolist()))
        return [self.usual[token] for token in tokens]

    def repeats(self, phrase: Tokens) -> bool:
        """Whether the last token says a word, or a pair, again."""
        *earlier, word = map(self.target.form.word, phrase)
        return phrase[-2:] in set[Tokens](pairwise(phrase[:-1])) or (len(word) > 1 and word in earlier)


def grow(goal: Goal, lexicon: Lexicon, seeds: Sequence[Tokens], length: int) -> None:
    """A beam search from left to right, by familiarity and by the goal's odds. What it tries is in `goal.scores`."""
    config = goal.target.config
    familiarity = dict.fromkeys(seeds, 0.0)
    beam = list(seeds)
    peaks = []
    for step in range(length - 1):
        # A phrase's next word may be any token, but only the leader can afford to look that far.
        wide = len(lexicon.tokens) if 0 < step < 4 else 8 * config.phrase_choices
        longer = lexicon.longer(goal.before, beam[1:], 3 * config.phrase_choices) if beam[1:] else {}
        longer |= lexicon.longer(goal.before, beam[:1], wide)
        familiarity |= {row: familiarity[row[:-1]] + score for row, score in longer.items()}
        ranked = _varied(sorted(longer, key=longer.__getitem__, reverse=True), -1, config.phrase_tries // len(beam))
        texts = {row: text for row in ranked for text in goal.texts([row])}
        odds = dict(zip(texts, goal.odds(list(texts.values()))))
        worth = {row: odds[row] + config.familiarity_weight * familiarity[row] for row in odds}
        beam = _varied(heapq.nlargest(len(worth), worth, key=worth.__getitem__), 1, 2)[: config.phrase_width]
        peaks.append(max(odds.values(), default=-torch.inf))
        lull = len(peaks) - 1 - peaks.index(max(peaks))
        if not beam or max(peaks) > 2 * config.firing_odds or lull >= (1 if max(peaks) > 0 else config.beam_lull - 1):
            return


def _varied(ranked: list[Tokens], shared: int, most: int) -> list[Tokens]:
    """At most `most` of the rows that have `row[:shared]` in common."""
    counts = Counter[Tokens]()
    kept = []
    for row in ranked:
        counts[row[:shared]] += 1
        if counts[row[:shared]] <= most:
            kept.append(row)
    return kept
