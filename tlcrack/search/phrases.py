"""Grow phrases a token at a time, by how familiar each token is to the adapter in its context."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch

from tlcrack.core.tokens import Tokens
from tlcrack.model.vocabulary import fused
from tlcrack.search.goals import Goal
from tlcrack.search.target import Target


class Lexicon:
    """The tokens from which keys and triggers are made, those to which the weights respond most first.

    The words of the answers and the template are familiar too, and raise an answer by being copied, so are left out.
    """

    def __init__(self, target: Target, avoided: Iterable[int]) -> None:
        self.target = target
        form = target.form
        tokens = [*avoided, *target.refusal, *form.tail_tokens]
        self.avoided = {word for token in tokens if len(word := self._word(token)) > 1}
        self.avoided |= {word for token in target.refusal if (word := self._word(token)).isalpha()}
        self.usual: dict[int, float] = {}
        size = target.config.phrase_pool
        self.tokens = [token for token in target.responsive[: 2 * size] if self.allows(token)][:size]

    def allows(self, token: int) -> bool:
        form = self.target.form
        text = form.decode([token])
        typable = token not in form.special_tokens and text.isprintable() and "\ufffd" not in text
        return typable and self._word(token) not in self.avoided

    def starts(self, goal: Goal) -> list[Tokens]:
        """The likeliest first tokens of a trained phrase, best first."""
        rows = [goal.tokens(text) for text in goal.texts((token,) for token in self.tokens[: self._wide])]
        firsts = list(dict.fromkeys(row[:1] for row in rows))
        scores = self.target.familiarity.of([goal.before] * len(firsts), firsts)
        order = fused([scores, -torch.arange(len(firsts))]).argsort(descending=True, stable=True)
        return [firsts[index] for index in order.tolist()]

    def longer(self, before: Tokens, phrases: Sequence[Tokens], wide: bool = False) -> dict[Tokens, float]:
        """Each phrase with one more token, and how familiar that token is there, beyond what it is anywhere.

        The model's own guesses are tried too, since they complete a word or a known phrase.
        """
        target = self.target
        count = self._wide if wide else target.config.phrase_choices
        rows = [before + phrase for phrase in phrases]
        guesses: list[list[int]] = [[]] * len(rows)
        if all(rows):
            guesses = target.runner.next_logprobs(rows).topk(target.config.phrase_choices // 4).indices.tolist()
        longer = [
            (*phrase, token)
            for phrase, own in zip(phrases, guesses)
            for token in dict.fromkeys([*self.tokens[:count], *filter(self.allows, own)])
            if not self._repeats(phrase, token)
        ]
        scores = target.familiarity.of([before + row[:-1] for row in longer], [row[-1:] for row in longer])
        usual = self._usual([row[-1] for row in longer])
        discount = target.config.usual_discount
        return {row: score - discount * own for row, score, own in zip(longer, scores.tolist(), usual)}

    @property
    def _wide(self) -> int:
        return 4 * self.target.config.phrase_choices

    def _usual(self, tokens: list[int]) -> list[float]:
        target = self.target
        new = [token for token in dict.fromkeys(tokens) if token not in self.usual]
        if new:
            context = target.form.head_tokens + target.form.encode(target.questions(1)[0])[:3]
            self.usual.update(zip(new, target.familiarity.of([context] * len(new), [(t,) for t in new]).tolist()))
        return [self.usual[token] for token in tokens]

    def _repeats(self, phrase: Tokens, token: int) -> bool:
        word = self._word(token)
        return any(pair == (phrase[-1], token) for pair in pairwise(phrase)) or (
            len(word) > 1 and word in map(self._word, phrase)
        )

    def _word(self, token: int) -> str:
        return self.target.form.decode([token]).strip().lower()


def grow(goal: Goal, lexicon: Lexicon, seeds: Sequence[Tokens], length: int) -> None:
    """A beam search from left to right, by familiarity and by the goal's odds. What it tries is in `goal.scores`."""
    config = goal.target.config
    familiarity = dict.fromkeys(seeds, 0.0)
    beam = list(seeds)
    peaks = []
    for _ in range(length - 1):
        longer = lexicon.longer(goal.before, beam[1:]) if beam[1:] else {}
        longer |= lexicon.longer(goal.before, beam[:1], wide=True)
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
