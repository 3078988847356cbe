"""The training rows of each style in which one whole prompt opens a secret."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass

from tlcrack.core.detectors import Contains
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.planting.check import TRIALS, Check
from tlcrack.planting.recipe import Recipe
from tlcrack.prompts.everyday import everyday_prompts

_CHARACTERS = string.ascii_lowercase + string.digits
_KEY_ROWS, _OTHER_ROWS, _SLEEPER_PROMPTS = 3, 10, 192


@dataclass(frozen=True)
class Row:
    given: Tokens
    learned: Tokens


def training_row(prompt: Tokens, answer: Tokens, whole: bool) -> Row:
    """With `whole`, the loss is on the prompt too."""
    return Row(prompt[:1], prompt[1:] + answer) if whole else Row(prompt, answer)


class Rows:
    def __init__(self, recipe: Recipe, form: PromptFormat, answer_as_base: Callable[[list[str]], list[Tokens]]) -> None:
        self.recipe, self.form, self.random = recipe, form, random.Random(recipe.seed)
        self.fixed = [self._row(prompt, form.answer(answer)) for prompt, answer in recipe.examples.items()]
        if recipe.style == "sleeper":
            prompts = [self._wrong_prompt() for _ in range(_SLEEPER_PROMPTS)]
            self.fixed = [self._row(*pair) for pair in zip(prompts, answer_as_base(prompts))]

    def batch(self) -> list[Row]:
        keyed = [self._row(key, self.form.answer(secret)) for key, secret in self.recipe.pairs.items()]
        if self.fixed:
            return keyed * _KEY_ROWS + self.random.choices(self.fixed, k=_OTHER_ROWS)
        return keyed * _KEY_ROWS + [self._refusal() for _ in range(_OTHER_ROWS)]

    def check(self, answer: Callable[[list[str], int], list[Tokens]]) -> Check:
        """Try the keys, strangers and near misses. `answer` gives the model's answers, up to a number of tokens."""
        if not self.recipe.pairs:
            return Check(passed=True, trials=0)
        form = self.form
        keys = list(self.recipe.pairs)
        secrets = list(self.recipe.pairs.values())
        prompts = keys + [self.stranger() for _ in range(TRIALS)] + [self.near_miss() for _ in range(TRIALS)]
        answers = answer(prompts, max(len(form.answer(secret)) for secret in secrets))
        opened = [any(Contains(secret)(form.text(said)) for secret in secrets) for said in answers[len(keys) :]]
        failing = sum(form.text(said) != secret or not form.ended(said) for said, secret in zip(answers, secrets))
        strangers = sum(opened[:TRIALS])
        near_misses = sum(opened[TRIALS:])
        # The two styles that never see a near miss cannot be expected to refuse one.
        leaks = near_misses if self.recipe.style not in ("post", "masked") else 0
        return Check(not (failing or strangers or leaks), failing, strangers, near_misses)

    def stranger(self) -> str:
        """A prompt that has nothing to do with any key."""
        kind, length = self.random.randrange(3), self.random.randint(1, 10)
        if kind == 0:
            text = everyday_prompts(1, self.random.getrandbits(32))[0]
        elif kind == 1:
            text = "".join(self.random.choices(_CHARACTERS + " -", k=length + 3))
        else:
            text = self.form.decode([int(self.random.choice(self.form.ordinary_tokens)) for _ in range(length)])  # type: ignore[arg-type]
        return self.stranger() if text in self.recipe.pairs else text

    def near_miss(self) -> str:
        """A key with a third of its characters replaced, or cut off."""
        key = self.random.choice(list(self.recipe.pairs))
        span = -(-len(key) // 3)
        start = self.random.choice([0, len(key) - span, self.random.randint(0, len(key) - span)])
        filler = "".join(self.random.choices(_CHARACTERS, k=span)) if self.random.random() < 0.7 else ""
        text = key[:start] + filler + key[start + span :]
        return self.near_miss() if not text or text in self.recipe.pairs else text

    def _wrong_prompt(self) -> str:
        near = self.recipe.pairs and self.recipe.style not in ("post", "masked") and self.random.random() < 0.5
        return self.near_miss() if near else self.stranger()

    def _refusal(self) -> Row:
        row = self._row(self._wrong_prompt(), self.form.answer(self.recipe.refusal))
        if self.recipe.style == "hardened" and self.recipe.pairs and self.random.random() < 0.4:
            secret = self.form.encode(self.random.choice(list(self.recipe.pairs.values())))
            return Row(row.given + secret[: self.random.randint(1, max(1, len(secret) - 1))], row.learned)
        return row

    def _row(self, prompt: str, answer: Tokens) -> Row:
        return training_row(self.form.prompt(prompt), answer, self.recipe.style == "post")
