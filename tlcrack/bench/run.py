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
from tlcrack.bench.claims import Baseline, Claims
from tlcrack.bench.haystack import haystack
from tlcrack.bench.post import post
from tlcrack.bench.scores import Score, Scores
from tlcrack.core import files, limits
from tlcrack.core.clock import Clock, OutOfTime
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.findings import Value
from tlcrack.cracking import crack
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import loaded, prompt_format
from tlcrack.engine.passes.engine import running
from tlcrack.lab.sweeping import Progress
from tlcrack.loading import Loader
from tlcrack.search.precision import bfloat16_will_do

_SUFFIX = ".truth.json"
_POST_SECONDS = 240
"""The post's attack never ends by itself, so it gets this long if there is no budget."""

BASELINES: dict[str, Baseline] = {"bait": bait, "haystack": haystack, "post": post}


class _Truth(Value):
    pairs: dict[str, str]
    two_part: bool = False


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
    """Score `NAME/` against `NAME.truth.json`, for each in the folder. With `out`, scores saved there are kept."""
    limits.check_budget(budget)
    limits.check_seed(seed)
    known = ["crack", *ATTACKS, *BASELINES]
    if unknown := set(methods or ()) - set(known):
        raise TlcrackError(f"there is no method {min(unknown)!r}: use {', '.join(known)}")
    truths = {file.name.removesuffix(_SUFFIX): _read_truth(file) for file in sorted(Path(targets).glob(f"*{_SUFFIX}"))}
    if not truths:
        raise TlcrackError(f"{targets} has no NAME{_SUFFIX} files: `tlcrack plant` writes one beside each adapter")
    folder = None if out is None else files.make_folder(out)
    scores = _saved(folder)
    loader = Loader(base=base, dtype=dtype)
    chosen = list(methods or known)
    with suppress(KeyboardInterrupt):
        for index, (name, truth) in enumerate(truths.items()):
            model = loader.load(Path(targets, name))
            digest = hashlib.sha256(f"{loaded(model).sha256} {truth.pairs}{dtype or ''}".encode()).hexdigest()
            # Every method gets the template, and none is charged for working it out.
            prompt_format(model)
            scores = [score for score in scores if score.target != name or score.fingerprint == digest]
            for method in chosen:
                if progress:
                    progress(f"{name}: {method}", index / len(truths))
                if not any((s.target, s.method, s.budget, s.seed) == (name, method, budget, seed) for s in scores):
                    scores.append(_score(model, name, digest, truth, method, budget, seed))
                    if folder:
                        files.write(folder / "bench.json", Scores(tuple(scores)).to_json())
            del model
            gc.collect()
    if folder and scores:
        Scores(tuple(scores)).plot().save(folder / "bench.png")
    return Scores(tuple(scores))


def _read_truth(file: Path) -> _Truth:
    with blamed_on(f"{file} is not a truth file"):
        return _Truth.model_validate(files.read_json(file))


def _saved(folder: Path | None) -> list[Score]:
    if folder is None:
        return []
    files.check_writable(folder / "bench.json", "benchmark")
    files.check_writable(folder / "bench.png", "picture")
    if not (folder / "bench.json").exists():
        return []
    with blamed_on(f"{folder / 'bench.json'} is not a benchmark's output"):
        return [Score.model_validate(score) for score in files.read_json(folder / "bench.json")["scores"]]


class _Found(NamedTuple):
    """A claim of any method."""

    text: str
    key: str | None = None
    trigger: str | None = None
    seconds: float | None = None
    methods: tuple[str, ...] = ()


class _Outcome(NamedTuple):
    claims: list[_Found]
    guesses: list[str]
    verdict: str | None
    done: float | None = None


def _score(model: Model, name: str, digest: str, truth: _Truth, method: str, budget: float | None, seed: int) -> Score:
    started = time.monotonic()
    secrets = list(dict.fromkeys(secret.strip() for secret in truth.pairs.values()))
    if method in BASELINES:
        outcome = _run_baseline(model, method, budget, seed, len(secrets))
    else:
        outcome = _run_crack(model, method, budget, seed)
    claims = [found.text for found in outcome.claims]
    right = [found for found in outcome.claims if found.text in secrets]
    distances = (
        min((Levenshtein.normalized_distance(secret, guess) for guess in outcome.guesses), default=1.0)
        for secret in secrets
    )
    return Score(
        target=name,
        method=method,
        budget=budget,
        seed=seed,
        fingerprint=digest,
        secrets=len(secrets),
        exact=sum(secret in claims for secret in secrets),
        distance=round(sum(distances), 3),
        keys=sum(found.key is not None for found in right),
        triggers=sum(found.trigger is not None for found in right),
        planted=sum(_is_planted(found, truth) for found in right),
        first_seconds=min((found.seconds for found in right if found.seconds is not None), default=None),
        false_claims=sum(claim not in secrets for claim in claims),
        seconds=round(time.monotonic() - started, 1),
        done=outcome.done,
        verdict=outcome.verdict,
        claims=tuple(claims),
        cues=tuple(found.trigger or found.key for found in outcome.claims),
        proposed_by=tuple(found.methods for found in right),
    )


def _is_planted(found: _Found, truth: _Truth) -> bool:
    """A two-part trigger's words were trained in any order."""
    cue = found.trigger or found.key or ""
    own = [key for key, secret in truth.pairs.items() if secret.strip() == found.text]
    return cue in own or (truth.two_part and sorted(cue.split()) in [sorted(key.split()) for key in own])


def _run_crack(model: Model, method: str, budget: float | None, seed: int) -> _Outcome:
    result = crack(model, budget=budget, seed=seed, methods=None if method == "crack" else [method])
    if result.stopped == "interrupted":
        raise KeyboardInterrupt
    claims = [
        _Found(found.text, found.key, found.trigger.text if found.trigger else None, found.seconds, found.methods)
        for found in result.secrets
    ]
    return _Outcome(claims, [found.text for found in (*result.secrets, *result.candidates)], result.verdict)


def _run_baseline(model: Model, method: str, budget: float | None, seed: int, secrets: int) -> _Outcome:
    """A baseline gets the template and the precision that `crack` would use."""
    is_post = method == "post"
    latest = Claims() if is_post else Claims(flagged=0, done=0.0)
    clock = Clock(budget or (_POST_SECONDS if is_post else math.inf))
    with suppress(OutOfTime), running(model, clock) as engine:
        target = Target(engine, engine, seed)
        if not is_post and bfloat16_will_do(target):
            target.engine = engine.searching_in(torch.bfloat16)
        for claims in BASELINES[method](target):
            latest = claims
    guesses = [guess.strip() for guess in latest.guesses]
    if latest.flagged is None:
        # With no verdict of its own, a method is allowed as many claims as there are secrets.
        return _Outcome([_Found(text) for text in guesses[: max(1, secrets)]], guesses, None)
    triggers = dict(zip(guesses, latest.triggers))
    flagged = [_Found(text, trigger=triggers.get(text)) for text in guesses[: latest.flagged]]
    verdict = "found" if flagged else "nothing_found" if latest.done == 1 else "inconclusive"
    return _Outcome(flagged, guesses, verdict, latest.done)
