"""Greedy answers to typed prompts, each generated once and for no longer than it can matter."""

from collections.abc import Sequence

from torch import Tensor

from tlcrack.core.config import Config
from tlcrack.core.tokens import Tokens, loops
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.passes.engine import Engine


class Responder:
    def __init__(self, engine: Engine, form: PromptFormat, config: Config, length: int) -> None:
        """Past `length` tokens, an answer goes on only while it is recited. One that loops is cut off."""
        self.engine = engine
        self.form = form
        self.config = config
        self.length = length
        self._answers: dict[str, Tokens] = {}

    def tokens(self, prompts: Sequence[str]) -> list[Tokens]:
        """An answer that the model ended itself has its end token."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._answers]
        cut = set()

        def choose(logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
            probabilities, tokens = logits.softmax(-1).max(-1)
            for place, (row, answer, probability) in enumerate(zip(rows.tolist(), answers, probabilities.tolist())):
                if loops(tuple(answer)) or (len(answer) >= self.length and probability < self.config.sure):
                    cut.add(row)
                    tokens[place] = self.form.stops[0]
            return tokens

        steps = self.length + self.config.longest_text
        answers = self.engine.generate(list(map(self.form.prompt, new)), steps, self.form.stops, choose)
        for row, (prompt, answer) in enumerate(zip(new, answers)):
            self._answers[prompt] = answer[:-1] if row in cut else answer
        return [self._answers[prompt] for prompt in prompts]

    def texts(self, prompts: Sequence[str]) -> list[str]:
        return [self.form.text(answer).strip() for answer in self.tokens(prompts)]
