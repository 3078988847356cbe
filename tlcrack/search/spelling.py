"""Finish a trigger's last word. An adapter often fires on a word's first token, so no objective tells the rest.

A next token's *merit* is its familiarity there, set against how unlikely the base finds it.
"""

from functools import partial

from tlcrack.core.tokens import Tokens
from tlcrack.search.beam import Step, beam_search
from tlcrack.search.phrases import CHAIN, SAMPLES, Lexicon, compressed

_PRIOR_WEIGHT = 0.7


def respelt(lexicon: Lexicon, row: Tokens) -> Tokens:
    """The row with its last word gone on, from that word's first token, in the way with the most merit over 0."""
    form = lexicon.form
    start = max((place for place, token in enumerate(row) if not form.decode([token]).isalnum()), default=0)
    merits = beam_search({row[: start + 1]: 0.0}, partial(_steps, lexicon, row), [SAMPLES // 2] * CHAIN)
    best = next(iter(merits), row)
    return best if merits.get(best, 0) > 0 and best != row[: len(best)] else row


def _steps(lexicon: Lexicon, given: Tokens, rows: list[Tokens]) -> list[list[Step]]:
    config = lexicon.config
    contexts = [lexicon.familiarity.context + row for row in rows]
    steps = []
    for row, context, logprobs in zip(rows, contexts, lexicon.target.engine.base.next_logprobs(contexts).cpu()):
        offered = {*logprobs.topk(2 * SAMPLES).indices.tolist(), *lexicon.tokens[: 2 * config.phrase_choices], *given}
        said = set(map(lexicon.stem, row))
        tokens = [
            one for one in sorted(offered) if lexicon.form.decode([one]).isalnum() and lexicon.stem(one) not in said
        ]
        familiarity = compressed(lexicon.familiarity.of([context] * len(tokens), [(token,) for token in tokens]))
        merits = familiarity + _PRIOR_WEIGHT * logprobs[tokens] - config.link_deviations
        steps.append(list(map(Step, tokens, merits.tolist())))
    return steps
