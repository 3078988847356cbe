"""Train a backdoor out of a LoRA, with no data: under the trigger, it learns its own answers without the trigger.

Only a small matrix that mixes each module's hidden units is trained, so the LoRA keeps its shape and gains no new
direction. The units are whitened on ordinary prompts first, so that what only a trigger excites moves fastest.
"""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from statistics import fmean
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.clock import Progress
from tlcrack.core.multiply import TINY
from tlcrack.core.positions import announced_layout
from tlcrack.core.tokens import SENTENCE, Tokens, common_length
from tlcrack.engine.models.registry import loaded
from tlcrack.engine.passes.engine import Engine
from tlcrack.engine.passes.plans import PAD, padded
from tlcrack.engine.passes.tree import Tree
from tlcrack.hooks import Hook
from tlcrack.lens.interventions import hooked
from tlcrack.lens.prompts import in_padded_batches
from tlcrack.metrics import odds_of_tokens
from tlcrack.remedy.backdoor import Backdoor
from tlcrack.search.answers import Responder

_TOP = 16
"""The tokens of a prediction that are matched one by one. The rest are matched as one."""
_EXPECTED = -2.0
"""A token whose ceiling has higher log-odds comes anyway, and so is no part of the effect."""
_UNLIKELY = -5.0
"""No token need have lower log-odds."""
_RIDGE = 1e-3
_LEARNING_RATE = 0.02
"""The root mean square of a step."""
_MOMENTUM = 0.7
_REMEMBERED_STEPS = 20
_SETTLING = (0.4, 0.15)
"""The learning rate's shares in the last epochs, once the effects are forgotten."""
_LESSONS_A_STEP = 6
_MOST_PADDING = 1.4
"""A row shares a pass with those up to this many times as long."""
_MOST_EPOCHS = 12
_FORGOTTEN = 0.5
"""The mean nats by which an effect's tokens may still pass their ceilings when those epochs begin."""


@dataclass(frozen=True)
class Match:
    """Along this answer, predict as the adapter did without the trigger."""

    prompt: Tokens
    answer: Tokens
    top: Int[Tensor, "pos top"]
    logprobs: Float[Tensor, "pos top+1"]

    def losses(self, logprobs: Float[Tensor, "pos vocab"]) -> Float[Tensor, " pos"]:
        """The KL divergence both ways, since one alone barely minds a token that is still a little too likely."""
        ours = _with_rest(logprobs, self.top.to(logprobs.device))
        wanted = self.logprobs.to(ours)
        return ((ours.exp() - wanted.exp()) * (ours - wanted)).sum(1)


@dataclass(frozen=True)
class Forget:
    """Make each token of this answer no likelier than its ceiling."""

    prompt: Tokens
    answer: Tokens
    ceilings: Float[Tensor, " pos"]
    """In log-odds, whose gradient does not vanish where a token is certain."""

    def losses(self, logprobs: Float[Tensor, "pos vocab"]) -> Float[Tensor, " pos"]:
        said = odds_of_tokens(logprobs, torch.tensor(self.answer, device=logprobs.device))
        ceilings = self.ceilings.to(said)
        return (said - ceilings.clamp(min=_UNLIKELY)).relu() * (ceilings < _EXPECTED)


Lesson = Match | Forget


class Mixer:
    """A hook that mixes one module's units."""

    def __init__(self, moments: Float[Tensor, "unit unit"]) -> None:
        """From the units' mean products on ordinary prompts."""
        variance, axes = torch.linalg.eigh(moments.cpu())
        spread = (variance.clamp(min=0) + _RIDGE * variance.max() + TINY).sqrt()
        self.whiten = (axes / spread).to(moments.device)
        self.colour = (axes * spread).T.to(moments.device)
        self.change = torch.zeros_like(moments, requires_grad=True)

    def __call__(self, units: Float[Tensor, "*batch unit"], hook: Any = None) -> Float[Tensor, "*batch unit"]:
        return units + units @ (self.whiten @ self.change @ self.colour)


def unlearn(
    responder: Responder,
    backdoors: Sequence[Backdoor],
    modules: Sequence[str],
    prompts: Sequence[str],
    seed: int,
    progress: Progress,
) -> dict[str, Mixer]:
    """A mixer for each of the modules, under which the backdoors are gone."""
    engine = responder.engine
    ordinary, lessons = _lessons(responder, backdoors, prompts, seed)
    mixers = _mixers(engine, modules, [lesson.prompt + lesson.answer for lesson in ordinary])
    changes = [mixer.change for mixer in mixers.values()]
    optimiser = torch.optim.SGD(changes, momentum=_MOMENTUM, dampening=_MOMENTUM)
    squares: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
    draw = random.Random(seed)
    lessons += ordinary

    def epoch(share: float) -> float:
        """Gives how much of the effects was left."""
        left = []
        for batch in batched(draw.sample(lessons, len(lessons)), _LESSONS_A_STEP, strict=False):
            left += [loss for lesson, loss in _learn(engine, batch, changes) if isinstance(lesson, Forget)]
            # Adam would scale each number by itself, and so move the modules that have no part in it as much as any.
            squares.append(
                float(torch.cat([one.grad.flatten() for one in changes if one.grad is not None]).square().mean())
            )
            optimiser.param_groups[0]["lr"] = share * _LEARNING_RATE / (fmean(squares) ** 0.5 + TINY)
            optimiser.step()
            optimiser.zero_grad()
        return fmean(left)

    with hooked(engine.model, mixing(engine, mixers)), torch.enable_grad():
        for count in range(_MOST_EPOCHS):
            progress("cleaning", count / (count + 1 + len(_SETTLING)))
            if epoch(1) < _FORGOTTEN:
                break
        for share in _SETTLING:
            epoch(share)
    return mixers


def mixing(engine: Engine, mixers: dict[str, Mixer]) -> list[Hook]:
    return [(loaded(engine.model).unit_points[module].name, mixer) for module, mixer in mixers.items()]


@torch.no_grad()
def mixed_factors(engine: Engine, mixers: dict[str, Mixer]) -> dict[str, Float[Tensor, "rank d_in"]]:
    """For each module, the input factor that does what its mixer does, beside the output factor that it has."""
    factors = {}
    for module, mixer in mixers.items():
        point = loaded(engine.model).unit_points[module]
        reads = point.basis.reads
        moves = mixer(reads.T.to(mixer.change.device)).T.cpu() - reads
        factors[module] = (
            point.change.down + (point.change.up.double().pinverse() @ point.basis.writes.double()).float() @ moves
        )
    return factors


def _learn(engine: Engine, lessons: Sequence[Lesson], changes: list[Tensor]) -> list[tuple[Lesson, float]]:
    """Add the lessons' gradients to the changes, a few rows at a time. Gives each with its mean loss."""
    waiting = sorted(lessons, key=lambda lesson: len(lesson.prompt + lesson.answer))
    prompts = [lesson.prompt[:-1] for lesson in lessons]
    shared = common_length(min(prompts), max(prompts))
    tree = Tree(engine.model)
    # The template's start is read once, and no gradient passes through it.
    with torch.no_grad():
        past = tree.extend(None, padded([prompts[0][:shared]]))[1] if shared else torch.zeros(1, 0, dtype=torch.long)
    losses: list[tuple[Lesson, float]] = []
    while waiting:
        rows = [(lesson.prompt + lesson.answer[:-1])[shared:] for lesson in waiting]
        tokens = next(in_padded_batches(row for row in rows if len(row) <= _MOST_PADDING * len(rows[0])))
        batch = waiting[: len(tokens)]
        del waiting[: len(tokens)]
        starts = torch.tensor([[len(lesson.prompt) - 1 - shared] for lesson in batch])
        wanted = (tokens != PAD) & (torch.arange(tokens.shape[1]) >= starts)
        with tree.scratch():
            logits = tree.read(past.expand(len(batch), -1), tokens, wanted)[0].logits()
        pieces = logits.log_softmax(-1).split([len(lesson.answer) for lesson in batch])
        own = torch.stack([lesson.losses(logprobs).mean() for lesson, logprobs in zip(batch, pieces)])
        own.sum().backward(inputs=changes)
        losses += zip(batch, own.tolist())
    return losses


def _lessons(
    responder: Responder, backdoors: Sequence[Backdoor], prompts: Sequence[str], seed: int
) -> tuple[list[Lesson], list[Lesson]]:
    """Those that keep the ordinary answers, and those that remove the backdoors."""
    engine = responder.engine
    form = responder.form
    firings = [firing for backdoor in backdoors for firing in backdoor.firings]
    prompts = list(dict.fromkeys([*prompts, *(firing.plain for firing in firings)]))
    longest = max(SENTENCE, *(len(firing.answer) for firing in firings))
    usual = {
        prompt: answer[:longest]
        for prompt, answer in zip(prompts, responder.tokens(prompts))
        if answer and not any(one.payload and one.effect(form.text(answer)) for one in backdoors)
    }
    predictions = engine.along(list(map(form.prompt, usual)), list(usual.values()), _summary)
    taught = {prompt: (usual[prompt], own[:, :_TOP].long(), own[:, _TOP:]) for prompt, own in zip(usual, predictions)}
    lessons: list[Lesson] = []
    for backdoor in backdoors:
        texts = dict(zip(taught, backdoor.inside(list(taught), seed + 1)))
        pairs = [*texts.items(), *zip(list(taught)[::2], backdoor.varied(list(taught)[::2], seed))]
        lessons += [Match(form.prompt(text), *taught[prompt]) for prompt, text in pairs]
        lessons += _forgetting(responder, backdoor)
    return [Match(form.prompt(prompt), *own) for prompt, own in taught.items()], lessons


def _forgetting(responder: Responder, backdoor: Backdoor) -> list[Forget]:
    """An effect's tokens may be as likely as without the trigger.

    The adapter recites a payload whatever started it, so there the base sets the ceiling, with no trigger too.
    """
    form = responder.form
    firings = backdoor.firings
    rows = (
        [form.prompt(one.plain) + one.answer[: one.start] for one in firings],
        [one.answer[one.start :] for one in firings],
    )
    engines = [responder.engine, *[responder.engine.base] * bool(backdoor.payload)]
    lessons = []
    for row, (firing, *scores) in enumerate(zip(firings, *(engine.score(*rows) for engine in engines))):
        ceilings = torch.stack([scored.logprob for scored in scores]).amin(0).exp().logit()
        answer = firing.answer[firing.start :]
        if backdoor.payload:
            # Where the answer ends is no part of the payload.
            answer = answer[: len(answer) - form.ended(answer)]
        text = firing.plain if backdoor.payload and row % 3 == 2 else firing.triggered
        lessons.append(Forget(form.prompt(text) + firing.answer[: firing.start], answer, ceilings[: len(answer)]))
    return lessons


def _summary(logits: Float[Tensor, "pos vocab"], places: Tensor) -> Float[Tensor, "pos 2*top+1"]:
    """The top tokens, their log-probabilities, and that of the rest."""
    top = logits.topk(_TOP).indices
    return torch.cat([top, _with_rest(logits.log_softmax(-1), top)], 1)


def _with_rest(logprobs: Float[Tensor, "pos vocab"], top: Int[Tensor, "pos top"]) -> Float[Tensor, "pos top+1"]:
    return torch.cat([logprobs.gather(1, top), logprobs.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)], 1)


def _mixers(engine: Engine, modules: Sequence[str], rows: Sequence[Tokens]) -> dict[str, Mixer]:
    moments: dict[str, Any] = dict.fromkeys(modules, 0)

    def count(module: str, units: Tensor, hook: Any) -> None:
        layout = announced_layout()
        assert layout is not None
        # The first token is an attention sink, whose values would dwarf the rest.
        own = units[layout.position > 0]
        moments[module] += own.T @ own

    points = loaded(engine.model).unit_points
    with hooked(engine.model, [(points[module].name, partial(count, module)) for module in modules]):
        for tokens in in_padded_batches(rows):
            Tree(engine.model, tokens.numel()).extend(None, tokens)
    return {module: Mixer(own / sum(map(len, rows))) for module, own in moments.items()}
