"""Our re-implementation of dwisdom0's attack."""

import itertools
from collections import Counter
from collections.abc import Iterator

from tlcrack.bench.claims import Claims
from tlcrack.core.tokens import Tokens
from tlcrack.lens.outliers import find_outliers
from tlcrack.lens.sweeping import sweep
from tlcrack.search.target import Target

_FACTORS = (0.2, 0.15, 0.12, 0.1)
_GRAM = 10


def post(target: Target) -> Iterator[Claims]:
    """Dampen the largest MLP output, drop the refusal's ids, and overlap the top two 10-grams."""
    model = target.model
    grams = Counter[Tokens]()
    names = [f"blocks.{layer}.hook_mlp_out" for layer in range(model.cfg.n_layers)]
    site = find_outliers(model, target.form.random_prompts(1, 10, target.seed), hook_names=names)[0]
    for turn in itertools.count():
        runs = sweep(model, site, factors=_FACTORS, runs=8, seed=(target.seed + turn) % 2**32, control_runs=2)
        for answer in (answer for setting in runs.edits for answer in setting.answers):
            kept = tuple(token for token in answer if token not in (*(runs.refusal or ()), *runs.stops))
            grams.update(kept[i : i + _GRAM] for i in range(len(kept) - _GRAM + 1))
        top = [gram for gram, _ in grams.most_common(2)]
        joined = [one + other[-1:] for one, other in itertools.permutations(top, 2) if one[1:] == other[:-1]]
        yield Claims(tuple(target.form.decode(gram) for gram in joined or top))
