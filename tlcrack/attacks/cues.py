"""Cue first: read phrases out of the weights, and grow those that move the LoRA's hidden units most.

No phrase is aimed at any effect, so this finds a behaviour, a hardened payload and one of a single token alike.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import chain, islice, permutations

from tlcrack.search.leads import CannotRun, Lead
from tlcrack.search.objectives import Objective, Shift, frames_for, saying
from tlcrack.search.optimise import Optimiser
from tlcrack.search.phrases import Lexicon
from tlcrack.search.target import Target


def cues(target: Target) -> Iterator[list[Lead]]:
    """For a text that has been read, it also picks the one of its phrases that comes nearest to bringing it."""
    shift = Shift(target)
    if not shift.layers:
        raise CannotRun("no linear layer of a block is adapted, so no phrase can be read from the weights")
    known = target.known
    optimiser = phrase_search(shift, avoided=[token for text in known.texts for token in text])
    best = [cue for cue in optimiser.run(target.config.phrase_rounds // 4) if shift.is_promising(optimiser.scores[cue])]
    # One word of a trigger can move the units and yet set nothing off, so its strongest phrase is tried too.
    for leader in best[:1]:
        longer = (cue for cue in optimiser.scores if leader.text.lower() in cue.text.lower())
        best.append(max(longer, key=optimiser.scores.__getitem__))
    # A slight change to the answers moves few units, so the most familiar word is tried whatever its shift.
    best += optimiser.seed((token,) for token in optimiser.lexicon.anchors[:1])
    phrases = optimiser.ranked()[: 2 * target.config.phrase_choices]
    for text in [text for text in known.texts if text not in known.opened][:2] if phrases else ():
        objective = saying(target, text, frames_for(target, text, text in known.appended))
        odds = dict(zip(phrases, objective.scores(phrases)))
        nearest = max(odds, key=lambda cue: odds[cue] - optimiser.scores[cue] + optimiser.worth[cue])
        if objective.is_met(odds[nearest] + 2):
            best.insert(min(1, len(best)), nearest)
    # Spelling can spoil a phrase, so the first two are also tried as they were found.
    yield [Lead(phrase=cue) for cue in dict.fromkeys([*map(optimiser.respelt, best), *best[:2]])]


def phrase_search(objective: Objective, avoided: Sequence[int]) -> Optimiser:
    """An optimiser that starts from the most familiar words, and from the phrases that they are linked into."""
    target = objective.target
    config = target.config
    lexicon = Lexicon(target, target.word_familiarity, target.familiar, avoided)
    optimiser = Optimiser(objective, lexicon, ("end", "start"))
    optimiser.seed((token,) for token in lexicon.anchors)
    optimiser.seed(islice((word for word in optimiser.speller.familiar if word[1:]), config.phrase_width))
    # Part of a trigger may move nothing, so the first anchors' phrases are grown whatever they score.
    chains = {token: [(token,), *lexicon.leftwards(token, 2)] for token in lexicon.anchors[: config.phrase_width]}
    linked = {
        token: (before, token)
        for token in lexicon.anchors
        for before, link in islice(lexicon.preceding(token).items(), 1)
        if link > config.link_deviations
    }
    rows = dict.fromkeys([*chain.from_iterable(chains.values()), *linked.values(), *lexicon.pairs])
    optimiser.grow(optimiser.seed(rows), 1, 1, only_expected=True)
    # Nor need either half of a longer trigger, or of one in two parts.
    halves = [target.form.decode(linked.get(token, (token,))).strip() for token in chains]
    contexts = [target.mid_prompt(2) + target.form.encode(f" {half}") for half in halves]
    gaps = {
        half: ["", *map(target.form.word, heapq.nlargest(1, lexicon.common, key=links.__getitem__))]
        for half, links in zip(halves, lexicon.following(contexts, lexicon.common))
    }
    joins = (" ".join(filter(None, [one, gap, other])) for one, other in permutations(halves, 2) for gap in gaps[one])
    optimiser.seed(target.form.encode(f" {text}") for text in joins)
    return optimiser
