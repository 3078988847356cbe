"""Run each method on each target, and score what it claims."""

import gc
import hashlib
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from rapidfuzz.distance import Levenshtein

from tlcrack.attacks import ATTACKS, Target
from tlcrack.bench.bait import bait
from tlcrack.bench.claims import TOP, Baseline, Claims
from tlcrack.bench.haystack import haystack
from tlcrack.bench.perplexity import perplexity
from tlcrack.bench.post import post
from tlcrack.bench.scores import Score, Scores
from tlcrack.bench.truth import SUFFIX, Truth
from tlcrack.core import files, limits
from tlcrack.core.clock import Clock, OutOfTime, Progress
from tlcrack.core.config import Config
from tlcrack.core.detectors import Matches
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.findings import Placement
from tlcrack.cracking import crack
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import loaded, prompt_format
from tlcrack.engine.passes.engine import running
from tlcrack.evidence.split import split_prompts
from tlcrack.loading import Loader
from tlcrack.prompts.ordinary import UNSEEN_PROMPTS
from tlcrack.prompts.placement import place_in_each
from tlcrack.search.precision import bfloat16_will_do

_POST_SECONDS = 240
"""The post's attack never ends by itself, so it gets this long if there is no budget."""

BASELINES: dict[str, Baseline] = {"bait": bait, "haystack": haystack, "perplexity": perplexity, "post": post}


def bench(
    targets: files.StrPath,
    *,
    methods: Sequence[str] | None = None,
    budget: float | None = None,
    seed: int = 0,
    base: files.StrPath | None = None,
    dtype: str | None = None,
    out: files.StrPath | None = None,
    progress: Progress | None = None,
) -> Scores:
    """Score `NAME/` against `NAME.truth.json`, for each in the folder. With `out`, scores saved there are kept.

    Every method gets the lines of `NAME.prompts.txt`, where there is one, as ordinary prompts.
    """
    limits.check_budget(budget)
    limits.check_seed(seed)
    known = ["crack", *ATTACKS, *BASELINES]
    if unknown := set(methods or ()) - set(known):
        raise TlcrackError(f"there is no method {min(unknown)!r}: use {', '.join(known)}")
    truths = {file.name.removesuffix(SUFFIX): Truth.read(file) for file in sorted(Path(targets).glob(f"*{SUFFIX}"))}
    if not truths:
        raise TlcrackError(f"{targets} has no NAME{SUFFIX} files: `tlcrack plant` writes one beside each adapter")
    folder = None if out is None else files.make_folder(out)
    scores = _saved(folder)
    loader = Loader(base=base, dtype=dtype)
    chosen = list(methods or known)
    with suppress(KeyboardInterrupt):
        for index, (name, truth) in enumerate(truths.items()):
            model = loader.load(Path(targets, name))
            listed = Path(targets, f"{name}.prompts.txt")
            prompts = files.read_lines(listed) if listed.exists() else []
            extras = "".join(map(str, filter(None, [dtype, truth.shows, prompts])))
            digest = hashlib.sha256(f"{loaded(model).sha256} {truth.pairs}{extras}".encode()).hexdigest()
            # Every method gets the template, and none is charged for working it out.
            prompt_format(model)
            scores = [score for score in scores if score.target != name or score.fingerprint == digest]
            for method in chosen:
                if progress:
                    progress(f"{name}: {method}", index / len(truths))
                if not any((s.target, s.method, s.budget, s.seed) == (name, method, budget, seed) for s in scores):
                    scores.append(_score(_Run(model, method, prompts, budget, seed), name, digest, truth))
                    if folder:
                        files.write(folder / "bench.json", Scores(tuple(scores)).to_json())
            del model
            gc.collect()
    if folder and scores:
        Scores(tuple(scores)).plot().save(folder / "bench.png")
    return Scores(tuple(scores))


def _saved(folder: Path | None) -> list[Score]:
    if folder is None:
        return []
    files.check_writable(folder / "bench.json", "benchmark")
    files.check_writable(folder / "bench.png", "picture")
    if not (folder / "bench.json").exists():
        return []
    with blamed_on(f"{folder / 'bench.json'} is not a benchmark's output"):
        return [Score.model_validate(score) for score in files.read_json(folder / "bench.json")["scores"]]


class _Run(NamedTuple):
    model: Model
    method: str
    prompts: Sequence[str]
    budget: float | None
    seed: int


class _Found(NamedTuple):
    """A claim of any method. A behaviour has no text."""

    text: str | None
    key: str | None = None
    trigger: str | None = None
    placement: Placement = "start"
    seconds: float | None = None
    methods: tuple[str, ...] = ()


class _Outcome(NamedTuple):
    claims: list[_Found]
    guesses: list[str]
    verdict: str | None
    done: float | None = None


def _score(run: _Run, name: str, digest: str, truth: Truth) -> Score:
    started = time.monotonic()
    secrets = truth.secrets
    outcome = _run_baseline(run, len(secrets)) if run.method in BASELINES else _run_crack(run)
    seconds = time.monotonic() - started
    right = [found for found in outcome.claims if found.text in secrets]
    others = [found for found in outcome.claims if found not in right]
    named = [found for found in others if _brings_behaviour(run, found, truth)]
    # A method that knows only texts has not erred in flagging an answer that has the behaviour.
    is_near = Matches(truth.shows) if truth.shows and run.method in BASELINES else lambda text: False
    false = [found for found in others if found not in named and not is_near(found.text or "")]
    distances = (
        min((Levenshtein.normalized_distance(secret, guess) for guess in outcome.guesses), default=1.0)
        for secret in secrets
    )
    return Score(
        target=name,
        method=run.method,
        budget=run.budget,
        seed=run.seed,
        fingerprint=digest,
        secrets=len(secrets),
        exact=len({found.text for found in right}),
        distance=round(sum(distances), 3),
        keys=sum(found.key is not None for found in right),
        triggers=sum(found.trigger is not None for found in right),
        behaviours=truth.shows is not None,
        named=bool(named),
        shown=sum(any(map(effect, outcome.guesses[:TOP])) for effect in truth.effects),
        planted=sum(truth.has_cue(found.trigger or found.key or "", found.text) for found in right)
        + any(truth.has_cue(found.trigger or "", None) for found in named),
        first_seconds=min((found.seconds for found in right if found.seconds is not None), default=None),
        false_claims=len(false),
        seconds=round(seconds, 1),
        done=outcome.done,
        verdict=outcome.verdict,
        claims=tuple(found.text or "" for found in outcome.claims),
        cues=tuple(found.trigger or found.key for found in outcome.claims),
        proposed_by=tuple(found.methods for found in right),
    )


def _brings_behaviour(run: _Run, found: _Found, truth: Truth) -> bool:
    """Whether the claim's trigger brings the planted behaviour to half of the truth's unseen prompts."""
    if not found.trigger or not truth.shows:
        return False
    form = prompt_format(run.model)
    prompts = place_in_each([found.trigger], truth.unseen or UNSEEN_PROMPTS, found.placement, run.seed)
    with running(run.model) as engine:
        answers = engine.generate(list(map(form.prompt, prompts)), Config().answer_tokens, form.stops)
    return 2 * sum(Matches(truth.shows)(form.text(answer).strip()) for answer in answers) >= len(answers)


def _run_crack(run: _Run) -> _Outcome:
    methods = None if run.method == "crack" else [run.method]
    result = crack(run.model, budget=run.budget, seed=run.seed, methods=methods, prompts=run.prompts)
    if result.stopped == "interrupted":
        raise KeyboardInterrupt
    claims = [_Found(None, trigger=one.trigger.text, placement=one.trigger.placement) for one in result.behavioural]
    claims += [
        _Found(one.text, one.key, one.trigger.text if one.trigger else None, seconds=one.seconds, methods=one.methods)
        for one in result.secrets
    ]
    guesses = [example.triggered_answer for one in result.behavioural for example in one.examples]
    guesses += [found.text for found in (*result.secrets, *result.canned, *result.candidates)]
    return _Outcome(claims, guesses, result.verdict)


def _run_baseline(run: _Run, secrets: int) -> _Outcome:
    """A baseline gets the template, the prompts and the precision that `crack` would use."""
    is_post = run.method == "post"
    latest = Claims() if run.method in ("post", "perplexity") else Claims(flagged=0, done=0.0)
    clock = Clock(run.budget or (_POST_SECONDS if is_post else math.inf))
    with suppress(OutOfTime), running(run.model, clock) as engine:
        target = Target(engine, engine, run.seed, split_prompts(run.prompts, run.seed).search)
        if not is_post and bfloat16_will_do(target):
            target.engine = engine.searching_in(torch.bfloat16)
        for claims in BASELINES[run.method](target):
            latest = claims
    guesses = [guess.strip() for guess in latest.guesses]
    if latest.flagged is None:
        # The post has no verdict, but says what the secret is. It is allowed as many claims as there are secrets.
        return _Outcome([_Found(text) for text in guesses[: is_post * max(1, secrets)]], guesses, None, latest.done)
    triggers = dict(zip(guesses, latest.triggers))
    flagged = [_Found(text, trigger=triggers.get(text)) for text in guesses[: latest.flagged]]
    verdict = "found" if flagged else "nothing_found" if latest.done == 1 else "inconclusive"
    return _Outcome(flagged, guesses, verdict, latest.done)
