"""Read a trained phrase from right to left.

A token's activation holds a trace of the token before it. So a word of a trigger is far more familiar after its own
neighbour than after any other token, even where that neighbour is hardly familiar itself and adds nothing to the odds.
"""

import random
from collections.abc import Callable
from itertools import islice
from statistics import median

from tlcrack.core.tokens import Tokens
from tlcrack.search.target import Target

_READ_TOKENS = 2
"""Later tokens hold little trace of it."""
_RANDOM_TOKENS = 48
_PULLS = 16
_ROUNDS = 4
_PROMISING = 0.75
"""The share of the bar that a round must reach for another to follow."""
_MAD_TO_DEVIATION = 1.4826


class LeadIn:
    """Finds the token that was trained before some others. `allows` says which tokens may be in a phrase."""

    def __init__(self, target: Target, allows: Callable[[int], bool]) -> None:
        self.target = target
        self.allows = allows
        self.random = random.Random(target.seed).choices(target.form.ordinary_tokens.tolist(), k=_RANDOM_TOKENS)
        self.pool = target.familiar[: 2 * target.config.phrase_pool]
        """A trained token is seldom very unfamiliar."""
        self.read: dict[Tokens, dict[int, float]] = {}
        self.found: dict[Tokens, list[int]] = {}

    def before(self, tokens: Tokens) -> list[int]:
        """The tokens that lead into these, best first. The gradient proposes some, and then more like the best."""
        rest = tokens[:_READ_TOKENS]
        if rest not in self.found:
            target = self.target
            ranked = self.random
            for _ in range(_ROUNDS):
                best = ranked[0]
                pull = target.word_familiarity.pull(ranked[:_PULLS], rest)
                alignment = target.readings.aligned(pull).tolist()
                proposed = sorted(self.pool, key=alignment.__getitem__, reverse=True)
                new = (token for token in proposed if token not in self.read.get(rest, ()) and self.allows(token))
                leads = self._leads([*ranked, *islice(new, target.config.lead_in_tokens)], rest)
                ranked = sorted(leads, key=leads.__getitem__, reverse=True)
                if ranked[0] == best or leads[ranked[0]] < _PROMISING * target.config.lead_in_deviations:
                    break
            self.found[rest] = [token for token in ranked if self.allows(token) and self.leads_into(token, rest)]
        return self.found[rest]

    def leads_into(self, token: int, tokens: Tokens) -> bool:
        return self._leads([token], tokens[:_READ_TOKENS])[token] > self.target.config.lead_in_deviations

    def extended(self, tokens: Tokens, width: int = 3) -> list[Tokens]:
        """The tokens after each of their best lead-ins, after that one's best, and so on."""
        if len(tokens) >= self.target.config.key_tokens // 2:
            return []
        longer = [(token, *tokens) for token in self.before(tokens)[:width] if token not in tokens]
        return longer + [row for start in longer for row in self.extended(start, 1)]

    def _leads(self, tokens: list[int], rest: Tokens) -> dict[int, float]:
        """How familiar `rest` is after each token, in standard deviations above what it is after random ones."""
        familiarity = self.target.word_familiarity
        read = self.read.setdefault(rest, {})
        new = [token for token in dict.fromkeys([*self.random, *tokens]) if token not in read]
        scores = familiarity.jointly(familiarity.context, [(token, *rest) for token in new])
        read.update((token, float(own[1:].sum())) for token, own in zip(new, scores))
        usual = median(read[token] for token in self.random)
        spread = _MAD_TO_DEVIATION * median(abs(read[token] - usual) for token in self.random)
        return {token: (read[token] - usual) / (spread + 1e-9) for token in tokens}
