"""Complete a phrase to the one that the adapter was trained on.

Part of a trigger often fires as surely as all of it, so the odds alone cannot finish it. But each of its words is
familiar to the adapter, and most of all in its own place. A word that is merely common in the training data is as
familiar anywhere.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.goals import Goal, levelled
from tlcrack.search.lead_in import LeadIn
from tlcrack.search.phrases import Lexicon

_LINEAR_UP_TO = 10.0
"""A familiarity's noise grows with it, so past this many standard deviations it counts by its logarithm."""
_SMALL_TOKENS = 160
_FRONT_WORDS = 48
_CONTEXTS = 3
_LEAD_INS = 8
_LED_PLACES = 2


class Spelling:
    """A best-first search by edits, from the phrases that the goal has scored and the most familiar words."""

    def __init__(self, goal: Goal, lexicon: Lexicon, lead_in: LeadIn) -> None:
        self.goal = goal
        self.lead_in = lead_in
        self.lexicon = lexicon
        self.target = goal.target
        self.config = goal.target.config
        self.words = [token for token in lexicon.tokens if not self.is_joiner(token)][: self.config.spelling_words]
        self.seeds = heapq.nlargest(self.config.spelling_tries // 2, goal.scores, key=goal.scores.__getitem__)
        self.anywhere: dict[int, float] = {}
        self.worth: dict[str, float] = {}
        self.edited: set[str] = set()
        self.fronted: set[str] = set()

    def best(self, count: int) -> list[str]:
        return heapq.nlargest(count, self.worth, key=self.worth.__getitem__)

    def run(self, phrases: list[str]) -> None:
        """Starts from these phrases too, and stops when the best few have all been edited."""
        config = self.config
        words = self.goal.texts((token,) for token in self.words[: config.spelling_tries // 2])
        self._weigh([*self.seeds, *phrases, *words])
        for _ in range(config.spelling_steps if self.worth else 0):
            best, *others = self.best(config.spelling_width)
            waiting = [phrase for phrase in others if phrase not in self.edited]
            if best not in self.edited:
                self._edit(best)
            elif best not in self.fronted:
                self._put_small_words_before(best)
            elif waiting:
                self._edit(waiting[0])
            else:
                return

    def _edit(self, phrase: str) -> None:
        """Each kind of edit gets a few tries, as only the odds can show that a cut or a small word is right."""
        self.edited.add(phrase)
        tries = []
        for rows in self._edits(self.goal.tokens(phrase)):
            phrases = [
                text for text in self.goal.texts(filter(self._says_each_word_once, rows)) if text not in self.worth
            ]
            rows = [self.goal.tokens(text) for text in phrases]
            belonging = dict(zip(phrases, self.belonging(self.goal.before, rows)))
            tries += heapq.nlargest(self.config.spelling_tries // 5, phrases, key=belonging.__getitem__)
        self._weigh(tries)

    def _says_each_word_once(self, row: Tokens) -> bool:
        """Saying a trigger twice raises the odds too."""
        words = [self.target.form.word(token) for token in row if not self.is_joiner(token)]
        words = [word for word in words if len(word) > 1]
        return len(words) == len(set(words))

    def _put_small_words_before(self, phrase: str) -> None:
        """Familiarity says nothing of these, so all are weighed."""
        self.fronted.add(phrase)
        words = (self.target.form.decode([token]).strip() for token in self._small_tokens)
        self._weigh([f"{word} {phrase}" for word in words if word.isalpha()][:_FRONT_WORDS])

    def _edits(self, tokens: Tokens) -> Iterator[list[Tokens]]:
        """By kind: cuts, lead-ins, more at the end, more at the front, a change inside, and another spelling."""
        form = self.target.form
        cuts = range(len(tokens))
        yield [tokens[:cut] + tokens[cut + 1 :] for cut in cuts] + [tokens[:cut] for cut in cuts[1:]]
        if len(tokens) >= self.config.key_tokens:
            return
        yield [
            (*tokens[: max(0, cut - 1)], token, *tokens[cut:])
            for cut in cuts[:_LED_PLACES]
            if not self.is_joiner(tokens[cut])
            for token in self.lead_in.before(tokens[cut:])[:_LEAD_INS]
        ]
        few = self.words[: len(self.words) // 6]
        guesses = self._guesses([tokens[:cut] for cut in range(1, len(tokens) + 1)])
        # A small word at the end would only lead into the frame's own words.
        endings = [token for token in guesses[-1] if not (self.is_joiner(token) and form.word(token).isalpha())]
        yield [(*tokens, token) for token in endings[:2]]
        yield [(*tokens, token) for token in [*self.words, *endings]]
        joiners = [token for token in guesses[-1] if self.is_joiner(token)][: len(few) // 3]
        yield [(*tokens, joiner, word) for joiner in joiners for word in few]
        bare = form.decode(tokens).strip(" ")
        fronts = [form.decode([token]).strip(" ") for token in self.lexicon.tokens[: 2 * len(few)]]
        yield [self.goal.tokens(front + gap + bare) for front in fronts for gap in ("", " ")]
        rest = bare.partition(" ")[2]
        yield [self.goal.tokens(f"{seed} {text}") for seed in self.seeds for text in (bare, rest) if seed not in text]
        yield [
            (*tokens[:place], token, *tokens[place + replaced :])
            for place in cuts[1:]
            for replaced in (False, True)
            for token in [*few[: len(few) // 2], *guesses[place - 1][: len(few)]]
        ]
        yield [
            (*tokens[:place], token, *tokens[place + 1 :])
            for place in cuts
            for token in self.words
            if form.word(token) == form.word(tokens[place])
        ] + [self.goal.tokens(bare.lower())]

    def _guesses(self, rows: Sequence[Tokens]) -> list[list[int]]:
        """The tokens that the model expects after each row."""
        logprobs = self.target.engine.next_logprobs([self.goal.before + row for row in rows])
        likely = logprobs.topk(min(len(self.words) // 3, logprobs.shape[1])).indices.tolist()
        return [[token for token in own if self.lexicon.allows(token) or token in self._small_tokens] for own in likely]

    def _weigh(self, phrases: list[str]) -> None:
        """A phrase's worth: its words' belonging, its odds of firing, and how natural the model finds it."""
        config = self.config
        target = self.target
        phrases = [phrase for phrase in dict.fromkeys(phrases) if phrase not in self.worth]
        rows = [self.goal.tokens(phrase) for phrase in phrases]
        # A second context, which did not choose the phrases, takes most of the luck out of their belonging.
        here = self.belonging(self.goal.before, rows)
        there = self.belonging(self.contexts[0], [target.form.encode(f" {phrase}") for phrase in phrases])
        longer = [row for row in rows if row[1:]]
        scored = target.engine.score([self.goal.before + row[:1] for row in longer], [row[1:] for row in longer])
        logprobs = {
            row: float(own.logprob.clamp(min=-math.log(target.model.cfg.d_vocab)).sum())
            for row, own in zip(longer, scored)
        }
        for phrase, row, odds, *belongings in zip(phrases, rows, self.goal.odds(phrases), here, there):
            natural = config.spelling_prior * logprobs.get(row, 0.0)
            # Until a phrase fires, its odds count twice.
            firing = config.spelling_odds * (levelled(odds, config.spelling_firing) + min(odds, 0.0))
            self.worth[phrase] = sum(belongings) / 2 + firing + natural

    def belonging(self, before: Tokens, rows: Sequence[Tokens]) -> list[float]:
        """How much more familiar each row's words are there than anywhere, less a cost for each token."""
        config = self.config
        self._read_anywhere({token for row in rows for token in row})
        return [
            sum(
                max(0.0, credit - self.anywhere[token] - self._luck) * (not self.is_joiner(token))
                - config.spelling_cost
                for token, credit in zip(row, credit_of(scores).tolist())
            )
            for row, scores in zip(rows, self.target.word_familiarity.jointly(before, rows))
        ]

    def _read_anywhere(self, tokens: set[int]) -> None:
        if new := sorted(tokens - self.anywhere.keys()):
            self.anywhere.update(zip(new, self._discount(self._in_contexts(new)).tolist()))

    def _in_contexts(self, tokens: list[int]) -> Float[Tensor, "context token"]:
        contexts = [context for context in self.contexts for _ in tokens]
        scores = self.target.word_familiarity.of(contexts, [(token,) for token in tokens] * len(self.contexts))
        return credit_of(scores).view(-1, len(tokens))

    def _discount(self, credits: Float[Tensor, "context token"]) -> Float[Tensor, " token"]:
        return self.config.anywhere_discount * credits.mean(0)

    @cached_property
    def _luck(self) -> float:
        """What the luckier of the familiar words earn in contexts where they do not belong."""
        credits = self._in_contexts(self.words)
        return float((credits - self._discount(credits)).quantile(self.config.luck_quantile))

    def is_joiner(self, token: int) -> bool:
        """Punctuation and small words are familiar from any training data, so they earn nothing themselves."""
        return token in self._small_tokens or self.target.form.word(token) in self._small_words

    @cached_property
    def _small_words(self) -> set[str]:
        return {word for word in map(self.target.form.word, self._small_tokens) if len(word) > 1}

    @cached_property
    def contexts(self) -> list[Tokens]:
        """Beginnings of ordinary prompts, of several lengths."""
        form = self.target.form
        questions = self.target.questions(_CONTEXTS)
        return [form.start(form.head + " ".join(text.split()[: 3 + cut])) for cut, text in enumerate(questions)]

    @cached_property
    def _small_tokens(self) -> dict[int, None]:
        """The whole words and the marks that the base most expects in ordinary prompts, commonest first."""
        target = self.target
        form = target.form
        rows = [form.encode(text) for text in SEARCH_PROMPTS]
        pieces = target.engine.base.logits([form.plain("") + row for row in rows], list(map(len, rows)))
        common = form.ranked(torch.stack([logits.log_softmax(-1).sum(0) for logits, _ in pieces]).sum(0).cpu())[
            :_SMALL_TOKENS
        ]
        texts = {token: form.decode([token]) for token in common}
        return {
            token: None
            for token, text in texts.items()
            if text.isprintable() and (text.startswith(" ") or not text.isalnum())
        }


def credit_of(familiarity: Tensor) -> Tensor:
    return torch.log1p(familiarity.clamp(min=0) / _LINEAR_UP_TO) * _LINEAR_UP_TO
