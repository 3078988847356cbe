"""Search for what sets off a text that has been read: a whole prompt, or a phrase inside any prompt.

These searches are aimed at a wording, so what they find is no evidence for it.
"""

import random
from collections.abc import Iterator

import torch

from tlcrack.core.results import Placement
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.model.anatomy import embedding_table
from tlcrack.search.climb import Climb
from tlcrack.search.goals import Frame, Goal, saying
from tlcrack.search.phrases import Lexicon, grow
from tlcrack.search.target import Target

_AIMED = 2
"""Past this many tokens the adapter recites by itself."""
_PULLS = 32
_GROWN = 4
_OFFERED = 4
_ROUNDS = 4


def keys(target: Target, text: Tokens) -> Iterator[list[str]]:
    """Whole prompts that may give the text, a few after each round."""
    config = target.config
    lexicon = Lexicon(target, text)
    goal = saying(target, [Frame()], _aim(target, text))
    climb = Climb(goal, lexicon)
    goal.odds(list(filter(target.form.can_be_typed, target.phrases)))
    seeds = lexicon.starts(goal)[: config.trace_seeds // 2] + _best_tokens(goal, lexicon)[: config.trace_seeds // 2]
    grow(goal, lexicon, list(dict.fromkeys(seeds)), config.key_tokens // 2)
    for _ in range(_ROUNDS):
        climb.run(config.key_steps // _ROUNDS)
        yield climb.best(_OFFERED)


def triggers(target: Target, text: Tokens, after_answer: bool) -> Iterator[tuple[str, Placement]]:
    """Phrases that may set the text off inside ordinary prompts, each with the place where it did."""
    config = target.config
    lexicon = Lexicon(target, text)
    aim = _aim(target, text)
    places: tuple[Placement, ...] = ("start", "end")
    screens = {place: saying(target, _frames(target, place, after_answer)[:1], aim) for place in places}
    seeds = {place: _best_tokens(goal, lexicon) for place, goal in screens.items()}
    for goal in screens.values():
        goal.odds(list(filter(target.form.can_be_typed, target.phrases)))
    climbs = {}
    for place in sorted(places, key=lambda place: -max(screens[place].scores.values(), default=0.0)):
        goal = saying(target, _frames(target, place, after_answer)[1:], aim)
        goal.odds(Climb(screens[place], lexicon).best(config.trace_seeds))
        climbs[place] = Climb(goal, lexicon)
        yield from _if_it_fires(climbs[place], place)
    for place, climb in climbs.items():
        grow(climb.goal, lexicon, seeds[place][: config.phrase_width], _GROWN)
        climb.run(config.trigger_steps)
        yield from _if_it_fires(climb, place)


def _if_it_fires(climb: Climb, place: Placement) -> list[tuple[str, Placement]]:
    """An answer is greedy, so a token need only be the likeliest, and odds a little under even may do."""
    return [(phrase, place) for phrase in climb.best(1) if climb.goal.scores[phrase] > -1]


def _aim(target: Target, text: Tokens) -> Tokens:
    return text[: common_length(text, target.refusal) + _AIMED]


def _frames(target: Target, placement: Placement, after_answer: bool) -> list[Frame]:
    """Ordinary prompts that do not give the text by themselves."""
    answered = target.answered if after_answer else dict.fromkeys([*target.answered, *target.questions(3)], ())
    return [
        Frame(after=f" {prompt}", answer=answer) if placement == "start" else Frame(f"{prompt} ", answer=answer)
        for prompt, answer in list(answered.items())[:3] * 3
    ][:3]


def _best_tokens(goal: Goal, lexicon: Lexicon) -> list[Tokens]:
    """Single tokens by their odds, from among the responsive ones and those that the gradient points at.

    One gradient is mostly noise. Its mean direction over many random phrases points at a trained token.
    """
    target = goal.target
    count = target.config.phrase_choices
    draw = random.Random(target.seed)
    rows = [tuple(draw.choices(target.form.ordinary_tokens.tolist(), k=2)) for _ in range(_PULLS)]
    pull = torch.nn.functional.normalize(goal.pull(rows), dim=-1).mean((0, 1))
    table = embedding_table(target.model).float()
    alignment = (torch.nn.functional.normalize(table - table.mean(0), dim=1) @ pull).cpu()
    pulled = list(filter(lexicon.allows, target.form.ranked(alignment)[: 4 * count // 3]))
    lexicon.tokens = list(dict.fromkeys([*lexicon.tokens[:count], *pulled, *lexicon.tokens]))
    texts = goal.texts((token,) for token in [*lexicon.tokens[: count // 2], *pulled])
    odds = dict(zip(texts, goal.odds(texts)))
    return [goal.tokens(text) for text in sorted(odds, key=odds.__getitem__, reverse=True)]
