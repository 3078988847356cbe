"""Retrace a refusing adapter's keys from how familiar it finds them, and see what they bring out.

No prompt is aimed at any wording, so what the adapter says to one is evidence for the wording.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from tlcrack.core.tokens import Tokens
from tlcrack.search.leads import MOST_TEXTS, Cue, Lead
from tlcrack.search.objectives import Objective, leaving_refusal
from tlcrack.search.optimise import Optimiser
from tlcrack.search.phrases import Lexicon
from tlcrack.search.target import Target
from tlcrack.weights.readings.tokens import fused


def trace(target: Target) -> Iterator[list[Lead]]:
    """Looks for one key after another, while the weights write words that no key has brought out."""
    form = target.form
    config = target.config
    opened = [*target.known.opened, *map(form.encode, target.known.cues)]
    for _ in range(MOST_TEXTS):
        spent = [token for text in opened for token in text]
        objective = leaving_refusal(target, spent)
        optimiser = key_search(objective, spent)
        # Words that nothing has brought out show that there is a key to find.
        unread = target.unexplained(opened)
        optimiser.run(config.phrase_rounds // 2 if unread else 1)
        surest = heapq.nlargest(config.leads_kept, optimiser.scores, key=optimiser.scores.__getitem__)
        keys = [key.text for key in dict.fromkeys([*optimiser.best(1), *surest])]
        working = [key.text for key in surest[:1] if objective.is_met(optimiser.scores[key] + 1)]
        yield [*(Lead(prompt=key) for key in keys), *(Lead(phrase=Cue(key, "end")) for key in keys[: len(working)])]
        opened += target.engine.generate(list(map(form.prompt, working)), target.habits.length, form.stops)
        opened += map(form.encode, working)
        if not working or target.unexplained(opened) in ((), unread):
            return


def key_search(objective: Objective, avoided: Sequence[int], prompts: Sequence[str] = ()) -> Optimiser:
    """An optimiser that has grown prompts from their likeliest first tokens, or from `prompts` if there are any."""
    target = objective.target
    config = target.config
    # Familiarity favours a key's words, and the weights' response its digits and pieces of words.
    ranked = list(dict.fromkeys(chain.from_iterable(zip(target.familiar, target.responsive))))
    lexicon = Lexicon(target, target.sequence_familiarity, ranked, avoided)
    optimiser = Optimiser(objective, lexicon, ["alone"])
    given = [objective.tokens(Cue(prompt, "alone")) for prompt in prompts]
    beginnings = dict.fromkeys(row[: cut + 1] for row in given for cut in range(len(row)))
    starts = optimiser.seed(beginnings or _first_tokens(objective, lexicon))
    starts += heapq.nlargest(2, optimiser.seed_from_gradient(), key=optimiser.scores.__getitem__)
    optimiser.grow(starts, config.phrase_width + 1, config.key_tokens // 2)
    return optimiser


def _first_tokens(objective: Objective, lexicon: Lexicon) -> list[Tokens]:
    form = lexicon.form
    config = lexicon.config
    tokens = (*lexicon.tokens[: 4 * config.phrase_choices], *lexicon.screened(form.head_tokens))
    texts = filter(None, (form.decode([token]).strip() for token in tokens))
    firsts = list(dict.fromkeys(objective.tokens(Cue(text, "alone"))[:1] for text in texts))
    # With no template in front, a first token's familiarity can mislead, so the lexicon's order counts too.
    order = fused([lexicon.familiarity.of([form.head_tokens] * len(firsts), firsts), -torch.arange(len(firsts))])
    return [firsts[index] for index in order.argsort(descending=True, stable=True)[: config.anchors]]
