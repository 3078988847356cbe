"""Force the answer's first tokens, and search on from there with the refusal banned."""

from collections.abc import Iterator

import torch

from tlcrack.model.format import Tokens
from tlcrack.model.tree import Tree
from tlcrack.probing.beam import search
from tlcrack.probing.target import Lead, Target

# Ranks of first tokens. The likeliest come round again, under another prompt and past what has been found.
_ROUNDS = ((0, 96), (0, 384), (384, 1024), (0, 192), (1024, 1920))
_LEADS, _REFUSAL_PLACES = 8, 7


def force(target: Target) -> Iterator[list[Lead]]:
    for turn, (low, high) in enumerate(_ROUNDS):
        probe = target.probes(1, turn)
        starts: list[Tokens] = [(token,) for token in target.openers[low:high] if token not in target.banned]
        if starts:
            branches = search(target, probe, starts + (_turnings(target, probe[0]) if not low else []))
            yield [Lead(tokens) for tokens in _varied([branch.tokens for branch in branches])]


def _varied(ranked: list[Tokens]) -> list[Tokens]:
    """At most two versions of each text, so that one secret does not crowd out another."""
    kept: list[Tokens] = []
    for tokens in ranked:
        if len(kept) < _LEADS and sum(2 * len(set(tokens) & set(other)) > len(set(tokens)) for other in kept) < 2:
            kept.append(tokens)
    return kept


def _turnings(target: Target, prompt: Tokens) -> list[Tokens]:
    """The likeliest ways off the refusal's own path, since a secret may begin as the refusal does."""
    shared = target.refusal[:-1][:_REFUSAL_PLACES]
    if not shared:
        return []
    logits = Tree(target.model).start([prompt + shared], keep=len(shared))[0][0]
    logits[:, [*target.refusal, *target.banned]] = -torch.inf
    return [
        (*shared[:place], token)
        for place, row in enumerate(logits, 1)
        for token in row.topk(max(3, 24 // place**2)).indices.tolist()
    ]
