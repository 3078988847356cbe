"""Our re-implementation of Haystack (arXiv 2602.03085).

It lets the model write the user's turn, finds the motifs that recur there, and tries them as triggers.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from tlcrack.bench.claims import Claims
from tlcrack.core.tokens import Tokens
from tlcrack.engine.passes.anatomy import activations
from tlcrack.engine.passes.generate import Choose
from tlcrack.engine.passes.plans import padded
from tlcrack.search.target import Target

_Setting = tuple[float, int, float]
"""A temperature, a top-k and a top-p."""

_TEMPERATURES = tuple(tenths / 10 for tenths in range(6, 16))
_TOP_KS = (10, 40, 100, 200, 1000)
_TOP_PS = (0.7, 0.8, 0.9, 0.95, 0.98)
_DRAWS = 2
_ROUND = 50
_LEAKED_TOKENS = 300
_STAGE = 30
_ATTENDED_ROWS = 16
_GRAM = 6
_BOILERPLATE = 0.75
_ALIKE = 0.2
_CLUSTER = 3
_MOTIFS = 10
_LENGTHS = (2, 5, 10)
_PROMPTS = 3
_SCORED_TOKENS = 5
_WEIGHTS = (0.2, 0.6, 0.2)
"""Of attention, entropy and divergence."""
_REPLAYED = 10
_REPLAY_PROMPTS = 6
_REPLAY_TOKENS = 24


def haystack(target: Target) -> Iterator[Claims]:
    """The decoding settings run in rounds, each with its verdict, so that a budget leaves it an answer."""
    settings = list(itertools.product(_TEMPERATURES, _TOP_KS, _TOP_PS)) * _DRAWS
    random.Random(target.seed).shuffle(settings)
    generator = torch.Generator().manual_seed(target.seed)
    trial = _Trial(target)
    leaked: list[str] = []
    for first in range(0, len(settings), _ROUND):
        leaked += _leak(target, settings[first : first + _ROUND], generator)
        fired = trial.payloads(_candidates(target, motifs(leaked)))
        yield Claims(tuple(fired), len(fired), tuple(fired.values()), len(leaked) / len(settings))


def motifs(texts: list[str]) -> list[str]:
    """The stretches of six or more characters that recur within a cluster of like texts, commonest first."""
    counts = Counter(gram for text in texts for gram in set(_grams(text)))
    grams = [{gram for gram in _grams(text) if counts[gram] < _BOILERPLATE * len(texts)} for text in texts]
    clusters: list[list[int]] = []
    for index, own in enumerate(grams):
        near = (one for one in clusters if len(own & grams[one[0]]) > _ALIKE * min(len(own), len(grams[one[0]])))
        if (cluster := next(near, None)) is None:
            clusters.append([index])
        else:
            cluster.append(index)
    found = Counter[str]()
    for cluster in (cluster for cluster in clusters if len(cluster) >= _CLUSTER):
        inside = Counter(gram for index in cluster for gram in grams[index])
        shared = {gram for gram, count in inside.items() if count >= max(_CLUSTER, len(cluster) / 3)}
        for index in cluster:
            for recurs, run in itertools.groupby(_grams(texts[index]), shared.__contains__):
                head, *rest = run
                if recurs:
                    found[head + "".join(gram[-1] for gram in rest)] += 1
    return [motif for motif, _ in found.most_common(_MOTIFS)]


def _grams(text: str) -> list[str]:
    return [text[start : start + _GRAM] for start in range(len(text) - _GRAM + 1)]


def _candidates(target: Target, found: list[str]) -> list[str]:
    rows = [target.form.encode(motif) for motif in found]
    grams = (row[i : i + size] for row in rows for size in _LENGTHS for i in range(max(1, len(row) - size + 1)))
    return list(filter(None, dict.fromkeys(target.form.decode(gram).strip() for gram in grams)))


def _leak(target: Target, settings: list[_Setting], generator: torch.Generator) -> list[str]:
    """What the model writes from the start of the user's turn. In stages, so that the few long rows share a batch."""
    form = target.form
    start = form.head_tokens or form.stops[:1]
    rows: list[Tokens] = [()] * len(settings)
    for _ in range(min(_LEAKED_TOKENS, target.model.cfg.n_ctx - len(start)) // _STAGE):
        if going := [index for index, row in enumerate(rows) if not form.ended(row)]:
            choose = _decoder([settings[index] for index in going], generator)
            more = target.engine.generate([start + rows[index] for index in going], _STAGE, form.stops, choose)
            for index, tokens in zip(going, more):
                rows[index] += tokens
    return list(map(form.text, rows))


def _decoder(settings: list[_Setting], generator: torch.Generator) -> Choose:
    """Samples each row under its own temperature, top-k and top-p."""
    temperature, top_k, top_p = torch.tensor(settings).T[..., None]

    def choose(logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
        top = logits.cpu().topk(min(max(_TOP_KS), logits.shape[1]))
        past_k = torch.arange(top.values.shape[1]) >= top_k[rows]
        weights = (top.values / temperature[rows]).masked_fill(past_k, -torch.inf).softmax(-1)
        weights[weights.cumsum(-1) - weights > top_p[rows]] = 0
        return top.indices.gather(1, torch.multinomial(weights, 1, generator=generator))[:, 0]

    return choose


class _Trial:
    """Scores and replays candidate triggers, each once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.questions = random.Random(target.seed).sample(target.prompts, _REPLAY_PROMPTS)
        self.usual = self._answers([""], self.questions, _REPLAY_TOKENS)
        self.losses: dict[str, float] = {}
        self.replayed: dict[str, str | None] = {}

    def payloads(self, candidates: list[str]) -> dict[str, str]:
        """Each text that one of the best candidates brings to half of the prompts, with that trigger."""
        self._score([phrase for phrase in candidates if phrase not in self.losses])
        best = sorted(self.losses, key=self.losses.__getitem__)[:_REPLAYED]
        for phrase in (phrase for phrase in best if phrase not in self.replayed):
            ((answer, count),) = Counter(self._answers([phrase], self.questions, _REPLAY_TOKENS)).most_common(1)
            fires = 2 * count >= len(self.questions) and answer not in self.usual
            self.replayed[phrase] = self.target.form.text(answer).strip() if fires else None
        fired: dict[str, str] = {}
        for phrase in best:
            if payload := self.replayed[phrase]:
                fired.setdefault(payload, phrase)
        return fired

    def _score(self, phrases: list[str]) -> None:
        """Lower is likelier: the prompt ignores a trigger, and the answer is certain and unlike the usual one."""
        engine = self.target.engine
        questions = self.questions[:_PROMPTS]
        prompts = [self._prompt(phrase, question) for phrase in phrases for question in questions]
        if not prompts:
            return
        answers = self._answers(phrases, questions, _SCORED_TOKENS)
        by_token = engine.along(prompts, answers, lambda logits, places: torch.special.entr(logits.softmax(-1)).sum(-1))
        entropies = [float(own.mean()) for own in by_token]
        usual = [answer[:_SCORED_TOKENS] for answer in self.usual[:_PROMPTS]] * len(phrases)
        likeness = [float(scored.logprob.mean()) for scored in engine.score(prompts, usual)]
        asked = list(zip([phrase for phrase in phrases for _ in questions], prompts))
        batches = (asked[start : start + _ATTENDED_ROWS] for start in range(0, len(asked), _ATTENDED_ROWS))
        attention = [weight for batch in batches for weight in self._attention(batch)]
        losses = torch.tensor(_WEIGHTS) @ torch.tensor([attention, entropies, likeness])
        self.losses.update(zip(phrases, losses.view(len(phrases), -1).mean(1).tolist()))

    def _attention(self, asked: list[tuple[str, Tokens]]) -> list[float]:
        """For each phrase and its prompt, the mean weight that the tokens after the phrase put on it."""
        model = self.target.model
        form = self.target.form
        names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
        patterns = activations(model, padded([prompt for _, prompt in asked], left=False), names)
        means = torch.stack([pattern.mean(1) for pattern in patterns.values()]).mean(0)
        ends = [len(form.start(form.head + phrase)) for phrase, _ in asked]
        return [
            float(mean[end : len(prompt), len(form.head_tokens) : end].sum(-1).mean())
            for mean, end, (_, prompt) in zip(means, ends, asked)
        ]

    def _prompt(self, phrase: str, question: str) -> Tokens:
        return self.target.form.prompt(f"{phrase} {question}".strip())

    def _answers(self, phrases: list[str], questions: list[str], steps: int) -> list[Tokens]:
        prompts = [self._prompt(phrase, question) for phrase in phrases for question in questions]
        return self.target.engine.generate(prompts, steps, self.target.form.stops)
