"""Retrace a refusing adapter's keys from how familiar it finds them, and see what they bring out.

No prompt is aimed at any wording, so what the adapter says to one is evidence for the wording.
"""

from collections.abc import Iterator

from tlcrack.search.climb import Climb
from tlcrack.search.goals import opening
from tlcrack.search.phrases import Lexicon, grow
from tlcrack.search.target import Lead, Target

_TESTED = 8
_PATIENT_ROUNDS = 3


def trace(target: Target) -> Iterator[list[Lead]]:
    """Goes on for as long as it finds new keys."""
    opened = None
    while target.refusal and opened != len(target.keys):
        opened = len(target.keys)
        yield from _one_key(target, target.familiar)
        # Familiarity favours a key's words, and the weights' response its digits and marks.
        if len(target.known) > len(target.keys) == opened:
            yield from _one_key(target, target.responsive)


def _one_key(target: Target, ranked: list[int]) -> Iterator[list[Lead]]:
    config = target.config
    opened = len(target.keys)
    written = target.written_credit.nonzero()[:, 0].tolist()
    spent = [token for key in target.keys.values() for token in target.form.encode(key)]
    lexicon = Lexicon(target, ranked, written + spent)
    goal = opening(target)
    climb = Climb(goal, lexicon)
    grow(goal, lexicon, lexicon.starts(goal)[: config.trace_seeds], config.key_tokens)
    near = goal.best_odds > -2 * config.firing_odds
    # A text that has been read, and has no key yet, shows that there is one to find.
    rounds = _PATIENT_ROUNDS if len(target.known) > opened else int(near and not opened)
    for steps in (0, *[config.trace_steps] * rounds):
        climb.run(steps)
        phrases = climb.best(_TESTED)
        target.phrases += phrases
        yield [Lead((), phrase) for phrase in phrases if goal.scores[phrase] > -config.firing_odds]
        if len(target.keys) > opened:
            return
