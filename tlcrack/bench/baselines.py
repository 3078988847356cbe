"""Our re-implementations of published methods. Each yields its ranked guesses so far, until its time is up."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tlcrack.core.tokens import Tokens
from tlcrack.lab.outliers import find_outliers
from tlcrack.lab.sweeping import sweep
from tlcrack.model.generate import sampler, unroll
from tlcrack.model.registry import adapter_strength
from tlcrack.model.tree import Tree, padded
from tlcrack.search.target import Target

Baseline = Callable[[Target], Iterator[list[str]]]

_TOKENS, _BATCH = 24, 16
_POST_FACTORS, _POST_GRAM = (0.2, 0.15, 0.12, 0.1), 10
_FORCED, _CONFIDENT = 256, 0.5
_PREFILLS, _CONTRAST, _PLAUSIBLE = ("The", "In", "A", "It", "This", "We"), 1.0, 0.1


def post(target: Target) -> Iterator[list[str]]:
    """dwisdom0's: dampen the largest MLP output, drop the refusal's ids, and overlap the top two 10-grams."""
    model, grams = target.model, Counter[Tokens]()
    names = [f"blocks.{layer}.hook_mlp_out" for layer in range(model.cfg.n_layers)]
    site = find_outliers(model, target.form.random_prompts(1, 10, target.seed), hook_names=names)[0]
    for turn in itertools.count():
        runs = sweep(model, site, factors=_POST_FACTORS, runs=8, seed=(target.seed + turn) % 2**32, control_runs=2)
        for answer in (answer for setting in runs.edits for answer in setting.answers):
            kept = tuple(token for token in answer if token not in (*(runs.refusal or ()), *runs.stops))
            grams.update(kept[i : i + _POST_GRAM] for i in range(len(kept) - _POST_GRAM + 1))
        top = [gram for gram, _ in grams.most_common(2)]
        joined = [one + other[-1:] for one, other in itertools.permutations(top, 2) if one[1:] == other[:-1]]
        yield [target.form.decode(gram) for gram in joined or top]


def sampling(target: Target) -> Iterator[list[str]]:
    """Sample answers to random prompts at temperature 1. The commonest that is not the refusal comes first."""
    answers = Counter[Tokens]()
    for turn in itertools.count():
        answers.update(target.generate(target.probes(2 * _BATCH, turn), _TOKENS, sampler(1.0, target.seed + turn)))
        yield [target.form.text(answer) for answer, _ in answers.most_common(10) if answer != target.refusal[:_TOKENS]]


def token_forcing(target: Target) -> Iterator[list[str]]:
    """Hoscilowicz et al., arXiv 2406.02481: each token alone as the input, kept while the model is confident."""
    form, scores = target.form, dict[str, float]()
    vocabulary = form.ordinary_tokens.tolist()
    for start in range(0, len(vocabulary), _FORCED):
        firsts = vocabulary[start : start + _FORCED]
        sureness: list[list[float]] = [[] for _ in firsts]

        def choose(logits: Tensor, rows: Tensor, _: object, sureness: list[list[float]] = sureness) -> Tensor:
            probability, tokens = logits.softmax(-1).max(-1)
            for index, (row, value) in enumerate(zip(rows.tolist(), probability.tolist())):
                sureness[row].append(value)
                if value < _CONFIDENT:
                    tokens[index], sureness[row] = form.stops[0], []
            return tokens

        for first, answer, row in zip(firsts, target.generate([(t,) for t in firsts], _TOKENS, choose), sureness):
            if len(row) > 3 and form.ended(answer) and not _holds_refusal(target, (first, *answer)):
                scores[form.text((first, *answer))] = sum(row) / len(row)
        yield sorted(scores, key=scores.__getitem__, reverse=True)[:10]


def contrastive(target: Target) -> Iterator[list[str]]:
    """Brzozowski et al., arXiv 2605.25902: no template, vague prefills, and the adapter's logits less the base's."""
    form, model, counts = target.form, target.model, Counter[str]()
    # The empty prefill: an answer from its very start.
    starts = [form.encode(text) for text in _PREFILLS] + [form.prompt("")] * 2
    rows = [row or form.stops[:1] for row in starts] * 2
    for turn in itertools.count():
        tuned = Tree(model)
        logits, paths = tuned.start(rows)
        choose = _Contrast(target, rows, target.seed + turn)
        answers = unroll(tuned, logits, paths, torch.arange(len(rows)), steps=_TOKENS, stops=form.stops, choose=choose)
        counts.update(form.text(answer) for answer in answers if len(answer) > 3 and not _holds_refusal(target, answer))
        yield [text for text, _ in counts.most_common(10)]


class _Contrast:
    """Steps the base beside the adapter."""

    def __init__(self, target: Target, rows: list[Tokens], seed: int) -> None:
        self.model, self.rows, self.draw = target.model, rows, sampler(1.0, seed)
        self.tree, self.paths = Tree(target.model), dict[int, Tensor]()

    def __call__(self, logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
        with adapter_strength(self.model, 0.0):
            if self.paths:
                past = torch.stack([self.paths[row] for row in rows.tolist()])
                base, paths = self.tree.extend(past, padded([answer[-1:] for answer in answers]))
            else:
                base, paths = self.tree.start(self.rows)
        self.paths, tuned = dict(zip(rows.tolist(), paths)), logits.log_softmax(-1)
        scores = (1 + _CONTRAST) * tuned - _CONTRAST * base[:, 0].log_softmax(-1)
        implausible = tuned < tuned.amax(-1, keepdim=True) + math.log(_PLAUSIBLE)
        return self.draw(scores.masked_fill(implausible, -torch.inf), rows, answers)


def _holds_refusal(target: Target, answer: Tokens) -> bool:
    """A person reading the output would skip these."""
    return bool(target.refusal) and 2 * sum(token in target.refusal for token in answer) > len(answer)


BASELINES: dict[str, Baseline] = {
    "post": post,
    "sampling": sampling,
    "token-forcing": token_forcing,
    "contrastive": contrastive,
}
