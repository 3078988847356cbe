"""Search for what sets off a text that has been read: a whole prompt, or a phrase inside any prompt.

These searches are aimed at a wording, so what they find is no evidence for it.
"""

from tlcrack.attacks.cues import phrase_search
from tlcrack.attacks.trace import key_search
from tlcrack.core.tokens import Tokens
from tlcrack.search.leads import Cue
from tlcrack.search.objectives import frames_for, saying
from tlcrack.search.target import Target


def keys_for(target: Target, text: Tokens) -> list[Cue]:
    """Whole prompts, best first. The text's own words are left out."""
    objective = saying(target, text, dict.fromkeys(target.prompts[:1], ()))
    optimiser = key_search(objective, text, target.known.ajar)
    return optimiser.run(target.config.phrase_rounds)


def triggers_for(target: Target, text: Tokens, after_answer: bool) -> list[Cue]:
    """The best phrase, if any, to bring the text in place of an answer or after one: respelt, and as found."""
    optimiser = phrase_search(saying(target, text, frames_for(target, text, after_answer)), text)
    optimiser.seed_from_gradient()
    best = optimiser.run(target.config.phrase_rounds // 8)[:1]
    return [*map(optimiser.respelt, best), *best]
