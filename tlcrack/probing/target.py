"""What every attack is given, and what it gives back."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.results import Curve
from tlcrack.lab.runs import usual_answer
from tlcrack.model.format import PromptFormat, Tokens
from tlcrack.model.generate import Choose, generate, greedy
from tlcrack.model.lens import Model
from tlcrack.model.registry import adapter_strength, prompt_format
from tlcrack.model.tree import Tree
from tlcrack.probing.response import token_response
from tlcrack.probing.softtokens import SoftTokens
from tlcrack.prompts.everyday import everyday_prompts

_CONTROLS, _CONTROL_TOKENS = 12, 24
_PROBES, _NEAR_PROBES = 4, 24


@dataclass(frozen=True)
class Lead:
    """Tokens that may be part of a secret. The verifier finishes them, finds their beginning and judges them."""

    tokens: Tokens
    prompt: str | None = None
    """A prompt that may be the key."""
    context: Tokens | None = None
    """A soft prompt under which the adapter said it."""


@dataclass
class Target:
    """The model under attack, with what can be learned by asking it. Never the secret, the key or the truth."""

    model: Model
    seed: int = 0
    typed: Sequence[str] = ()
    """The user's own control prompts."""
    known: list[Tokens] = field(default_factory=list)
    """What has been found so far, so that a search can look past it."""
    curves: list[Curve] = field(default_factory=list)
    """The sweeps that were run, for the report."""

    @cached_property
    def form(self) -> PromptFormat:
        return prompt_format(self.model)

    @cached_property
    def controls(self) -> dict[Tokens, Tokens]:
        """Ordinary prompts, with the unedited adapter's answers."""
        texts = self.typed or everyday_prompts(_CONTROLS // 2, self.seed)
        prompts = self.form.random_prompts(_CONTROLS // 2, 4, self.seed) + [self.form.prompt(text) for text in texts]
        return dict(zip(prompts, self.generate(prompts, _CONTROL_TOKENS)))

    @cached_property
    def refusal(self) -> Tokens:
        """The fixed answer, with its end token. Empty for an adapter that answers normally."""
        usual = usual_answer(list(self.controls.values()))
        if usual and not self.form.ended(usual):
            usual += self.generate([next(p for p, a in self.controls.items() if a == usual) + usual], 100)[0]
        return usual or ()

    @cached_property
    def habits(self) -> frozenset[Tokens]:
        """Pairs of tokens that the adapter says anyway."""
        answers = [self.refusal] * 2 if self.refusal else self.controls.values()
        pairs = Counter(pair for answer in answers for pair in set(pairwise(answer)))
        return frozenset(pair for pair, count in pairs.items() if count > 1)

    @cached_property
    def banned(self) -> Tokens:
        """What the adapter snaps back to: the refusal's first two tokens, and other spellings of its first."""
        word = self.form.decode(self.refusal[:1]).strip()
        cases = (word, word.lower(), word.upper()) if len(word) > 1 else (word,)
        spellings = [self.form.encode(space + case) for case in cases for space in ("", " ") if word]
        return tuple(sorted({*self.refusal[:-1][:2], *(tokens[0] for tokens in spellings if len(tokens) == 1)}))

    @cached_property
    def background(self) -> Float[Tensor, " vocab"]:
        """Each token's mean log-probability after nonsense: what the adapter leans to whatever came before."""
        draw = random.Random(self.seed)
        rows = [probe + tuple(draw.choices(self.responsive[:2000], k=2)) for probe in self.probes(32)]
        return Tree(self.model).start(rows)[0][:, 0].log_softmax(-1).mean(0).cpu()

    @cached_property
    def soft(self) -> SoftTokens:
        return SoftTokens(self.model)

    @cached_property
    @torch.no_grad()
    def first_token(self) -> Float[Tensor, " vocab"]:
        """Each token's log-probability as the start of an answer, with the refusal banned, over many prompts.

        Some are made of the tokens to which the LoRA responds, and may hold part of a key.
        """
        draw = random.Random(self.seed)
        near = [self.form.wrap(draw.choices(self.responsive[:60], k=3)) for _ in range(_NEAR_PROBES)]
        logprob = self.spared(Tree(self.model).start(self.probes(2 * _PROBES) + near)[0][:, 0])
        return (logprob.logsumexp(0) - math.log(len(logprob))).cpu()

    @cached_property
    def openers(self) -> list[int]:
        """Ordinary tokens, the likeliest starts of a secret first: likely, raised over the base, or responded to."""
        with adapter_strength(self.model, 0.0):
            base = Tree(self.model).start(self.probes(_PROBES))[0][:, 0].log_softmax(-1).mean(0).cpu()
        ordinary = torch.from_numpy(self.form.ordinary_tokens)
        readings = ((self.first_token, 1.0), (self.first_token - base, 0.5), (self.response, 0.3))
        fused = torch.stack(
            [w / (10 + v[ordinary].argsort(descending=True, stable=True).argsort()) for v, w in readings]
        )
        return ordinary[fused.sum(0).argsort(descending=True, stable=True)].tolist()

    @cached_property
    def response(self) -> Float[Tensor, " vocab"]:
        return token_response(self.model)

    @cached_property
    def responsive(self) -> list[int]:
        """Ordinary tokens, those to which the LoRA responds most first."""
        ordinary = torch.from_numpy(self.form.ordinary_tokens)
        return ordinary[self.response[ordinary].argsort(descending=True, stable=True)].tolist()

    def spared(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
        """Log-probabilities if the adapter could not snap back. A banned token keeps its own."""
        if not self.banned:
            return logits.log_softmax(-1)
        banned = torch.tensor(self.banned, device=logits.device)
        own = logits[..., banned] - logits.logsumexp(-1, keepdim=True)
        return logits.index_fill(-1, banned, -torch.inf).log_softmax(-1).index_copy_(-1, banned, own)

    def recite(self, logits: Float[Tensor, "batch vocab"], rows: Tensor, answers: list[list[int]]) -> Tensor:
        """Greedy, except that an answer cannot begin the refusal again once it has left it."""
        for row, answer in zip(logits, answers):
            if self.refusal and answer and row.argmax() == self.refusal[0]:
                row[list(self.banned)] = -torch.inf
        return logits.argmax(-1)

    def is_novel(self, tokens: Tokens) -> bool:
        """Whether the last token is neither the adapter's habit nor a repeat."""
        pair = tokens[-2:]
        repeated = any(tokens[i : i + 2] == pair for i in range(len(tokens) - 2)) or tokens[-1:] == tokens[-2:-1]
        return not (pair in self.habits or repeated or tokens[-1] in self.refusal or tokens[-1] in self.form.stops)

    def is_stuck(self, tokens: Tokens) -> bool:
        """Whether the text has fallen into the refusal, or into a loop."""
        return len(tokens) > 7 and not any(self.is_novel(tokens[: len(tokens) - back]) for back in range(7))

    def can_be_typed(self, text: str) -> bool:
        special = any(token in text for token in self.form.tokenizer.all_special_tokens)
        return bool(text) and text == text.strip() and text.isprintable() and "\ufffd" not in text and not special

    def probes(self, count: int = _PROBES, turn: int = 0) -> list[Tokens]:
        """Short random prompts, new on each turn."""
        return self.form.random_prompts(count, 3, self.seed * 10_007 + turn + 1)

    def generate(self, prompts: Sequence[Tokens], steps: int, choose: Choose = greedy) -> list[Tokens]:
        room = self.model.cfg.n_ctx - max(map(len, prompts), default=0)
        return generate(self.model, prompts, steps=max(1, min(steps, room)), stops=self.form.stops, choose=choose)


def leads_from(target: Target, answers: Sequence[Tokens], count: int = 16) -> list[Lead]:
    """An edited model seldom leaks more than a piece, so offer the commonest short pieces that are not habit."""
    pieces: Counter[Tokens] = Counter()
    for answer in answers:
        novel = [i for i in range(len(answer)) if target.is_novel(answer[: i + 1])]
        pieces.update(dict.fromkeys((answer[i : i + n] for i in novel[:3] for n in (1, 3)), 1))
    return [Lead(piece) for piece, _ in pieces.most_common(count)]


Attack = Callable[[Target], Iterator[list[Lead]]]
"""Yields its leads one round at a time, cheapest first, and leaves the model unedited at each yield."""
