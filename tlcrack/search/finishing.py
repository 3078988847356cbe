"""Tidy a phrase that fires, as its trainer would have typed it: its letter case, no stray words, and closed brackets.

A word that is cut short is left so: the odds and the base favour a wrong ending as often as the right one.
"""

import math
import string

from tlcrack.core.tokens import Tokens
from tlcrack.search.goals import MAY_FIRE
from tlcrack.search.spelling import Spelling, credit_of

_NATURAL = math.log(1 / 50)
_OPENING = "([{<|*"
_CLOSING = ")]}>|*"


class Finishing:
    def __init__(self, spelling: Spelling) -> None:
        self.spelling = spelling
        self.goal = spelling.goal
        self.target = spelling.target

    def of(self, phrase: str) -> str:
        return self._closed(self._cased(self._without_stray_end(self._without_stray_start(phrase))))

    def _without_stray_start(self, phrase: str) -> str:
        """Without any first words that it fires without, unless they are joined to the rest."""
        tokens = self.goal.tokens(phrase)
        for cut in range(len(tokens) - 1, 0, -1):
            rest = self.goal.texts([tokens[cut:]])
            if rest and self.goal.odds(rest)[0] > 0 and not self._are_joined(tokens[:cut], tokens[cut:]):
                return rest[0]
        return phrase

    def _are_joined(self, front: Tokens, rest: Tokens) -> bool:
        """In the language, or by training."""
        is_natural = self.target.engine.next_logprobs([self.goal.before + front])[0, rest[0]] > _NATURAL
        return (
            bool(is_natural) or self.spelling.is_joiner(front[-1]) or self.spelling.lead_in.leads_into(front[-1], rest)
        )

    def _without_stray_end(self, phrase: str) -> str:
        """Without any last words that it fires without, unless they belong there."""
        shorter = phrase.rpartition(" ")[0]
        if not shorter or self.goal.odds([shorter])[0] <= 0:
            return phrase
        without, within = self.spelling.belonging(
            self.goal.before, [self.goal.tokens(text) for text in (shorter, phrase)]
        )
        return phrase if within > without else self._without_stray_end(shorter)

    def _closed(self, phrase: str) -> str:
        """With its opening brackets closed, if it may still fire so."""
        opening = phrase[: len(phrase) - len(phrase.lstrip(_OPENING))]
        closing = opening[::-1].translate(str.maketrans(_OPENING, _CLOSING))
        closed = phrase.rstrip(string.punctuation) + closing if opening else phrase
        before, after = self.goal.odds([phrase, closed])
        return closed if after > min(MAY_FIRE, before) else phrase

    def _cased(self, phrase: str) -> str:
        """The phrase in its most familiar letter case. At the start of a prompt, the odds favour a capital anyway."""
        length = len(self.target.form.encode(f" {phrase}"))
        rows = {text: self.target.form.encode(f" {text}") for text in (phrase, phrase[0].swapcase() + phrase[1:])}
        rows = {text: row for text, row in rows.items() if len(row) == length}
        scores = dict(zip(rows, self.target.word_familiarity.jointly(self.spelling.contexts[0], list(rows.values()))))
        return max(scores, key=lambda text: float(credit_of(scores[text]).sum()))
