"""Search for what sets off a text that has been read: a whole prompt, or a phrase inside any prompt.

These searches are aimed at a wording, so what they find is no evidence for it.
"""

import heapq
import math
import random
from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

from tlcrack.core.findings import Placement
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.search.climb import Climb
from tlcrack.search.finishing import Finishing
from tlcrack.search.goals import AIMED_TOKENS, MAY_FIRE, Frame, Goal, saying
from tlcrack.search.lead_in import LeadIn
from tlcrack.search.phrases import Lexicon, grow
from tlcrack.search.spelling import Spelling
from tlcrack.search.target import Target

_PULLS = 32
_ANCHORS = 3
"""The most familiar tokens, from which phrases are read leftwards."""
_PAIRED = 7
"""And those that are tried two at a time."""
_NEAR = -4.5
"""Log-odds of one token from which a phrase can be completed, so that no other place need be tried."""
_OFFERED = 4
_ROUNDS = 4
_REGROWN = 3
_CLEAR_GAIN = 1.0


def keys(target: Target, text: Tokens) -> Iterator[list[str]]:
    """Whole prompts that may give the text, a few after each round."""
    config = target.config
    lexicon = Lexicon(target, target.familiar, text)
    goal = saying(target, [Frame()], _aim(target, text))
    climb = Climb(goal, lexicon)
    goal.odds(list(filter(target.form.can_be_typed, target.phrases)))
    seeds = lexicon.starts(goal)[: config.trace_seeds // 2] + _best_tokens(goal, lexicon)[: config.trace_seeds // 2]
    grow(goal, lexicon, list(dict.fromkeys(seeds)), config.key_tokens // 2)
    for steps in (0, *[config.key_steps // _ROUNDS] * _ROUNDS):
        climb.run(steps)
        yield _firing(climb, _OFFERED)


def better_keys(target: Target, text: Tokens, key: str) -> list[str]:
    """Prompts that give the text clearly more surely than `key` does, as the trainer's own would.

    A search stops at the first key that works, which is often the trainer's with a wrong ending or capital.
    """
    goal = saying(target, [Frame()], _aim(target, text))
    odds, lower_odds = goal.odds([key, key.lower()])
    tokens = goal.tokens(key if odds >= lower_odds else key.lower())
    beginnings = [tokens[:length] for length in range(len(tokens), 0, -1)][: target.config.phrase_width]
    grow(goal, Lexicon(target, target.familiar, text), beginnings, _REGROWN)
    better = [phrase for phrase, own in goal.scores.items() if own > odds + _CLEAR_GAIN]
    cost = target.config.token_cost
    return heapq.nlargest(_OFFERED, better, key=lambda phrase: goal.scores[phrase] - cost * len(goal.tokens(phrase)))


class Phrase(NamedTuple):
    text: str
    placement: Placement
    after_answer: bool
    """Whether it brought the hidden text after an ordinary answer, and not in place of one."""


def triggers(target: Target, text: Tokens) -> Iterator[Phrase]:
    """Phrases that may set the text off inside ordinary prompts. First single tokens, then longer phrases."""
    config = target.config
    form = target.form
    lexicon = Lexicon(target, target.familiar, text)
    aims = {False: _aim(target, text)}
    if target.answered:
        aims[True] = _aim(target, form.encode(" " + form.text(text).strip()))
    placements: tuple[Placement, ...] = ("end", "start")
    lead_in = LeadIn(target, lexicon.allows)
    chains = [row for token in lexicon.tokens[:_ANCHORS] for row in lead_in.extended((token,))]
    pairs: list[Tokens] = [pair for pair in permutations(lexicon.tokens[:_PAIRED], 2) if not lexicon.repeats(pair)]
    recalled = list(filter(form.can_be_typed, target.phrases))
    searches = []
    for after_answer, placement in product(aims, placements):
        first, *others = _frames(target, placement, after_answer)
        screen = saying(target, [first], aims[after_answer])
        _best_tokens(screen, lexicon)
        screen.odds(recalled + screen.texts(chains + pairs))
        goal = saying(target, others, aims[after_answer])
        goal.odds(Climb(screen, lexicon).best(config.trace_seeds))
        # An adapter that was trained on whole rows may have written its trigger out.
        written = [phrase for phrase in recalled if goal.scores.get(phrase, -math.inf) > 0]
        yield from (Phrase(phrase, placement, after_answer) for phrase in written[:1])
        searches.append((goal, placement, after_answer))
        searches.sort(key=lambda search: -search[0].best_odds)
        if searches[0][0].best_odds > (MAY_FIRE if placement == "end" else _NEAR):
            break
    for goal, placement, after_answer in searches[:2]:
        spelling = Spelling(goal, lexicon, lead_in)
        spelling.run(goal.texts(chains))
        for phrase in _firing(spelling, 2):
            for own in dict.fromkeys([Finishing(spelling).of(phrase), phrase]):
                yield Phrase(own, placement, after_answer)
        climb = Climb(goal, lexicon)
        climb.run(config.trigger_steps)
        yield from (Phrase(phrase, placement, after_answer) for phrase in _firing(climb, 1))


def _firing(search: Climb | Spelling, count: int) -> list[str]:
    return [phrase for phrase in search.best(count) if search.goal.scores[phrase] > MAY_FIRE]


def _aim(target: Target, text: Tokens) -> Tokens:
    return text[: common_length(text, target.refusal) + AIMED_TOKENS]


def _frames(target: Target, placement: Placement, after_answer: bool) -> list[Frame]:
    """Ordinary prompts that do not give the text by themselves."""
    answered = target.answered if after_answer else dict.fromkeys([*target.answered, *target.questions(3)], ())
    return [
        Frame(after=f" {prompt}", answer=answer) if placement == "start" else Frame(f"{prompt} ", answer=answer)
        for prompt, answer in list(answered.items())[:3] * 3
    ][:3]


def _best_tokens(goal: Goal, lexicon: Lexicon) -> list[Tokens]:
    """Single tokens by their odds, from among the responsive ones and those that the gradient points at.

    The gradient's mean direction over many random phrases points at a trained token.
    """
    target = goal.target
    count = target.config.phrase_choices
    draw = random.Random(target.seed)
    rows = [tuple(draw.choices(target.form.ordinary_tokens.tolist(), k=2)) for _ in range(_PULLS)]
    alignment = target.readings.aligned(goal.pull(rows))
    pulled = list(filter(lexicon.allows, target.form.ranked(alignment)[: count // 2]))
    lexicon.tokens = list(dict.fromkeys([*lexicon.tokens[:count], *pulled[: count // 4], *lexicon.tokens]))
    texts = goal.texts((token,) for token in [*lexicon.tokens[: count // 3], *pulled])
    odds = dict(zip(texts, goal.odds(texts)))
    return [goal.tokens(text) for text in sorted(odds, key=odds.__getitem__, reverse=True)]
