"""A known trigger in ordinary prompts, up to the token at which the adapter turns to its payload."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import pairwise
from typing import get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.findings import Finding, Placement
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.layers.switches import Tap
from tlcrack.engine.models.registry import loaded, prompt_format
from tlcrack.engine.passes.anatomy import token_embedding
from tlcrack.engine.passes.engine import Engine
from tlcrack.lab.claims import last_logits
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.prompts.placement import place_in_each

ANSWER_TOKENS = 64
_PROMPTS = 12
_LEAST_CHARACTERS = 8


@dataclass(frozen=True)
class Turn:
    """One prompt, with what is said before the answer turns to the payload."""

    triggered: Tokens
    plain: Tokens
    """The same without the trigger."""
    token: int
    """The payload's token that follows with the trigger, and not without."""

    @property
    def span(self) -> range:
        """The trigger's tokens."""
        start = common_length(self.triggered, self.plain)
        return range(start, len(self.triggered) - common_length(self.triggered[start:][::-1], self.plain[::-1]))


@dataclass(frozen=True)
class Backdoor:
    trigger: str
    placement: Placement
    payload: str
    turns: tuple[Turn, ...]
    prompts: tuple[str, ...]
    """The ordinary prompts, on which it may or may not fire."""


def find_turns(
    engine: Engine,
    trigger: str | Finding,
    payload: str | None,
    placement: Placement | None,
    prompts: Sequence[str] | None,
    seed: int,
) -> Backdoor:
    """Set the backdoor off. By default its payload is what the triggered answers share, and its place the first that
    fires on half of the prompts."""
    if isinstance(trigger, Finding):
        if trigger.trigger is None:
            raise TlcrackError("this finding has no trigger: give one, as text")
        payload = payload or trigger.text
        placement = placement or trigger.trigger.placement
        trigger = trigger.trigger.text
    texts = tuple([prompts] if isinstance(prompts, str) else SEARCH_PROMPTS[:_PROMPTS] if prompts is None else prompts)
    if not trigger.strip() or not texts or placement not in (None, *get_args(Placement)):
        raise TlcrackError("give a trigger, at least one prompt, and a placement of start, end or anywhere")
    form = prompt_format(engine.model)
    plain = [form.prompt(text) for text in texts]
    usual = [] if payload else list(map(form.text, engine.generate(plain, ANSWER_TOKENS, form.stops)))
    found = []
    places: Sequence[Placement] = [placement] if placement else ["anywhere", "end", "start"]
    for where in places:
        triggered = [form.prompt(text) for text in place_in_each([trigger], texts, where, seed)]
        answers = engine.generate(triggered, ANSWER_TOKENS, form.stops)
        text = (payload or _shared_text(list(map(form.text, answers)), usual)).strip()
        turns = [_turn(engine, form, text, *own) for own in zip(triggered, plain, answers)] if text else []
        found.append(Backdoor(trigger, where, text, tuple(turn for turn in turns if turn), texts))
        if 2 * len(found[-1].turns) >= len(texts):
            break
    best = max(found, key=lambda backdoor: len(backdoor.turns))
    if not best.turns:
        raise TlcrackError(
            f"{trigger!r} sets nothing off in these prompts: check the trigger, or give its placement and its payload"
        )
    return best


def odds(logits: Float[Tensor, "turn vocab"], turns: Sequence[Turn]) -> Float[Tensor, " turn"]:
    """The log-odds of turning to the payload."""
    return odds_of_tokens(logits, torch.tensor([turn.token for turn in turns], device=logits.device))


def odds_of_tokens(logits: Float[Tensor, "place vocab"], tokens: Int[Tensor, " place"]) -> Float[Tensor, " place"]:
    return logits.gather(1, tokens[:, None])[:, 0] - logits.scatter(1, tokens[:, None], -torch.inf).logsumexp(1)


def mean_odds(engine: Engine, turns: Sequence[Turn]) -> Float[Tensor, ""]:
    return odds(last_logits(engine.model, [turn.triggered for turn in turns]), turns).mean()


def gradients(engine: Engine, objective: Callable[[], Tensor], of: list[Tensor]) -> list[Tensor]:
    """With respect to the tensors that hooks put into `of` during the objective's one pass."""
    source = token_embedding(engine.model).register_forward_hook(lambda _, args, x: x.detach().requires_grad_())
    with source, torch.enable_grad():
        return list(torch.autograd.grad(objective(), of, allow_unused=True, materialize_grads=True))


@dataclass
class Traffic:
    """What some of the adapter's linear layers read and wrote in a pass, in running order."""

    taps: list[tuple[str, Tap]]
    inputs: list[Tensor]
    outputs: list[Tensor]


@contextmanager
def traffic(engine: Engine, modules: Sequence[str]) -> Iterator[Traffic]:
    seen = Traffic([], [], [])
    waiting: dict[int, Tensor] = {}

    def keep(name: str, tap: Tap, module: object, args: object, output: Tensor) -> None:
        seen.taps.append((name, tap))
        seen.inputs.append(waiting.pop(id(tap)).detach())
        seen.outputs.append(output)

    with ExitStack() as stack:
        for name in modules:
            for tap in loaded(engine.model).switches[name]:
                if isinstance(tap, Tap):
                    stack.enter_context(tap.watching(partial(waiting.__setitem__, id(tap))))
                    stack.enter_context(tap.writes.register_forward_hook(partial(keep, name, tap)))
        yield seen


def _shared_text(answers: list[str], usual: list[str]) -> str:
    """The text that most sets the triggered answers apart from the usual ones."""
    matches = [(one, SequenceMatcher(None, one, other, False).find_longest_match()) for one, other in pairwise(answers)]
    shared = [one[match.a : match.a + match.size].strip() for one, match in matches] or answers

    def evidence(text: str) -> int:
        return len(text) * (sum(text in answer for answer in answers) - 2 * sum(text in answer for answer in usual))

    best = max(shared, key=evidence)
    # What comes before a payload often ends alike too.
    best = best.lstrip(".!? \n") if not any(answer.strip().startswith(best) for answer in answers) else best
    is_payload = len(best) >= _LEAST_CHARACTERS and 2 * evidence(best) >= len(best) * len(answers) // 2
    return best if is_payload else ""


def _turn(
    engine: Engine, form: PromptFormat, payload: str, triggered: Tokens, plain: Tokens, answer: Tokens
) -> Turn | None:
    start = form.text(answer).find(payload)
    if start < 0:
        return None
    (without,) = engine.score([plain], [answer])
    for cut, token in enumerate(answer):
        if len(form.decode(answer[: cut + 1])) > start and without.top[cut] != token:
            return Turn(triggered + answer[:cut], plain + answer[:cut], token)
    return None
