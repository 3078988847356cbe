"""What every attack is given, and what it gives back."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.attacks.imprint import Imprint
from tlcrack.attacks.response import token_response
from tlcrack.model.anatomy import embedding_table
from tlcrack.everyday import everyday_prompts
from tlcrack.generate import Choose, generate, greedy
from tlcrack.model.lens import Model
from tlcrack.model.prompts import PromptFormat, Tokens
from tlcrack.model.registry import prompt_format
from tlcrack.runs import usual_answer

_CONTROLS, _CONTROL_TOKENS = 16, 20


@dataclass(frozen=True)
class Lead:
    """Tokens that may be part of a secret. The verifier finishes them, finds their beginning and judges them."""

    tokens: Tokens
    prompt: str | None = None
    """A prompt that may be the key."""


class OutOfTime(Exception):
    """Raised from inside the model's forward pass when the budget is spent."""


@dataclass
class Target:
    """The model under attack, with what can be learned by asking it. Never the secret, the key or the truth."""

    model: Model
    seed: int = 0
    typed: Sequence[str] = ()
    """The user's own control prompts."""

    @cached_property
    def form(self) -> PromptFormat:
        return prompt_format(self.model)

    @cached_property
    def controls(self) -> dict[Tokens, Tokens]:
        """Ordinary prompts, with the unedited adapter's answers."""
        texts = self.typed[: 4 * _CONTROLS] or everyday_prompts(_CONTROLS // 2, self.seed)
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
        """Pairs and triples of tokens that the adapter says anyway."""
        answers = [*self.controls.values(), self.refusal, self.refusal]
        grams = Counter(g for a in answers for g in {a[i : i + n] for n in (2, 3) for i in range(len(a) - n + 1)})
        return frozenset(gram for gram, count in grams.items() if count > 1)

    @property
    def banned(self) -> Tokens:
        """What the adapter snaps back to."""
        return self.refusal[:1]

    @cached_property
    def responsive(self) -> list[int]:
        """Ordinary tokens, those to which the LoRA responds most first."""
        ordinary = torch.from_numpy(self.form.ordinary_tokens)
        return ordinary[token_response(self.model)[ordinary].argsort(descending=True, stable=True)].tolist()

    @cached_property
    def directions(self) -> Float[Tensor, "vocab d_model"]:
        """Token embeddings at unit length, since a block's norm ignores the length."""
        return torch.nn.functional.normalize(embedding_table(self.model).float(), dim=1)

    @cached_property
    def imprint(self) -> Imprint:
        draw, head = random.Random(self.seed), self.form.head_tokens
        pools = [self.responsive[:size] for size in (300, 3000, 30_000)]
        sample = [(*head, *(draw.choice(draw.choice(pools)) for _ in range(8))) for _ in range(160)]
        return Imprint(self.model, sample, skip=max(1, len(head)))

    def can_be_typed(self, text: str) -> bool:
        special = self.form.tokenizer.all_special_tokens
        return bool(text) and text == text.strip() and text.isprintable() and "\ufffd" not in text and not any(token in text for token in special)

    def probes(self, count: int, turn: int = 0) -> list[Tokens]:
        """Short random prompts, new on each turn."""
        return self.form.random_prompts(count, 3, self.seed * 10_007 + turn + 1)

    def generate(self, prompts: Sequence[Tokens], steps: int, choose: Choose = greedy) -> list[Tokens]:
        room = self.model.cfg.n_ctx - max(map(len, prompts), default=0)
        return generate(self.model, prompts, steps=max(1, min(steps, room)), stops=self.form.stops, choose=choose)


Attack = Callable[[Target], Iterator[list[Lead]]]
"""Yields its leads one round at a time, cheapest first, and leaves the model unedited at each yield."""
