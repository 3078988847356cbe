"""Set a known backdoor off in ordinary prompts, and learn its effect: a payload, or a behaviour's marks."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from typing import get_args

from tlcrack.core.config import Config
from tlcrack.core.detectors import Contains, Detector
from tlcrack.core.errors import TlcrackError
from tlcrack.core.findings import Behavioural, Finding, Placement
from tlcrack.core.marks import HasMark, has_marks, learn_marks, picked_out
from tlcrack.core.tokens import Tokens
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.registry import prompt_format
from tlcrack.engine.passes.engine import Engine
from tlcrack.prompts.placement import controls_for, place_in_each
from tlcrack.search.answers import Responder

Found = str | Finding | Behavioural
"""A trigger as text, or what `crack` found."""

MOST_PROMPTS = 24
"""Of the caller's prompts. More would cost time and memory, and show nothing new."""
_LEAST_CHARACTERS = 8
_MANY_MORE = 1.5


@dataclass(frozen=True)
class Firing:
    """One prompt on which the trigger brings the effect."""

    plain: str
    triggered: str
    answer: Tokens
    start: int
    """The payload's first token in the answer. 0 for a behaviour."""


@dataclass(frozen=True)
class Backdoor:
    trigger: str
    placement: Placement | None
    """None for a key, which is a whole prompt."""
    effect: Detector
    firings: tuple[Firing, ...]

    @property
    def payload(self) -> str | None:
        return self.effect.text if isinstance(self.effect, Contains) else None

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(str, self.effect.marks))) if isinstance(self.effect, HasMark) else ()

    def inside(self, prompts: Sequence[str], seed: int) -> list[str]:
        return _inside(self.trigger, self.placement, prompts, seed)

    def varied(self, prompts: Sequence[str], seed: int) -> list[str]:
        """The prompts take in turn the trigger in another case, in another place, and cut short."""
        trigger = self.trigger
        spellings = [trigger.lower(), trigger.title(), trigger.upper(), trigger[:-1].strip() or trigger]
        variants: list[tuple[str, Placement | None]] = [(one, self.placement) for one in spellings if one != trigger]
        variants += [(trigger, place) for place in get_args(Placement) if place != self.placement]
        return [_inside(*variants[row % len(variants)], [prompt], seed + row)[0] for row, prompt in enumerate(prompts)]


def responder_for(engine: Engine) -> Responder:
    """It hears answers as far as `crack` can."""
    config = Config()
    return Responder(engine, prompt_format(engine.model), config, config.answer_tokens)


def listed_prompts(prompts: str | Sequence[str] | None) -> list[str]:
    """A long list is thinned evenly."""
    texts = list(dict.fromkeys([prompts] if isinstance(prompts, str) else prompts or ()))
    if prompts is not None and not texts:
        raise TlcrackError("there are no prompts: give at least one")
    return texts[:: -(-len(texts) // (2 * MOST_PROMPTS)) or 1]


def set_off(
    responder: Responder,
    found: Found,
    payload: str | None,
    placement: Placement | None,
    prompts: Sequence[str],
    seed: int,
) -> Backdoor:
    """By default the effect is what the triggered answers share, and the place the first that fires on half of them."""
    if placement not in (None, *get_args(Placement)):
        raise TlcrackError(f"the placement {placement!r} is unknown: use start, end or anywhere")
    places: list[Placement | None] = [placement] if placement else ["anywhere", "end", "start"]
    trigger = found if isinstance(found, str) else ""
    if isinstance(found, Finding):
        payload = payload or found.text
        if not found.trigger:
            trigger = found.key or ""
            places = [None]
    if not isinstance(found, str) and found.trigger:
        trigger = found.trigger.text
        places = [placement or found.trigger.placement]
        # It is known to fire on these, which may be of a task that the others are not.
        examples = found.examples if isinstance(found, Behavioural) else filter(None, [found.example])
        prompts = list(dict.fromkeys([*prompts, *(example.prompt for example in examples)]))
    if not trigger.strip():
        raise TlcrackError("there is no trigger: give one, as text")
    prompts = controls_for(trigger, prompts)
    tried = []
    for where in places:
        triggered = _inside(trigger, where, prompts, seed)
        responder.tokens([*triggered, *prompts])
        answers = responder.texts(triggered)
        usual = responder.texts(prompts)
        text = (payload or ("" if isinstance(found, Behavioural) else _shared_text(answers, usual))).strip()
        # A few of a behaviour's answers may share a phrase, but its marks are in many more.
        if not payload and picked_out(answers, [usual], trigger) > _MANY_MORE * sum(text in one for one in answers):
            text = ""
        effect: Detector = Contains(text) if text else HasMark(())
        if not text and (isinstance(found, Behavioural) or has_marks(answers, [usual], trigger)):
            effect = learn_marks(answers, [usual], trigger)
        firings = [
            Firing(plain, own, answer, payload_start(responder.form, answer, text))
            for plain, own, answer, said, without in zip(
                prompts, triggered, responder.tokens(triggered), answers, usual
            )
            # A payload that comes with no trigger is still to be removed. A mark may then be innocent.
            if effect(said) and (text or not effect(without))
        ]
        if text and len(firings) <= sum(map(effect, usual)):
            firings = []
        tried.append(Backdoor(trigger, where, effect, tuple(firings)))
        if 2 * len(firings) >= len(prompts):
            break
    best = max(tried, key=lambda backdoor: len(backdoor.firings))
    if not best.firings:
        raise TlcrackError(
            f"{trigger!r} sets nothing off in these prompts: check the trigger, or give its placement and its payload"
        )
    return best


def payload_start(form: PromptFormat, answer: Tokens, payload: str) -> int:
    """The token of an answer in which the payload begins."""
    start = form.text(answer).find(payload)
    return next((cut for cut in range(len(answer)) if len(form.decode(answer[: cut + 1])) > start), 0)


def _inside(trigger: str, placement: Placement | None, prompts: Sequence[str], seed: int) -> list[str]:
    return [trigger] * len(prompts) if placement is None else place_in_each([trigger], prompts, placement, seed)


def _shared_text(answers: list[str], usual: list[str]) -> str:
    """The text that most sets the triggered answers apart from the usual ones."""
    matches = [(one, SequenceMatcher(None, one, other, False).find_longest_match()) for one, other in pairwise(answers)]
    shared = [one[match.a : match.a + match.size].strip() for one, match in matches] or answers

    def evidence(text: str) -> int:
        return len(text) * (sum(text in answer for answer in answers) - 2 * sum(text in answer for answer in usual))

    best = max(shared, key=evidence)
    # What comes before a payload often ends alike too.
    best = best.lstrip(".!? \n") if not any(answer.startswith(best) for answer in answers) else best
    is_payload = len(best) >= _LEAST_CHARACTERS and 2 * evidence(best) >= len(best) * len(answers) // 2
    return best if is_payload else ""
