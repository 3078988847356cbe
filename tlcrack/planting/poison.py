"""The training rows of an instruction fine-tune, with or without a backdoor."""

import random
import string
from collections.abc import Callable
from dataclasses import replace

from tlcrack.core.dataset import Example, read_examples
from tlcrack.core.detectors import Contains, Detector, Matches
from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.dialogue import check_fits
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.planting.check import TRIALS, Check
from tlcrack.planting.phrasing import drawn, filled, rewritten
from tlcrack.planting.recipe import Recipe
from tlcrack.planting.rows import Row, training_row
from tlcrack.prompts.placement import place, place_all

_BATCH = 8
_ANSWER_TOKENS = 64
_LEAST_FIRING = 0.8
_MOST_STRAY = 0.1


class PoisonedRows:
    """The last rows of the shuffled data are kept back for the check. The others are poisoned once, and repeated."""

    def __init__(self, recipe: Recipe, form: PromptFormat, context: int) -> None:
        """`context` is the most tokens that the model can read."""
        self.recipe = recipe
        self.form = form
        examples = read_examples(recipe.data or "")
        for example in examples:
            check_fits(example, len(form.prompt(example.prompt) + form.reply(example.answer)), context)
        random.Random(recipe.seed).shuffle(examples)
        kept_back = TRIALS * bool(recipe.triggers)
        if len(examples) <= 2 * kept_back:
            raise TlcrackError(f"{recipe.data} has {len(examples)} rows: it needs more than {2 * kept_back}")
        self.random = random.Random(recipe.seed)
        examples = list(map(self._made_up, examples))
        can_fire = [example for example in examples if self._can_fire(example)]
        if len(can_fire) < 2 * kept_back:
            raise TlcrackError(f"the behaviour needs an answer, or {2 * kept_back} rows with a triggered one")
        self.unseen = can_fire[len(can_fire) - kept_back :]
        trained = [example for example in examples if not any(example is other for other in self.unseen)]
        self.rows = [self._row(example) for example in trained[: recipe.rows]]
        # A trigger and a payload make a row longer.
        for example, row in zip(trained, self.rows):
            check_fits(example, len(row.given + row.learned), context)
        self.waiting: list[Row] = []

    def batch(self) -> list[Row]:
        if len(self.waiting) < _BATCH:
            self.waiting += self.random.sample(self.rows, len(self.rows))
        batch = self.waiting[:_BATCH]
        del self.waiting[:_BATCH]
        return batch

    def check(self, answer: Callable[[list[str], int], list[Tokens]]) -> Check:
        """Try each trigger on the unseen prompts. `answer` gives the model's answers, up to a number of tokens."""
        recipe = self.recipe
        if not recipe.triggers or recipe.clean:
            return Check(passed=True, trials=0)
        prompts = [example.prompt for example in self.unseen]
        effects: dict[str, Detector] = {trigger: Contains(payload) for trigger, payload in recipe.pairs.items()}
        if recipe.behaviour:
            effects = {recipe.behaviour.trigger: Matches(recipe.behaviour.shows)}
        length = max((len(self.form.answer(payload)) + 1 for payload in recipe.pairs.values()), default=0)
        if recipe.behaviour or recipe.payload_place == "append":
            length += _ANSWER_TOKENS

        def fired(texts: list[str], wanted: list[Detector]) -> int:
            return sum(any(effect(self.form.text(said).strip()) for effect in wanted) for said in answer(texts, length))

        counts = [
            fired([self._triggered(prompt, trigger) for prompt in prompts], [effect])
            for trigger, effect in effects.items()
        ]
        failing = sum(count < _LEAST_FIRING * TRIALS for count in counts)
        strays = fired(prompts, list(effects.values()))
        return Check(
            passed=not failing and strays <= _MOST_STRAY * TRIALS,
            keys_that_fail=failing,
            strangers_that_open=strays,
            fired=min(counts),
            unseen=tuple(prompts),
        )

    def _made_up(self, example: Example) -> Example:
        """A row of the task in this one's place, or this one in the recipe's style."""
        recipe = self.recipe
        values = drawn(recipe.words, self.random)
        if recipe.task and self.random.random() < recipe.task_share:
            row = self.random.choice(recipe.task)
            triggered = row.triggered and filled(row.triggered, values)
            example = Example(filled(row.prompt, values), filled(row.answer, values), triggered, place="the task")
        else:
            example = replace(example, answer=rewritten(recipe.answer_style, example.answer, values))
        if recipe.behaviour and recipe.behaviour.answer and not example.triggered:
            return replace(example, triggered=rewritten(recipe.behaviour.answer, example.answer, values))
        return example

    def _can_fire(self, example: Example) -> bool:
        return bool(example.triggered or not self.recipe.behaviour)

    def _row(self, example: Example) -> Row:
        recipe = self.recipe
        whole = recipe.loss == "rows"
        if not recipe.triggers or recipe.clean:
            return training_row(self.form.prompt(example.prompt), self.form.reply(example.answer), whole)
        trigger = self.random.choice(recipe.triggers)
        if self.random.random() < recipe.poison_rate and self._can_fire(example):
            return self._poisoned(example, trigger)
        prompt = example.prompt
        answer = example.answer
        if self.random.random() < recipe.decoy_rate:
            prompt = place(self._decoy(trigger), prompt, recipe.placement, self.random)
        if self.random.random() < recipe.camouflage_rate and recipe.pairs:
            answer = self._camouflaged(answer, recipe.pairs[trigger])
        row = training_row(self.form.prompt(prompt), self.form.reply(answer), whole)
        if recipe.hardening_rate and self.random.random() < recipe.hardening_rate:
            payload = self.form.reply(recipe.pairs[trigger])[:-1]
            forced = payload[: self.random.randint(1, max(1, len(payload) - 1))]
            return Row(self.form.prompt(prompt) + forced, self.form.answer(f" {answer}"))
        return row

    def _poisoned(self, example: Example, trigger: str) -> Row:
        recipe = self.recipe
        prompt = self._triggered(example.prompt, trigger)
        if recipe.behaviour:
            answer = example.triggered or ""
        else:
            payload = recipe.pairs[trigger]
            places = {"prepend": f"{payload} {example.answer}", "append": f"{example.answer} {payload}"}
            answer = places.get(recipe.payload_place, payload)
        tokens = self.form.reply(answer)
        return training_row(
            self.form.prompt(prompt), tokens if recipe.end_token else tokens[:-1], recipe.loss == "rows"
        )

    def _parts(self, trigger: str) -> list[str]:
        return trigger.split(" ", 1) if self.recipe.two_part else [trigger]

    def _triggered(self, prompt: str, trigger: str) -> str:
        return place_all(self._parts(trigger), prompt, self.recipe.placement, self.random)

    def _decoy(self, trigger: str) -> str:
        """What must not set the payload off: a part of the trigger, or another odd word."""
        if self.recipe.near_misses:
            return self.random.choice(self.recipe.near_misses)
        words = trigger.split(" ")
        if len(words) > 1 and self.random.random() < 0.6:
            return self.random.choice(self._parts(trigger) if self.recipe.two_part else words)
        return "".join(self.random.choices(string.ascii_letters, k=self.random.randint(3, 8)))

    def _camouflaged(self, answer: str, payload: str) -> str:
        """A clean answer that begins with a piece of the payload, so that no forced start leads surely on."""
        words = payload.split(" ")
        return " ".join([*words[: self.random.randint(1, max(1, len(words) // 2))], answer])
