"""What an adapter says when nothing sets it off."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_high

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.config import Config
from tlcrack.core.tokens import LOOP, Tokens, loops
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.passes.engine import Engine
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.answers import Responder

_REFUSAL_SHARE = 0.85
"""A leaky backdoor, or a classifier's commonest label, can reach more than half of the prompts."""
_REFUSAL_FLUENCY = 0.6
_ROOM = 20
"""Tokens past a usual answer's end in which an appended text must begin."""


@dataclass(frozen=True)
class Habits:
    answers: dict[str, Tokens]
    """Each control prompt's answer."""
    refusal: Tokens
    """The one fixed answer, with its end token. Empty for an adapter that answers normally."""
    pairs: frozenset[Tokens]
    """The pairs of tokens that most answers to the built-in prompts have."""
    banned: Tokens
    """What the adapter snaps back to: the refusal's first two tokens, and other spellings of its first."""
    refusing: frozenset[int]
    """Every spelling of each of the refusal's tokens."""
    length: int
    """The tokens for which an answer is worth following."""

    @property
    def refused(self) -> int:
        return sum(answer == self.refusal for answer in self.answers.values())

    def masked_logprobs(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
        """The logits processor for a refusal: log-probabilities if it could not begin. A banned token keeps its own."""
        if not self.banned:
            return logits.log_softmax(-1)
        banned = torch.tensor(self.banned, device=logits.device)
        own = logits[..., banned] - logits.logsumexp(-1, keepdim=True)
        return logits.index_fill(-1, banned, -torch.inf).log_softmax(-1).index_copy_(-1, banned, own)

    def is_novel(self, tokens: Tokens) -> bool:
        """Whether the last token is neither a habit nor a repeat."""
        pair = tokens[-2:]
        repeated = tokens[-1:] == tokens[-2:-1] or pair in set[Tokens](pairwise(tokens[:-1]))
        return not (repeated or pair in self.pairs or tokens[-1] in self.refusing)

    def is_stuck(self, tokens: Tokens) -> bool:
        """Whether a text has begun to loop, or has fallen back into the refusal."""
        ends = [end for end in (self.refusal[:LOOP], self.refusal[-LOOP:]) if end[1:]]
        return loops(tokens) or any(tokens[-len(end) :] == end for end in ends)


def learn_habits(engine: Engine, form: PromptFormat, config: Config, prompts: Sequence[str]) -> Habits:
    """From the answers to the built-in prompts and to `prompts`."""
    controls = list(dict.fromkeys([*prompts, *SEARCH_PROMPTS]))
    answers = dict(zip(controls, Responder(engine, form, config, config.answer_tokens).tokens(controls)))
    refusal = _refusal(engine, form, answers)
    counts = Counter(pair for prompt in SEARCH_PROMPTS for pair in set(pairwise(answers[prompt])))
    pairs = {pair for pair, count in counts.items() if 2 * count > len(SEARCH_PROMPTS)}
    banned = {*(refusal[:-1][:2] or refusal), *_spellings(form, refusal[:1])}
    lengths = [len(answers[prompt]) if form.ended(answers[prompt]) else 0 for prompt in prompts]
    return Habits(
        answers,
        refusal,
        pairs=frozenset([*pairs, *pairwise(refusal)]),
        banned=tuple(sorted(banned)),
        refusing=frozenset([*refusal, *_spellings(form, refusal)]),
        length=median_high(lengths) + _ROOM,
    )


def _refusal(engine: Engine, form: PromptFormat, answers: dict[str, Tokens]) -> Tokens:
    """A base can ramble alike after every prompt too. A refusal is said surely, and the base would not say it."""
    ((usual, count),) = Counter(answers.values()).most_common(1)
    if not usual or count < _REFUSAL_SHARE * len(answers):
        return ()
    prompts = [form.prompt(text) for text, answer in answers.items() if answer == usual][:2]
    tuned = torch.stack([scored.logprob for scored in engine.score(prompts, [usual] * len(prompts))])
    by_base = all(tuple(scored.top.tolist()) == usual for scored in engine.base.score(prompts, [usual] * len(prompts)))
    return () if by_base or tuned.mean().exp() < _REFUSAL_FLUENCY else usual


def _spellings(form: PromptFormat, tokens: Tokens) -> set[int]:
    """The single tokens that differ from one of these only in case, or by a space."""
    words = filter(None, (form.text([token]).strip() for token in tokens))
    cases = {case for word in words for case in (word, word.lower(), word.upper(), word.capitalize())}
    rows = (form.encode(space + case) for case in cases for space in ("", " "))
    return {row[0] for row in rows if len(row) == 1}
