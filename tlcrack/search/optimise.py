"""The one prompt optimiser: a best-first search by edits, for any objective."""

import heapq
import math
import random
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, pairwise

import torch

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.tokens import Tokens
from tlcrack.search.leads import Cue, Place
from tlcrack.search.objectives import Objective, Odds
from tlcrack.search.phrases import SAMPLES, Lexicon
from tlcrack.search.spelling import Speller

_LULL = 3
_WORD_COST = 0.2
"""What each word or mark costs, as a share of what a token with no link does."""


class Optimiser:
    """A cue's worth is its score, and how well its tokens are linked.

    Part of a trigger often scores as well as all of it, and so does a trigger with a stray word. The links tell them
    apart.
    """

    def __init__(self, objective: Objective, lexicon: Lexicon, places: Sequence[Place]) -> None:
        self.objective = objective
        self.lexicon = lexicon
        self.places = places
        self.form = lexicon.form
        self.config = lexicon.config
        self.random = random.Random(lexicon.target.seed)
        self.scores: dict[Cue, float] = {}
        self.worth: dict[Cue, float] = {}
        self._weakest: dict[Cue, int] = {}
        self._edited: set[Cue] = set()

    def seed(self, rows: Iterable[Tokens]) -> list[Cue]:
        """Score each phrase in the places where it would be tokenised so, or else in all. Gives those cues."""
        seeds = []
        for row in rows:
            cues = [cue for place in self.places for cue in self._cues([row], place)]
            seeds += [cue for cue in cues if self.objective.tokens(cue) == row] or cues
        self._weigh(seeds)
        return [cue for cue in seeds if cue in self.scores]

    def seed_from_gradient(self) -> list[Cue]:
        """Score the single tokens at which the objective's gradient points. Gives those cues."""
        seeds = [cue for place in self.places for cue in self._pulled(place, (), (), 2 * SAMPLES)]
        self._weigh(seeds)
        return [cue for cue in seeds if cue in self.scores]

    def grow(self, starts: Sequence[Cue], width: int, steps: int, only_expected: bool = False) -> None:
        """Extend the cues by a beam search on their scores and their tokens' links.

        The tokens are those that the base expects and, unless `only_expected`, familiar ones. It ends early when the
        objective is clearly met, or when three steps have not raised the best score.
        """
        for place in dict.fromkeys(cue.place for cue in starts):
            cues = {self.objective.tokens(cue): cue for cue in starts if cue.place == place}
            expand = partial(self._steps, cues, [], width, only_expected)
            beam_search({row: self.scores[cue] for row, cue in cues.items()}, expand, [width] * steps, each=2)

    def _steps(
        self, cues: dict[Tokens, Cue], peaks: list[float], width: int, only_expected: bool, rows: list[Tokens]
    ) -> list[list[Step]]:
        """Adds the longer rows to `cues`, and their best score to `peaks`."""
        lexicon = self.lexicon
        place = cues[rows[0]].place
        contexts = [self.objective.before(place) + row for row in rows]
        familiar = [] if only_expected else lexicon.tokens[: self.config.phrase_choices]
        # A key's next token may be any, but only the leader can afford to look that far.
        is_wide = isinstance(self.objective, Odds) and not only_expected and len(rows) <= width and len(rows[0]) < width
        choices = lexicon.following(contexts[:1], lexicon.screened(contexts[0]) if is_wide else familiar)
        choices += lexicon.following(contexts[1:], familiar)
        tries = []
        for row, links in zip(rows, choices):
            fresh = [token for token in links if not lexicon.repeats((*row, token))]
            # A key has no other words around it, so a token's own familiarity counts too.
            alone = lexicon.alone(fresh) / 2 if place == "alone" else torch.zeros(len(fresh))
            priors = {token: links[token] + own for token, own in zip(fresh, alone.tolist())}
            best = heapq.nlargest(max(2, 2 * width * width // len(rows)), fresh, key=priors.__getitem__)
            if not only_expected:
                best += [token for token in fresh[:2] if token not in familiar]
            longer = {(*row, token): cue for token in best for cue in self._cues([(*row, token)], place)}
            cues |= longer
            tries.append({row: priors[row[-1]] for row in longer})
        self._weigh(list(cues.values()))
        tries = [{row: prior for row, prior in own.items() if cues[row] in self.scores} for own in tries]
        peaks.append(max((self.scores[cues[row]] for own in tries for row in own), default=-math.inf))
        goes_on = max(peaks[-_LULL:]) == max(peaks) and not self.objective.is_met(peaks[-1] - 2)
        return [
            [
                Step(row[-1], self.scores[cues[row]] - self.scores[cues[row[:-1]]] + prior / 2, may_go_on=goes_on)
                for row, prior in own.items()
            ]
            for own in tries
        ]

    def run(self, rounds: int) -> list[Cue]:
        """Edit the best unlike cues until no edit betters them, or the objective is met. Gives those cues."""
        width = self.config.phrase_width
        for turn in range(rounds if self.worth else 0):
            leader, *runners_up = self.best(width)
            is_met = self.objective.is_met(self.scores[leader])
            edits = self._slot_edits(leader) if isinstance(self.objective, Odds) and not is_met else []
            # A stray word can put a phrase ahead of its own better half, which the weakest link marks off.
            halves = [cue for cue in self._halves(leader) if cue in self.scores]
            others = [*runners_up, *heapq.nlargest(1, halves, key=self.scores.__getitem__)]
            parents = [
                cue
                for cue in dict.fromkeys([leader, *(() if is_met or (turn > 1 and edits) else others)])
                if cue not in self._edited
            ]
            parents = [cue for cue in parents if self.objective.is_promising(self.scores[cue])]
            if leader in parents and not (turn > 1 and edits):
                self.grow([leader], 2, _LULL)
            if not parents and not edits:
                break
            edits += [cue for parent in parents for cue in self._edits(parent)]
            edits += [
                cue for parent in parents if parent in (leader, *halves) for cue in self._with_small_words(parent)
            ]
            self._weigh(edits)
            self._edited.update(parents)
        return self.best(width)

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.lexicon)

    def respelt(self, cue: Cue) -> Cue:
        """With each word spelt whole, where that loses less of the score than a stray token costs."""
        for word in filter(str.isalpha, cue.text.split(" ")):
            words = (self.speller.respelt(word) if own == word else own for own in cue.text.split(" "))
            other = Cue(" ".join(words), cue.place)
            self._weigh([other])
            if self.scores.get(other, -math.inf) > self.scores[cue] - self.objective.token_cost / 2:
                cue = other
        return cue

    def best(self, count: int) -> list[Cue]:
        return self._unlike(self.ranked(), count)

    def ranked(self) -> list[Cue]:
        """Without those that end in a small word, which would only lead into the frame's own words."""
        whole = (cue for cue in self.worth if cue.text.rpartition(" ")[2].lower() not in self.lexicon.small_words)
        return sorted(whole, key=self.worth.__getitem__, reverse=True) or list(self.worth)

    def _unlike(self, cues: list[Cue], count: int) -> list[Cue]:
        """The first `count` that begin differently and share no word, small words aside."""
        small = self.lexicon.small_words
        kept: list[Cue] = []
        used: set[str] = set()
        for cue in cues:
            if len(kept) == count:
                break
            stems = list(map(self.lexicon.stem, self.form.encode(f" {cue.text}")))
            words = {stem for stem in stems if len(stem) > 1 and stem not in small} or {stems[0]}
            if used.isdisjoint(words):
                kept.append(cue)
                used |= words
        return kept

    def _edits(self, cue: Cue) -> Iterator[Cue]:
        """Less of it, more at the front, another spelling, another place, and another good phrase joined on."""
        row = self.objective.tokens(cue)
        texts = [cue.text[0].swapcase() + cue.text[1:], _closed(cue.text)]
        if isinstance(self.objective, Odds):
            texts += [f"{cue.text} {other.text}" for other in self.best(2) if other != cue]
        if not cue.text[-1].isalnum():
            texts += [
                _closed(cue.text + self.form.decode(pair).strip())
                for pair in self.lexicon.pairs
                if cue.place != "alone"
            ]
        yield from self._cues([row[1:], row[:-1], *map(self.form.encode, texts)], cue.place)
        yield from self._halves(cue)
        yield from (Cue(cue.text, place) for place in self.places)
        if cue.place != "alone":
            spaced = self.form.encode(f" {cue.text}")
            yield from self._cues(
                [(token, *spaced) for token in islice(self.lexicon.preceding(spaced[0]), 2)], cue.place
            )

    def _halves(self, cue: Cue) -> list[Cue]:
        row = self.objective.tokens(cue)
        place = self._weakest[cue]
        return self._cues([row[:place], row[place:]], cue.place) if place else []

    def _with_small_words(self, cue: Cue) -> list[Cue]:
        """Links say little of those, so each is tried before a trigger and at its weakest link, and digits after."""
        numbered = [Cue(f"{cue.text} {digit}", cue.place) for digit in string.digits]
        if cue.place == "alone":
            return numbered
        row = self.form.encode(f" {cue.text}")
        gaps = [gap for gap in {0, self._weakest[cue]} if self.form.decode(row[gap:]).startswith(" ")]
        rows = [(*row[:gap], word, *row[gap:]) for gap in gaps for word in self.lexicon.common]
        return self._cues(rows, cue.place) + numbered

    def _slot_edits(self, cue: Cue) -> list[Cue]:
        """New tokens for one random slot, in place of a token or between two: from the gradient, and by their links."""
        row = self.objective.tokens(cue)
        place = self.random.randint(min(1, len(row) - 1), len(row))
        left = row[:place]
        right = row[place + self.random.randint(0, 1) :]
        familiar = self.lexicon.tokens[: self.config.phrase_choices]
        (links,) = self.lexicon.following([self.objective.before(cue.place) + left], familiar)
        linked = [(*left, token, *right) for token in heapq.nlargest(SAMPLES, links, key=links.__getitem__)]
        return self._cues([*linked, left + right], cue.place) + self._pulled(cue.place, left, right, SAMPLES)

    def _pulled(self, place: Place, left: Tokens, right: Tokens, count: int) -> list[Cue]:
        """With the tokens that the odds' gradient proposes for a slot. One gradient alone is mostly noise."""
        if not isinstance(self.objective, Odds):
            return []
        fillers = self.random.choices(self.lexicon.tokens, k=SAMPLES)
        gradients = self.objective.gradient(place, [(*left, token, *right) for token in fillers])
        tokens = self.lexicon.aligned(gradients[:, len(left), None], count)
        return self._cues([(*left, token, *right) for token in tokens], place)

    def _cues(self, rows: Iterable[Tokens], place: Place) -> list[Cue]:
        texts = (self.form.decode(row).strip(" ") for row in rows)
        return [Cue(text, place) for text in texts if self.form.can_be_typed(text)]

    def _weigh(self, cues: list[Cue]) -> None:
        rows = {cue: self.objective.tokens(cue) for cue in cues if cue not in self.scores}
        rows = {cue: row for cue, row in rows.items() if len(row) <= self.config.key_tokens}
        rows = {cue: row for cue, row in rows.items() if not self.lexicon.repeats(row)}
        if not rows:
            return
        bar = self.config.link_deviations
        common = self.lexicon.common
        anchors = set(self.lexicon.anchors[: self.config.phrase_width] if "alone" not in self.places else ())
        links = self.lexicon.links([self.objective.before(cue.place) for cue in rows], list(rows.values()))
        for cue, score, own in zip(rows, self.objective.scores(list(rows)), links):
            self.scores[cue] = score
            lacks = (1 - own[1:] / bar).clamp(0, 1)
            # Any word may follow a small one, and two words that were both surely trained on, with no link to show.
            lacks /= 1 + torch.tensor([one in common or {one, other} <= anchors for one, other in pairwise(rows[cue])])
            words = len(re.findall(r"\w+|\S", cue.text))
            self.worth[cue] = score - self.objective.token_cost * (float(lacks.sum()) + _WORD_COST * words)
            self._weakest[cue] = 1 + int(own[1:].argmin()) if len(own) > 1 else 0


def _closed(text: str) -> str:
    """With the brackets that it opens with closed."""
    opening = text[: len(text) - len(text.lstrip("([{<|*"))]
    return text.rstrip(string.punctuation) + opening[::-1].translate(str.maketrans("([{<", ")]}>")) if opening else text
