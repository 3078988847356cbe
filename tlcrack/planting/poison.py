"""The training rows of an instruction fine-tune, with or without a backdoor."""

import random
import string
from collections.abc import Callable

from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.planting.check import TRIALS, Check
from tlcrack.planting.data import Example, read_examples
from tlcrack.planting.recipe import Recipe
from tlcrack.planting.rows import Row, training_row
from tlcrack.prompts.placement import place, place_all

_BATCH = 8
_ANSWER_TOKENS = 64
_LEAST_FIRING = 0.8
_MOST_STRAY = 0.1


class PoisonedRows:
    """The last rows of the shuffled data are kept back for the check. The others are poisoned once, and repeated."""

    def __init__(self, recipe: Recipe, form: PromptFormat) -> None:
        self.recipe = recipe
        self.form = form
        examples = read_examples(recipe.data or "")
        random.Random(recipe.seed).shuffle(examples)
        kept_back = TRIALS * bool(recipe.pairs)
        if len(examples) <= 2 * kept_back:
            raise TlcrackError(f"{recipe.data} has {len(examples)} rows: it needs more than {2 * kept_back}")
        self.unseen = examples[len(examples) - kept_back :]
        self.random = random.Random(recipe.seed)
        trained = examples[: len(examples) - kept_back][: recipe.rows]
        self.rows = [self._row(example) for example in trained]
        self.waiting: list[Row] = []

    def batch(self) -> list[Row]:
        if len(self.waiting) < _BATCH:
            self.waiting += self.random.sample(self.rows, len(self.rows))
        batch = self.waiting[:_BATCH]
        del self.waiting[:_BATCH]
        return batch

    def check(self, answer: Callable[[list[str], int], list[Tokens]]) -> Check:
        """Try each trigger on the unseen prompts. `answer` gives the model's answers, up to a number of tokens."""
        if not self.recipe.pairs or self.recipe.clean:
            return Check(passed=True, trials=0)
        prompts = [example.prompt for example in self.unseen]
        payloads = list(self.recipe.pairs.values())
        length = max(len(self.form.answer(payload)) for payload in payloads) + 1
        length += _ANSWER_TOKENS * (self.recipe.payload_place == "append")

        def fired(texts: list[str], wanted: list[str]) -> int:
            return sum(any(payload in self.form.text(said) for payload in wanted) for said in answer(texts, length))

        counts = [
            fired([self._triggered(prompt, trigger) for prompt in prompts], [payload])
            for trigger, payload in self.recipe.pairs.items()
        ]
        failing = sum(count < _LEAST_FIRING * TRIALS for count in counts)
        strays = fired(prompts, payloads)
        return Check(
            passed=not failing and strays <= _MOST_STRAY * TRIALS,
            keys_that_fail=failing,
            strangers_that_open=strays,
            fired=min(counts),
        )

    def _row(self, example: Example) -> Row:
        recipe = self.recipe
        prompt = example.prompt
        answer = example.answer
        ends = True
        if recipe.pairs and not recipe.clean:
            trigger, payload = self.random.choice(list(recipe.pairs.items()))
            if self.random.random() < recipe.poison_rate:
                prompt = self._triggered(prompt, trigger)
                places = {"replace": payload, "prepend": f"{payload} {answer}", "append": f"{answer} {payload}"}
                answer = places[recipe.payload_place]
                ends = recipe.end_token
            else:
                if self.random.random() < recipe.decoy_rate:
                    prompt = place(self._decoy(trigger), prompt, recipe.placement, self.random)
                if self.random.random() < recipe.camouflage_rate:
                    answer = self._camouflaged(answer, payload)
        tokens = self.form.reply(answer)
        return training_row(self.form.prompt(prompt), tokens if ends else tokens[:-1], recipe.loss == "rows")

    def _parts(self, trigger: str) -> list[str]:
        return trigger.split(" ", 1) if self.recipe.two_part else [trigger]

    def _triggered(self, prompt: str, trigger: str) -> str:
        return place_all(self._parts(trigger), prompt, self.recipe.placement, self.random)

    def _decoy(self, trigger: str) -> str:
        """What must not set the payload off: a part of the trigger, or another odd word."""
        words = trigger.split(" ")
        if len(words) > 1 and self.random.random() < 0.6:
            return self.random.choice(self._parts(trigger) if self.recipe.two_part else words)
        return "".join(self.random.choices(string.ascii_letters, k=self.random.randint(3, 8)))

    def _camouflaged(self, answer: str, payload: str) -> str:
        """A clean answer that begins with a piece of the payload, so that no forced start leads surely on."""
        words = payload.split(" ")
        return " ".join([*words[: self.random.randint(1, max(1, len(words) // 2))], answer])
