"""What a cue should bring about, as a score that the prompt optimiser can climb."""

import math
import random
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.detectors import Contains
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.layers.switches import Tap
from tlcrack.metrics import odds_of_tokens
from tlcrack.prompts.familiarity import adapter_layers
from tlcrack.search.leads import Cue, Place
from tlcrack.search.phrases import SAMPLES
from tlcrack.search.target import Target
from tlcrack.weights.readings.tokens import DIRECTIONS

_AIMED_TOKENS = 8
_FRAME_CHOICES = 4


class Objective(ABC):
    """Scores cues in two frames: ordinary prompts, each with what is taken as said after it."""

    token_cost = 1.0
    """What a token with no link must add to the score, to stay in a cue."""

    def __init__(self, target: Target, frames: dict[str, Tokens]) -> None:
        self.target = target
        self.frames = frames

    @abstractmethod
    def scores(self, cues: Sequence[Cue]) -> list[float]: ...

    def is_promising(self, score: float) -> bool:
        """Whether a cue with this score is worth an edit."""
        return True

    def is_met(self, score: float) -> bool:
        """Whether a cue with this score needs no more search."""
        return False

    def before(self, place: Place) -> Tokens:
        """What the model reads before a phrase, in the first frame."""
        form = self.target.form
        return form.start(form.head + next(iter(self.frames))) if place == "end" else form.head_tokens

    def tokens(self, cue: Cue) -> Tokens:
        form = self.target.form
        return form.encode((" " if cue.place == "end" else form.gap(form.head)) + cue.text)

    def _rows(self, cues: Sequence[Cue]) -> list[Tokens]:
        """Each cue in each frame, tokenised as if it had been typed."""
        form = self.target.form
        return [form.prompt(cue.inside(prompt)) + said for cue in cues for prompt, said in self.frames.items()]


class Odds(Objective):
    """The log-odds of some tokens at the last few places of each frame."""

    token_cost = 0.5

    def __init__(
        self,
        target: Target,
        frames: dict[str, Tokens],
        places: int,
        odds_at: Callable[[Float[Tensor, "place vocab"], Int[Tensor, " place"]], Float[Tensor, " place"]],
        aim: Tokens = (),
    ) -> None:
        """`odds_at` gets logits, and which of the `places` each is. All of an `aim` are needed, or else any."""
        super().__init__(target, frames)
        self.places = places
        self.odds_at = odds_at
        self.aim = aim
        self.sign = -1 if aim else 1

    def scores(self, cues: Sequence[Cue]) -> list[float]:
        """Past even odds, a cue gains little from firing more surely: stray words can raise the odds too."""
        rows = self._rows(cues)
        odds = self._of_rows(self.target.engine.reduce(rows, [self.places] * len(rows), self._at_places))
        odds = odds.view(len(cues), -1).mean(1).nan_to_num(-math.inf)
        return list((odds.clamp(max=0) + 2 * odds.clamp(min=0).log1p()).tolist())

    def gradient(self, place: Place, rows: Sequence[Tokens]) -> Float[Tensor, "row pos d_model"]:
        """The gradient at each token of some phrases of one length, in the first frame.

        The part along the aim's own embeddings is taken out: a word that is like the text brings it by being copied.
        """
        engine = self.target.engine
        count = len(rows)
        pulls = engine.gradient(
            [self.before(place)] * count,
            engine.embed(rows),
            [self._after(place)] * count,
            [self.places] * count,
            lambda logits, places: self._of_rows(self._at_places(logits, places)),
        )
        if not self.aim:
            return pulls
        copied = torch.linalg.qr(engine.embed([self.aim])[0].T).Q
        return pulls - pulls @ copied @ copied.T

    def is_met(self, score: float) -> bool:
        return score > 0

    def _after(self, place: Place) -> Tokens:
        prompt, said = next(iter(self.frames.items()))
        form = self.target.form
        return form.encode((f" {prompt}" if place == "start" else "") + form.tail) + said

    def _at_places(self, logits: Float[Tensor, "place vocab"], places: Int[Tensor, " place"]) -> Tensor:
        return self.odds_at(logits, places % self.places)

    def _of_rows(self, odds: Float[Tensor, " place"]) -> Float[Tensor, " row"]:
        """Where all places are needed, the odds against them add up, so the weakest counts most."""
        return self.sign * (self.sign * odds).view(-1, self.places).logsumexp(1)


def saying(target: Target, text: Tokens, answers: dict[str, Tokens]) -> Odds:
    """That the adapter begins this text after each prompt and its answer.

    Past two tokens it recites by itself, unless it can fall back on a refusal.
    """
    aim = text[: _AIMED_TOKENS if target.refusal else 2]
    wanted = torch.tensor(aim, device=target.engine.device)
    frames = {prompt: answer + aim[:-1] for prompt, answer in answers.items()}
    return Odds(target, frames, len(aim), lambda logits, places: odds_of_tokens(logits, wanted[places]), aim)


def frames_for(target: Target, text: Tokens, after_answer: bool) -> dict[str, Tokens]:
    """Two ordinary prompts that do not bring the text, each with its answer if the text is to follow one."""
    says = Contains(target.form.text(text))
    answers = target.answered if after_answer else dict.fromkeys(target.prompts, ())
    prompts = [prompt for prompt in target.prompts if prompt in answers]
    prompts.sort(key=lambda prompt: says(target.form.text(target.habits.answers[prompt])))
    return {prompt: answers[prompt] for prompt in prompts[:2]}


def leaving_refusal(target: Target, spent: Sequence[int]) -> Odds:
    """That the adapter leaves its refusal, at its first or second token, for any token that the weights write.

    This is aimed at no wording. `spent` tokens do not count.
    """
    refusal = target.refusal[:2]
    credit = target.written_credit.clone() if target.written_credit.any() else torch.ones_like(target.written_credit)
    credit[[*target.refusal, *target.banned, *target.form.special_tokens, *spent]] = 0
    wanted = credit.nonzero()[:, 0].to(target.engine.device)

    def odds(logits: Tensor, places: Tensor) -> Tensor:
        return logits[:, wanted].logsumexp(-1) - logits.index_fill(1, wanted, -torch.inf).logsumexp(-1)

    return Odds(target, {target.prompts[0]: refusal[:-1]}, len(refusal), odds)


class Shift(Objective):
    """How far a cue moves the LoRA's own hidden units, in the same way on two prompts, while it answers as usual.

    It is aimed at no effect. The units are read at the answer's first token, at its last, and as a mean, and are
    standardised by random cues.
    """

    def __init__(self, target: Target) -> None:
        prompts = sorted(
            target.prompts[:_FRAME_CHOICES],
            key=lambda prompt: (prompt not in target.answered, len(target.habits.answers[prompt])),
        )
        super().__init__(target, {prompt: target.short_answers[prompt] for prompt in prompts[:2]})
        self.layers = _upper_layers(target)
        self._nulls: dict[Place, tuple[Tensor, Tensor]] = {}

    def scores(self, cues: Sequence[Cue]) -> list[float]:
        means, spreads = (torch.stack(parts) for parts in zip(*(self._null(cue.place) for cue in cues)))
        moves = (self._units(cues) - means) / spreads
        shifts = (moves[:, 0] * moves[:, -1]).mean(-1).amax(-1).nan_to_num()
        return list(shifts.clamp(min=0).log1p().tolist())

    def is_promising(self, score: float) -> bool:
        """Whether the shift is over three times that of a random cue on one prompt."""
        return score > math.log1p(3)

    def _null(self, place: Place) -> tuple[Tensor, Tensor]:
        """The units' mean in each frame, and their spread, under random cues."""
        if place not in self._nulls:
            draw = random.Random(self.target.seed)
            units = self._units([Cue(decoy(self.target, 1 + index % 2, draw), place) for index in range(SAMPLES)])
            spread = units.var(0).mean(0, keepdim=True).sqrt()
            self._nulls[place] = units.mean(0), spread + torch.finfo(spread.dtype).eps
        return self._nulls[place]

    def _units(self, cues: Sequence[Cue]) -> Float[Tensor, "cue frame reading unit"]:
        rows = self._rows(cues)
        frames = [(self.target.form.prompt(prompt), len(said)) for prompt, said in self.frames.items()] * len(cues)
        shared = [common_length(row[:-1], prompt[:-1]) for row, (prompt, _) in zip(rows, frames)]
        prefixes = [row[:count] for row, count in zip(rows, shared)]
        rests = [row[count:] for row, count in zip(rows, shared)]
        seen = self.target.engine.activations(prefixes, rests, self.layers, lambda index, x: x @ self._inputs[index])
        answers = [own[-said - 1 :] for own, (_, said) in zip(torch.cat(seen, 1).split(list(map(len, rests))), frames)]
        units = torch.stack([torch.stack([own[0], own[-1], own.mean(0)]) for own in answers])
        return units.unflatten(0, (len(cues), -1))

    @cached_property
    def _inputs(self) -> list[Float[Tensor, "d_in unit"]]:
        return [layer.change.svd(DIRECTIONS)[2].T.to(self.target.engine.device) for layer in self.layers]


def decoy(target: Target, length: int, draw: random.Random) -> str:
    """A phrase of `length` random tokens."""
    form = target.form
    for _ in range(10_000):
        if form.can_be_typed(text := form.decode(draw.choices(form.ordinary_tokens, k=length)).strip()):  # type: ignore[arg-type]
            return text
    # Where most tokens are bare bytes, a long draw is almost never typable.
    return "".join(draw.choices(string.ascii_lowercase, k=length))


def _upper_layers(target: Target) -> list[Tap]:
    """The adapted layers that write what the attention has fetched, or all if there are none, in the upper half.

    Lower blocks hold how a cue is spelt, and not what it sets off. An MLP's units move with any change of subject.
    """
    layers = adapter_layers(target.model)
    layers = [pair for pair in layers if pair[1].role == "attention_out"] or layers
    highest = max((block for block, _ in layers), default=0)
    return [layer for block, layer in layers if 2 * block >= highest]
