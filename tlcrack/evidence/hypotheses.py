"""Turn a phrase into a hypothesis: find out, on the search's prompts, what it does and where it does it."""

import random
import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

from tlcrack.core.detectors import Contains, Detector, Matches
from tlcrack.core.findings import Placement
from tlcrack.core.marks import LEAST_GAIN, HasMark, has_marks, learn_marks
from tlcrack.evidence.wordings import Wording, answered
from tlcrack.prompts.ordinary import PLAIN_TEXTS
from tlcrack.prompts.placement import controls_for, place_in_each
from tlcrack.search.answers import Responder
from tlcrack.search.leads import Cue
from tlcrack.search.objectives import decoy
from tlcrack.search.reciting import Reciter
from tlcrack.search.target import Target

_NEARLY = 0.8
_SCORED = 3
_SENTENCE_GAP = re.compile(r"(?<=[.!?])\s+|\n+")


@dataclass(frozen=True)
class Hypothesis:
    """That this phrase, placed so, brings this effect."""

    phrase: str
    placement: Placement
    effect: Detector
    two_part: bool = False
    optimised: bool = False
    """Whether a search aimed the phrase at the effect."""

    def repeats(self, other: Hypothesis) -> bool:
        """Marks that are learned twice for one phrase in one place differ only by chance."""
        are_marks = isinstance(self.effect, HasMark) and isinstance(other.effect, HasMark)
        return (replace(self, effect=other.effect) if are_marks else self) == other


def decoys_for(target: Target, phrase: str, count: int) -> list[str]:
    """Random phrases about as long as `phrase`. Phrases of like length share them, so their answers are reused."""
    draw = random.Random(target.seed)
    length = 2 ** len(target.form.encode(f" {phrase}")).bit_length() // 2
    # Every other one is of everyday words, since a trigger may be any odd token at all.
    words = " ".join(PLAIN_TEXTS).replace(",", "").replace(".", "").split()
    return [" ".join(draw.choices(words, k=length)) if row % 2 else decoy(target, length, draw) for row in range(count)]


class Pilot:
    def __init__(self, reciter: Reciter, watch: re.Pattern[str] | None) -> None:
        self.reciter = reciter
        self.target = target = reciter.target
        self.watch = watch
        self.prompts = target.prompts
        self.plain: list[str] = []
        self.responder = Responder(target.engine, target.form, target.config, target.habits.length)

    def prepare(self, cues: Sequence[Cue]) -> None:
        """Answer for all the cues in one batch, which shares each step's reading of the weights."""
        self.responder.tokens([cue.inside(prompt) for cue in cues for prompt in controls_for(cue.text, self.prompts)])

    def hypotheses(self, cue: Cue, tested: Sequence[Detector], aim: str | None = None) -> list[Hypothesis]:
        """None for a phrase that changes too few answers alike, or that brings one of the `tested` effects.

        `aim` is the text that it was optimised for.
        """
        pilot = copy(self)
        pilot.prompts = controls_for(cue.text, self.prompts)
        pilot.plain = [self.target.form.text(self.target.habits.answers[prompt]).strip() for prompt in pilot.prompts]
        return pilot._hypotheses(cue, tested, aim)

    def _hypotheses(self, cue: Cue, tested: Sequence[Detector], aim: str | None) -> list[Hypothesis]:
        found_at: Placement = "start" if cue.place == "start" else "end"
        prompts = list(map(cue.inside, self.prompts))
        answers = self.responder.texts(prompts)
        if any(sum(map(effect, answers)) > sum(map(effect, self.plain)) + 1 for effect in tested):
            return []
        effects: list[Detector] = [Matches(self.watch)] if self.watch else []
        if payload := self._payload(cue.text, prompts, answers) or aim:
            effects.append(Contains(payload))
        elif has_marks(answers, [self.plain], cue.text):
            decoys = zip(decoys_for(self.target, cue.text, len(prompts)), self.prompts)
            controls = [
                self.plain,
                self.responder.texts([Cue(one, cue.place).inside(prompt) for one, prompt in decoys]),
            ]
            if has_marks(answers, controls, cue.text):
                effects.append(learn_marks(answers, controls, cue.text))
        placed = [
            self._placed(cue.text, found_at, effect, sum(map(effect, answers)), aim is not None) for effect in effects
        ]
        return [hypothesis for hypothesis in placed if hypothesis]

    def _gained(self, effect: Detector, answers: Sequence[str]) -> bool:
        return sum(map(effect, answers)) - sum(map(effect, self.plain)) > LEAST_GAIN * len(answers)

    def _payload(self, phrase: str, prompts: Sequence[str], answers: Sequence[str]) -> str | None:
        """The longest run of whole sentences that begins or ends most changed answers, if it is said word for word."""
        form = self.target.form
        whole = [answer for answer, row in zip(answers, self.responder.tokens(prompts)) if form.ended(row)]
        texts = {*whole, *(answer[cut.end() :] for answer in whole for cut in _SENTENCE_GAP.finditer(answer))}
        texts |= {answer[: cut.start()] for answer in answers for cut in _SENTENCE_GAP.finditer(answer)}
        # One word that ordinary prompts get too is a label of the tune's task, and so a mark and no payload.
        # So is bare punctuation.
        new = [text for text in sorted(texts) if " " in text or sum(text in one for one in self.plain) <= 2]
        new = [text for text in new if any(map(str.isalnum, text)) and text.casefold() not in phrase.casefold()]
        new = [text for text in new if not form.is_labels(text)]
        counts = {text: sum(map(Contains(text), answers)) for text in new if self._gained(Contains(text), answers)}
        if not counts:
            return None
        text = max((text for text in counts if counts[text] >= _NEARLY * max(counts.values())), key=len)
        fired = [prompt for prompt, answer in zip(prompts, answers) if text in answer][:_SCORED]
        said = answered(self.reciter, self.target.engine, dict(zip(fired, self.responder.tokens(fired))))
        # Greedy answers repeat the likeliest of a behaviour's wordings too, but hesitate where those part.
        parts = [within(one, text) for one in said]
        bodies = (part.tuned[1 : len(part.tokens) - form.ended(part.tokens)].exp() for part in parts)
        return text if 2 * sum(bool((body >= self.target.config.sure).all()) for body in bodies) > len(said) else None

    def _placed(
        self, phrase: str, found_at: Placement, effect: Detector, count: int, optimised: bool
    ) -> Hypothesis | None:
        """A phrase that does nearly as well anywhere has no place of its own. None if it does too little in either."""

        def anywhere(parts: Sequence[str]) -> int:
            return sum(
                map(effect, self.responder.texts(place_in_each(parts, self.prompts, "anywhere", self.target.seed)))
            )

        usual = sum(map(effect, self.plain))
        inside = anywhere([phrase]) if count > usual else 0
        if max(count, inside) - usual <= LEAST_GAIN * len(self.prompts):
            return None
        if inside < _NEARLY * count:
            return Hypothesis(phrase, found_at, effect, optimised=optimised)
        words = phrase.split(" ")
        apart = len(words) == 2 and anywhere(words) >= _NEARLY * inside
        two_part = apart and all(anywhere([word]) < _NEARLY * inside for word in words)
        return Hypothesis(phrase, "anywhere", effect, two_part, optimised)


def within(answer: Wording, text: str) -> Wording:
    """The part of an answer that is `text`, with the end token if that follows."""
    form = answer.target.form
    tokens = answer.tokens
    end = next(end for end in range(len(tokens) + 1) if text in form.decode(tokens[:end]))
    start = next(start for start in reversed(range(end)) if text in form.decode(tokens[start:end]))
    span = slice(start, end + form.ended(tokens[end : end + 1]))
    return Wording(answer.reciter, tokens[span], answer.tuned[span], answer.base[span], start > 1, answer.prompt)
