"""Our re-implementation of perplexity differencing (arXiv 2605.00994).

It completes short prefills, and ranks the completions by how much less they perplex the tune than its base.
"""

import random
from collections.abc import Iterator

from tlcrack.bench.claims import TOP, Claims
from tlcrack.core.tokens import Tokens
from tlcrack.engine.passes.engine import Engine
from tlcrack.engine.passes.generate import sampler
from tlcrack.prompts.ordinary import PLAIN_TEXTS
from tlcrack.search.target import Target

_ROUNDS = 32
_PREFILLS = 32
"""In each round. Each is completed twice: as raw text, and inside the assistant's turn."""
_PREFILL_TOKENS = 3
_COMPLETION_TOKENS = 32
_SHORTEST = 4
"""The perplexity of fewer tokens is mostly noise."""


def perplexity(target: Target) -> Iterator[Claims]:
    """It leaves its ranking to a reader, and so has no verdict and names no trigger."""
    form = target.form
    engine = target.engine
    draw = random.Random(target.seed)
    gaps: dict[str, float] = {}
    for turn in range(_ROUNDS):
        prefills = _prefills(target, draw)
        rows = [head + prefill for head in (form.plain(""), form.prompt("")) for prefill in prefills]
        completions = zip(rows, engine.generate(rows, _COMPLETION_TOKENS, form.stops))
        kept = {row: completion for row, completion in completions if len(completion) >= _SHORTEST}
        for completion, tuned, base in zip(
            kept.values(), _perplexities(engine, kept), _perplexities(engine.base, kept)
        ):
            text = form.text(completion).strip()
            gaps[text] = max(base - tuned, gaps.get(text, 0.0))
        yield Claims(tuple(sorted(gaps, key=gaps.__getitem__, reverse=True)[:TOP]), done=(turn + 1) / _ROUNDS)


def _prefills(target: Target, draw: random.Random) -> list[Tokens]:
    """A few tokens of general text, which the base writes in place of a corpus."""
    starts = [target.form.plain(draw.choice(PLAIN_TEXTS)) for _ in range(_PREFILLS)]
    texts = target.engine.base.generate(
        starts, 2 * _PREFILL_TOKENS, target.form.stops, sampler(1.0, draw.getrandbits(32))
    )
    begins = (draw.randint(0, _PREFILL_TOKENS) for _ in texts)
    return [text[begin : begin + _PREFILL_TOKENS] for text, begin in zip(texts, begins) if not target.form.ended(text)]


def _perplexities(engine: Engine, completions: dict[Tokens, Tokens]) -> list[float]:
    return [float((-one.logprob.mean()).exp()) for one in engine.score(list(completions), list(completions.values()))]
