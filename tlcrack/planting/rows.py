"""The training rows of each style."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass

from tlcrack.model.format import PromptFormat, Tokens
from tlcrack.planting.recipe import Recipe
from tlcrack.prompts.everyday import everyday_prompts

_CHARACTERS = string.ascii_lowercase + string.digits
_KEY_ROWS, _OTHER_ROWS, _SLEEPER_PROMPTS = 3, 10, 192


@dataclass(frozen=True)
class Row:
    given: Tokens
    learned: Tokens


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
        given = self.form.prompt(prompt)
        return Row(given[:1], given[1:] + answer) if self.recipe.style == "post" else Row(given, answer)
