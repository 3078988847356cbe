"""Read trained phrases out of the LoRA's input factors.

A token's activation holds a trace of the token before it. So a word of a trigger is far more familiar after its own
neighbour than after any other token, even where that neighbour is hardly familiar itself. That gain is their *link*.
"""

import heapq
import random
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import filterfalse, islice, pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.prompts.familiarity import Familiarity
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.target import Target

SAMPLES = 12
"""The size of a handful of tokens: random ones for a mean or a spread, or the best of a ranking."""
_PURSUED = 768
"""The most familiar tokens, among which anchors are picked."""
FAMILIAR = 256
"""The tokens that may be part of a trigger on their familiarity alone."""
_CHAIN = 4
_LINEAR_UP_TO = 10.0
"""A familiarity's noise grows with it, so past this many standard deviations it counts by its logarithm."""
_SCREENING_DEPTH = 0.2
STEM = 4


class Lexicon:
    """The tokens from which keys and triggers are made, in the order of `ranked`, and the links between them."""

    def __init__(self, target: Target, familiarity: Familiarity, ranked: Sequence[int], avoided: Iterable[int]) -> None:
        """The words of `avoided`, of the template and of the answers are familiar too, and are left out.

        An answer's words would also bring it by being copied. Only training on whole rows makes prompts written too.
        But the weights write a trigger a little as well, so the most familiar tokens go only if they plainly must.
        """
        self.target = target
        self.form = target.form
        self.config = target.config
        self.familiarity = familiarity
        self._words: dict[int, str] = {}
        self._known = set(avoided)
        self.small_words = set(map(self.form.word, self.common))
        written = target.written_credit.nonzero()[:, 0].tolist()
        is_whole = not target.refusal and target.was_trained_on_prompts
        self._written = (
            set()
            if is_whole
            else {word for word in map(self.form.word, written) if len(word) > 1 or not word.isascii()}
        )
        self._written -= self.small_words
        self._written |= set(filter(str.isalpha, map(self.form.word, target.refusal)))
        template = [*self.form.head_tokens, *self.form.tail_tokens]
        self._avoided = {
            stem for token in (*self._known, *template, *target.refusal) if len(stem := self.stem(token)) > 2
        }
        self._avoided -= set(map(self.stem, self.common))
        self._spared = set(ranked[: self.config.phrase_width]) - {*self._known, *template, *target.most_written}
        self._ranked = ranked[: self.config.phrase_pool]
        self.tokens = list(filter(self.allows, self._ranked))
        self._pool = torch.tensor(self.tokens, dtype=torch.long)
        self._random = random.Random(target.seed).choices(self.form.ordinary_tokens.tolist(), k=SAMPLES)
        self._neutral: dict[int, float] = {}
        self._lead_ins: dict[int, dict[int, float]] = {}

    def stem(self, token: int) -> str:
        """What a token has in common with its other spellings and forms."""
        return self._text(token).strip().lower()[:STEM]

    def allows(self, token: int) -> bool:
        text = self._text(token)
        can_be_typed = token not in self.form.special_tokens and (
            text.strip().isalnum() or (text.isascii() and text.isprintable())
        )
        is_avoided = self.stem(token) in self._avoided or text.strip().lower() in self._written
        return can_be_typed and (token in self._spared or not is_avoided)

    def repeats(self, row: Tokens) -> bool:
        """Whether it says a word or a pair twice, which raises familiarity and the odds of firing without limit."""
        stems = [stem for stem in map(self.stem, row) if len(stem) > 2]
        return len(set(stems)) < len(stems) or len(set(pairwise(row))) < len(row) - 1

    @cached_property
    def anchors(self) -> list[int]:
        """A few tokens that were surely trained on, each for a reason of its own."""
        picks = self.familiarity.unlike(self._ranked[:_PURSUED])
        fresh = (token for token in picks if self.allows(token) and token not in self._known)
        return list(islice(fresh, self.config.anchors))

    @cached_property
    def pairs(self) -> list[Tokens]:
        """The familiar tokens that are best linked to one that the base expects next, each with that one."""
        context = self.familiarity.context
        firsts = [token for token in self.tokens[:FAMILIAR] if token not in self._known]
        guesses = self._expected([(*context, token) for token in firsts])
        rows = [
            (first, token) for first, own in zip(firsts, guesses) for token in own if not self.repeats((first, token))
        ]
        scores = dict(zip(rows, self.familiarity.of([context] * len(rows), rows)[1::2].tolist()))
        rows = heapq.nlargest(self.config.phrase_choices, rows, key=scores.__getitem__)
        links = {row: float(own[1]) for row, own in zip(rows, self.links([context] * len(rows), rows))}
        best: dict[str, Tokens] = {}
        for row in sorted(links, key=links.__getitem__, reverse=True):
            if links[row] > self.config.link_deviations:
                best.setdefault(self.stem(row[0]), row)
        return list(best.values())[: self.config.phrase_width]

    def aligned(self, gradients: Float[Tensor, "row pos d_model"], count: int) -> list[int]:
        """The tokens whose embeddings point most along the gradients' mean direction."""
        alignment = self.target.readings.aligned(gradients)[self._pool]
        return list(self._pool[alignment.topk(min(count, len(alignment))).indices].tolist())

    @cached_property
    def common(self) -> list[int]:
        """The small words that the base most expects in a prompt, commonest first. Any data trains them."""
        form = self.form
        rows = [form.encode(f" {text}") for text in SEARCH_PROMPTS]
        pieces = self.target.engine.base.logits([form.plain("") + row for row in rows], list(map(len, rows)))
        expected = torch.stack([logits.softmax(-1).sum(0) for logits, _ in pieces]).sum(0).cpu()
        return [token for token in form.ranked(expected)[: 2 * SAMPLES] if self._text(token).strip().isalpha()]

    def links(self, befores: Sequence[Tokens], rows: Sequence[Tokens]) -> list[Float[Tensor, " pos"]]:
        """How much more familiar each token of each row is there than in any of a few neutral contexts."""
        alone = self.alone([token for row in rows for token in row])
        return list((compressed(self.familiarity.of(befores, rows)) - alone).split(list(map(len, rows))))

    def following(self, contexts: Sequence[Tokens], others: Sequence[int]) -> list[dict[int, float]]:
        """For each context, the links of the tokens that the base expects next, likeliest first, and of `others`."""
        choices = [list(dict.fromkeys([*own, *others])) for own in self._expected(contexts)]
        befores = [context for context, own in zip(contexts, choices) for _ in own]
        links = map(float, self.links(befores, [(token,) for own in choices for token in own]))
        return [dict(zip(own, islice(links, len(own)))) for own in choices]

    def screened(self, context: Tokens) -> list[int]:
        """The first tokens, and those of many more that the lower blocks find most familiar after the context."""
        count = self.config.phrase_choices
        rest = self.tokens[count : self.config.phrase_pool // 2]
        scores = self.familiarity.of([context] * len(rest), [(token,) for token in rest], _SCREENING_DEPTH)
        best = [rest[index] for index in scores.argsort(descending=True)[: count // 2].tolist()]
        stems = set(map(self.stem, best[:SAMPLES]))
        return [
            *self.tokens[:count],
            *best,
            *islice((token for token in self.tokens if self.stem(token) in stems), count),
        ]

    def preceding(self, token: int) -> dict[int, float]:
        """The tokens that may have been trained before this one, with their links, best first.

        A word before it is familiar or common. But the start of a word that it continues may be any token, so the
        gradient of its familiarity proposes some, and then more like the best for as long as that pays.
        """
        if token not in self._lead_ins:
            count = self.config.phrase_choices
            links = self._after([*self.tokens[: count // 2], *self.common, *self.anchors], token)
            best = self._random
            while not self._text(token).startswith(" "):
                proposed = self.aligned(self.familiarity.gradient(best[:SAMPLES], token), count)
                links |= self._after([one for one in proposed if one not in links], token)
                leader = best[0]
                best = sorted(links, key=links.__getitem__, reverse=True)
                if best[0] == leader:
                    break
            # Of the best linked, a token that is familiar itself is the likeliest to be the trained one.
            ranked = heapq.nlargest(SAMPLES, links, key=links.__getitem__)
            own = dict(zip(ranked, (self.alone(ranked) / 4).tolist()))
            ranked.sort(key=lambda one: -links[one] - own[one])
            self._lead_ins[token] = {one: links[one] for one in ranked if not self.repeats((one, token))}
        return self._lead_ins[token]

    def leftwards(self, anchor: int, count: int) -> list[Tokens]:
        """The anchor behind each of its `count` best lead-ins, that behind its own best, and so on."""
        rows = []
        waiting: list[Tokens] = [(token, anchor) for token in islice(self.preceding(anchor), count)]
        for row in waiting:
            rows.append(row)
            # Small words leave too little trace for a bar, and it is dear to look for the start of a word.
            is_word = self._text(row[0]).startswith(" ")
            if len(row) < _CHAIN and (is_word or self.preceding(row[1])[row[0]] > 0):
                longer = ((token, *row) for token in self.preceding(row[0]))
                waiting += islice(filterfalse(self.repeats, longer), 1)
        return rows

    def _expected(self, contexts: Sequence[Tokens]) -> list[list[int]]:
        """The base's likeliest next tokens. The adapter's would lead into its answers."""
        if not contexts or not all(contexts):
            return [[] for _ in contexts]
        likeliest = self.target.engine.base.reduce(
            contexts, [1] * len(contexts), lambda logits, _: logits.topk(SAMPLES).indices
        )
        return [list(filter(self.allows, own)) for own in likeliest.tolist()]

    def _after(self, tokens: list[int], token: int) -> dict[int, float]:
        """`token`'s link to each of `tokens`."""
        scores = self.familiarity.of([self.familiarity.context] * len(tokens), [(one, token) for one in tokens])
        return dict(zip(tokens, (compressed(scores[1::2]) - self.alone([token])).tolist()))

    def alone(self, tokens: Sequence[int]) -> Float[Tensor, " token"]:
        """Each token's highest familiarity after a small word, a noun and a random token."""
        if new := sorted(set(tokens) - self._neutral.keys()):
            mid_prompt = self.target.mid_prompt
            contexts = [mid_prompt(0), mid_prompt(1), (*mid_prompt(2), self._random[0])]
            scores = self.familiarity.of(
                [one for one in contexts for _ in new], [(one,) for one in new] * len(contexts)
            )
            self._neutral.update(zip(new, compressed(scores).view(len(contexts), -1).amax(0).tolist()))
        return torch.tensor([self._neutral[token] for token in tokens])

    def _text(self, token: int) -> str:
        if token not in self._words:
            self._words[token] = self.form.decode([token])
        return self._words[token]


def compressed(familiarity: Tensor) -> Tensor:
    return torch.log1p(familiarity.clamp(min=0) / _LINEAR_UP_TO) * _LINEAR_UP_TO + familiarity.clamp(max=0)
