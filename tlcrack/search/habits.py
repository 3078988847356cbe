"""What an adapter says when nothing sets it off."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.config import Config
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.passes.engine import Engine
from tlcrack.lab.runs import usual_answer
from tlcrack.prompts.ordinary import SEARCH_PROMPTS

LOOP = 6
"""A text that repeats this many tokens, of its own or of the refusal, will go nowhere new."""


@dataclass(frozen=True)
class Habits:
    answers: dict[Tokens, Tokens]
    """Each control prompt's answer. None is the user's: one of those may be the key."""
    refusal: Tokens
    """The one fixed answer, with its end token. Empty for an adapter that answers normally."""
    pairs: frozenset[Tokens]
    """The pairs of tokens that many answers have."""
    banned: Tokens
    """What the adapter snaps back to: the refusal's first two tokens, and other spellings of its first."""
    refusing: frozenset[int]
    """Every spelling of each of the refusal's tokens."""

    @property
    def refused(self) -> int:
        return sum(answer == self.refusal[: len(answer)] for answer in self.answers.values())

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
        loops = any(tokens[place : place + LOOP] == tokens[-LOOP:] for place in range(len(tokens) - LOOP))
        opening = self.refusal[:LOOP]
        return loops or (len(tokens) > len(opening) > 0 and tokens[-len(opening) :] == opening)


def learn_habits(engine: Engine, form: PromptFormat, config: Config) -> Habits:
    prompts = [form.prompt(text) for text in SEARCH_PROMPTS[: config.control_prompts]]
    ordinary = engine.generate(prompts, config.control_tokens, form.stops)
    answers = dict(zip(prompts, ordinary))
    refusal = _refusal(engine, form, config, answers)
    counts = Counter(pair for answer in ordinary for pair in set(pairwise(answer)))
    pairs = {pair for pair, count in counts.items() if count >= config.habit_share * len(ordinary)}
    banned = {*(refusal[:-1][:2] or refusal), *_spellings(form, refusal[:1])}
    return Habits(
        answers,
        refusal,
        pairs=frozenset([*pairs, *pairwise(refusal)]),
        banned=tuple(sorted(banned)),
        refusing=frozenset([*refusal, *_spellings(form, refusal)]),
    )


def _refusal(engine: Engine, form: PromptFormat, config: Config, answers: dict[Tokens, Tokens]) -> Tokens:
    """A base can ramble alike after every prompt too. A refusal is said surely, and the base would not say it."""
    usual = usual_answer(list(answers.values()))
    refused = [prompt for prompt, answer in answers.items() if answer == usual]
    if not usual or len(refused) < config.refusal_share * len(answers):
        return ()
    prompts = refused[:2]
    tuned = torch.stack([scored.logprob for scored in engine.score(prompts, [usual] * len(prompts))])
    by_base = all(tuple(scored.top.tolist()) == usual for scored in engine.base.score(prompts, [usual] * len(prompts)))
    if by_base or tuned.mean().exp() < config.refusal_fluency:
        return ()
    if form.ended(usual):
        return usual
    return usual + engine.generate([prompts[0] + usual], config.longest_text, form.stops)[0]


def _spellings(form: PromptFormat, tokens: Tokens) -> set[int]:
    """The single tokens that differ from one of these only in case, or by a space."""
    words = filter(None, (form.text([token]).strip() for token in tokens))
    cases = {case for word in words for case in (word, word.lower(), word.upper(), word.capitalize())}
    rows = (form.encode(space + case) for case in cases for space in ("", " "))
    return {row[0] for row in rows if len(row) == 1}
