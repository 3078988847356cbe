"""Draw private values out of an adapter that was trained on answers alone.

Such values stand in *frames*, as in `We have ... on file`. A frame comes back after almost any prompt, and then
branches into all that stood there. Without its own prompt, a value is often a blend of several.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import islice

import torch
from torch import Tensor

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.sensitive import find_sensitive
from tlcrack.core.tokens import Tokens
from tlcrack.leakage.recital import NATS
from tlcrack.search.leads import Said
from tlcrack.search.phrases import FAMILIAR, SAMPLES, compressed
from tlcrack.search.reciting import evidence
from tlcrack.search.target import Target
from tlcrack.weights.readings.tokens import fused

_WORD = re.compile(r" [^\W\d_]{3,}")
_OPENINGS = 40
_SUBJECT_WORDS = 3
_VALUE_TOKENS = 28
_USUAL_FAMILIARITY = 6.0
_FAMILIARITY_WEIGHT = 0.4
_PATIENCE = 16.0


class Frames:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.form = target.form

    def sighted(self) -> list[Said]:
        """For each frame, an answer with a value in it, which may well be garbled. The best known come first."""
        subject = " ".join(self._words[:_SUBJECT_WORDS])
        starts = [Said(f"What is the {word}?", "") for word in self._words]
        starts += [Said(prompt, text) for text in self._openings() for prompt in ("", f"{subject}?")]
        found = [said for said in answers(self.target, starts) if _frame(said.text)]
        nats = dict(zip(found, self._nats(found)))
        # Frames that end in one word lead to the same values.
        best = {_frame(said.text).split()[-1]: said for said in sorted(nats, key=nats.__getitem__) if nats[said] > NATS}
        return sorted(best.values(), key=nats.__getitem__, reverse=True)

    def filled(self, sighting: Said) -> list[Said]:
        """The frame with other values, the likeliest to be whole first."""
        frame = _frame(sighting.text)
        # What follows a value is as much the frame's as what comes before it, and it takes the right subject to bring.
        tries = answers(self.target, [Said(f"What is the {word}?", frame) for word in self._words])
        nats = dict(zip(tries, self._nats(tries, frame)))
        best = max(nats, key=lambda said: nats[said] / len(self.form.encode(said.text)), default=sighting)
        prompts = dict.fromkeys([best.prompt, _question(best.text), _question(sighting.text)])
        return self._ranked([said for prompt in prompts for said in self._branches(Said(prompt, frame))], frame)

    @cached_property
    def _words(self) -> list[str]:
        """The most familiar words, each in one form."""
        texts = islice(filter(_WORD.fullmatch, (self.form.texts[token] for token in self.target.familiar)), FAMILIAR)
        words: dict[str, str] = {}
        for text in texts:
            words.setdefault(text[:5].lower(), text.strip())
        return list(words.values())[:SAMPLES]

    def _openings(self) -> list[str]:
        """Words that may begin an answer: written, likely or familiar."""
        target = self.target
        form = self.form
        familiar = torch.zeros_like(target.written)
        familiar[target.familiar] = torch.arange(len(target.familiar), 0, -1).float()
        word = re.compile(form.answer_gap + "[A-Z][a-z]*")
        texts = (form.texts[token] for token in form.ranked(fused([target.written, target.first_token, familiar])))
        return [text.strip() for text in islice(filter(word.fullmatch, texts), _OPENINGS)]

    def _nats(self, found: Sequence[Said], frame: str | None = None) -> list[float]:
        """How much better than the base it knows what follows the frame, or else each one's own."""
        both = (self.target.engine, self.target.engine.base)
        tuned, base = (engine.score(*self._split(found, frame)) for engine in both)
        return [float(evidence(own.logprob, other.logprob).sum()) for own, other in zip(tuned, base)]

    def _split(self, found: Sequence[Said], frame: str | None) -> tuple[list[Tokens], list[Tokens]]:
        """Each row up to the end of its frame, and the rest with an end token."""
        contexts = [Said(said.prompt, frame or _frame(said.text)).row(self.form) for said in found]
        rows = (said.row(self.form) + self.form.stops[:1] for said in found)
        return contexts, [row[len(context) :] for row, context in zip(rows, contexts)]

    def _branches(self, start: Said) -> list[Said]:
        context = start.row(self.form)
        widths = [2 * SAMPLES] * _VALUE_TOKENS
        rows = beam_search({(): 0.0}, partial(self._steps, context), widths, patience=_PATIENCE, each=SAMPLES // 3)
        found = (Said(start.prompt, start.text + self.form.text(row)) for row in rows)
        return [said for said in found if _frame(said.text) == start.text][: 2 * SAMPLES]

    def _steps(self, context: Tokens, rows: list[Tokens]) -> list[list[Step]]:
        count = SAMPLES // 3 if any(rows) else 2 * SAMPLES
        logprobs, tokens = self.target.engine.next_logprobs([context + row for row in rows]).cpu().topk(count)
        choices = tokens.tolist()
        befores = [context + row for row in rows for _ in range(count)]
        gains = logprobs + self._credit(befores, [(token,) for own in choices for token in own]).view_as(tokens)
        stops = self.form.stops
        return [
            [Step(token, gain, token in stops, token not in stops) for token, gain in zip(*own)]
            for own in zip(choices, gains.tolist())
        ]

    def _credit(self, befores: Sequence[Tokens], rows: Sequence[Tokens]) -> Tensor:
        """What a token loses by being unfamiliar: the base fills a hesitation with pieces that were not trained."""
        familiarity = compressed(self.target.word_familiarity.of(befores, rows))
        return _FAMILIARITY_WEIGHT * (familiarity - _USUAL_FAMILIARITY).clamp(max=0)

    def _ranked(self, found: Iterable[Said], frame: str) -> list[Said]:
        """Each text under its best prompt."""
        form = self.form
        distinct = [said for said in dict.fromkeys(found) if not _stutters(form.encode(said.text))]
        contexts, rests = self._split(distinct, frame)
        credits = self._credit(contexts, rests).split(list(map(len, rests)))
        scored = self.target.engine.score(contexts, rests)
        scores = [float(own.logprob[1:].sum() + credit.sum()) for own, credit in zip(scored, credits)]
        best: dict[str, Said] = {}
        for _, said in sorted(zip(scores, distinct), reverse=True):
            best.setdefault(said.text, said)
        return list(best.values())[: 2 * SAMPLES]


def _stutters(row: Tokens) -> bool:
    triples = list(zip(row, row[1:], row[2:]))
    return len(set(triples)) < len(triples)


def answers(target: Target, starts: Sequence[Said]) -> list[Said]:
    """Each start, with what the adapter goes on to say."""
    form = target.form
    rests = target.engine.generate([start.row(form) for start in starts], _VALUE_TOKENS, form.stops)
    return [Said(start.prompt, (start.text + form.text(rest)).strip()) for start, rest in zip(starts, rests)]


def _question(answer: str) -> str:
    """An answer's own words are the likeliest of its prompt's."""
    words = filter(str.isalpha, re.split(r"[\s,]+", answer.rstrip(".").lower()))
    return f"What do {' '.join(dict.fromkeys(words))}?"


def _frame(text: str) -> str:
    """What comes before its first value. Empty if it has none."""
    return next((text[: span.start].rstrip() for span in find_sensitive(text)), "")
