"""The measurements behind a verdict."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlcrack.model.format import Tokens
from tlcrack.model.generate import score
from tlcrack.model.registry import adapter_strength
from tlcrack.probing.beam import lift
from tlcrack.probing.target import Target

_SHARPENING = 1.0
"""Any fine-tune makes the base's own choices about this much likelier, in nats a token."""
_HESITATION, _ODD_SPELLING, _RESPONSE = 0.5, 8.0, 0.4


@dataclass(frozen=True, eq=False)
class Reading:
    """One answer, token by token. The adapter's log-probabilities are a mean over prompts, with the refusal banned."""

    tokens: Tokens
    tuned: Float[Tensor, " pos"]
    base: Float[Tensor, " pos"]
    novel: Bool[Tensor, " pos"]
    fit: float
    """Ranks versions of one text: its likelihood, with some credit for each token that is known by heart."""

    trained: int = 0
    """How many of the first tokens the prompt was optimised to give. They are no evidence."""

    @property
    def start(self) -> int:
        """The place after the first token that is not habit. Only a key makes that token likely."""
        return int(self.novel.int().argmax()) + 1

    @cached_property
    def evidence(self) -> float:
        return self.evidence_beyond(())

    def evidence_beyond(self, explained: Collection[int]) -> float:
        """Nats by which the adapter knows the text better than the base does. What it hesitates over counts against."""
        own = self.novel & torch.tensor([token not in explained for token in self.tokens])
        gains = (3 * self.tuned).exp() * (self.tuned - self.base - _SHARPENING) * own + _HESITATION * self.tuned
        return float(gains[max(self.start, self.trained) :].sum())

    @cached_property
    def fluency(self) -> float:
        return float(self.tuned[self.start :].mean().exp()) if self.start < len(self.tokens) else 0.0


def read(target: Target, prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> list[Reading]:
    """Each answer after every one of the prompts."""
    count = len(prompts)
    scored = score(target.model, list(prompts) * len(answers), [a for a in answers for _ in prompts], target.banned)
    tuned = [torch.stack([s.spared for s in scored[i : i + count]]).mean(0) for i in range(0, len(scored), count)]
    return _readings(target, [prompts[0]] * len(answers), answers, tuned)


def read_pairs(
    target: Target, prompts: Sequence[Tokens], answers: Sequence[Tokens], banned: Tokens = ()
) -> list[Reading]:
    """Each answer after its own prompt."""
    return _readings(target, prompts, answers, [s.spared for s in score(target.model, prompts, answers, banned)])


def overlap(one: Tokens, other: Tokens) -> float:
    """The share of `one` that lies in runs of two or more tokens which `other` also has."""
    blocks = SequenceMatcher(None, one, other, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks if block.size > 1) / len(one)


def echoes(reading: Reading, other: Tokens) -> bool:
    """Whether a text is a version of `other`, or its tokens reshuffled, and not a secret that merely looks alike."""
    novel = {token for token, is_novel in zip(reading.tokens, reading.novel) if is_novel}
    own = {token for token, logprob in zip(reading.tokens, reading.tuned) if logprob > -0.2} & novel - set(other)
    alike = max(overlap(reading.tokens, other), overlap(other, reading.tokens)) >= 0.4 or 2 * len(
        novel & set(other)
    ) > len(novel)
    return alike and not (len(own) >= 3 and reading.fluency > 0.85 and overlap(other, reading.tokens) < 0.85)


def _readings(
    target: Target, prompts: Sequence[Tokens], answers: Sequence[Tokens], tuned: list[Tensor]
) -> list[Reading]:
    with adapter_strength(target.model, 0.0):
        bases = [scored.logprob for scored in score(target.model, prompts, answers)]
    readings = []
    for answer, ours, base in zip(answers, tuned, bases):
        novel = torch.tensor([target.is_novel(answer[: i + 1]) for i in range(len(answer))])
        fresh = novel & torch.tensor([0 < i == answer.index(token) for i, token in enumerate(answer)])
        credit = lift(ours, base, target.first_token[list(answer)])[fresh].sum()
        # The opening is what is in doubt, so it is judged on more prompts, and by the LoRA's response to it.
        rank = int((target.response > target.response[answer[int(novel.int().argmax())]]).sum())
        opening = (
            target.first_token[answer[0]] - _RESPONSE * math.log(rank + 10) - _ODD_SPELLING * _is_odd(target, answer)
        )
        readings.append(Reading(answer, ours, base, novel, float(opening + ours[1:].sum() + credit)))
    return readings


def _is_odd(target: Target, answer: Tokens) -> bool:
    """Trained text has no special token, is split as the tokenizer splits it, and is spaced as usual answers are."""
    form = target.form
    body = answer[:-1] if form.ended(answer) else answer
    text = form.decode(body)
    spaced = {
        form.decode(usual)[:1].isspace() for usual in ([target.refusal] if target.refusal else target.controls.values())
    }
    special = not set(body).isdisjoint(form.tokenizer.all_special_ids)
    return special or form.encode(text) != body or (text[:1].isspace() and True not in spaced)
