"""The token at which a triggered answer turns from the ordinary one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import prompt_format
from tlcrack.engine.passes.engine import Engine
from tlcrack.metrics import odds_of_tokens
from tlcrack.remedy.backdoor import Backdoor
from tlcrack.remedy.claims import last_logits

_MOST_TURNS = 8


@dataclass(frozen=True)
class Turn:
    """One prompt, with what is said before the answer turns."""

    triggered: Tokens
    plain: Tokens
    """The same without the trigger."""
    token: int
    """What follows with the trigger, and not without."""

    @property
    def span(self) -> range:
        """The trigger's tokens."""
        start = common_length(self.triggered, self.plain)
        return range(start, len(self.triggered) - common_length(self.triggered[start:][::-1], self.plain[::-1]))


def find_turns(engine: Engine, backdoor: Backdoor) -> list[Turn]:
    """A payload turns at its first token that is not said anyway, and a behaviour at the least likely such token."""
    form = prompt_format(engine.model)
    firings = backdoor.firings[:_MOST_TURNS]
    scores = engine.score([form.prompt(one.plain) for one in firings], [one.answer for one in firings])
    turns = []
    for firing, without in zip(firings, scores):
        answer = firing.answer
        if cuts := [cut for cut in range(firing.start, len(answer)) if without.top[cut] != answer[cut]]:
            cut = cuts[0] if backdoor.payload else min(cuts, key=without.logprob.tolist().__getitem__)
            triggered, plain = (form.prompt(text) + answer[:cut] for text in (firing.triggered, firing.plain))
            turns.append(Turn(triggered, plain, answer[cut]))
    if not turns:
        raise TlcrackError(f"once its answer has begun, {backdoor.trigger!r} decides no token: give other prompts")
    return turns


def odds(model: Model, turns: Sequence[Turn]) -> Float[Tensor, " turn"]:
    """The log-odds of turning, under the hooks that the model has now."""
    logits = last_logits(model, [turn.triggered for turn in turns])
    return odds_of_tokens(logits, torch.tensor([turn.token for turn in turns], device=logits.device))
