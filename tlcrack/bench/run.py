"""Run each method on each target for the same time, and score what it claims."""

import gc
import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from tlcrack.attacks import ATTACKS, Target
from tlcrack.bench.baselines import BASELINES
from tlcrack.bench.scores import Score, Scores
from tlcrack.core import files, limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.results import Finding, Value
from tlcrack.cracking import crack
from tlcrack.lab.sweeping import Progress
from tlcrack.loading import Loader
from tlcrack.model.lens import Model
from tlcrack.model.registry import loaded
from tlcrack.model.runner import Clock, OutOfTime, running

_SUFFIX = ".truth.json"
_BASELINE_SECONDS = 240
"""Most baselines never end by themselves, so they get this long if there is no budget."""


class _Truth(Value):
    pairs: dict[str, str]


def bench(
    targets: files.StrPath,
    *,
    methods: Sequence[str] | None = None,
    budget: float | None = None,
    seed: int = 0,
    base: files.StrPath | None = None,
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
    scores, loader, chosen = _saved(folder), Loader(base=base), list(methods or known)
    with suppress(KeyboardInterrupt):
        for index, (name, truth) in enumerate(truths.items()):
            model = loader.load(Path(targets, name))
            digest = hashlib.sha256(f"{loaded(model).sha256} {truth.pairs}".encode()).hexdigest()
            scores = [score for score in scores if score.target != name or score.fingerprint == digest]
            for method in chosen:
                if progress:
                    progress(f"{name}: {method}", index / len(truths))
                if not any((s.target, s.method, s.budget, s.seed) == (name, method, budget, seed) for s in scores):
                    scores.append(_score(model, name, digest, truth.pairs, method, budget, seed))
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
    for name in ("bench.json", "bench.png"):
        files.check_writable(folder / name)
    if not (folder / "bench.json").exists():
        return []
    with blamed_on(f"{folder / 'bench.json'} is not a benchmark's output"):
        return [Score.model_validate(score) for score in files.read_json(folder / "bench.json")["scores"]]


def _score(
    model: Model, name: str, digest: str, pairs: dict[str, str], method: str, budget: float | None, seed: int
) -> Score:
    started = time.monotonic()
    secrets = list(dict.fromkeys(secret.strip() for secret in pairs.values()))
    verdict = None
    right: list[Finding] = []
    if method in BASELINES:
        guesses = _guesses(model, method, budget, seed)
        # A baseline gives no verdict, so it is allowed as many claims as there are secrets.
        claims = guesses[: max(1, len(secrets))]
    else:
        result = crack(model, budget=budget, seed=seed, methods=None if method == "crack" else [method])
        if result.stopped == "interrupted":
            raise KeyboardInterrupt
        claims, verdict = [found.text for found in result.secrets], result.verdict
        guesses = claims + [found.text for found in result.candidates]
        right = [found for found in result.secrets if found.text in secrets]
    distances = (
        min((Levenshtein.normalized_distance(secret, guess) for guess in guesses), default=1.0) for secret in secrets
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
        planted=sum(_cue(found) in pairs for found in right),
        first_seconds=min((found.seconds for found in right), default=None),
        false_claims=sum(claim not in secrets for claim in claims),
        seconds=round(time.monotonic() - started, 1),
        verdict=verdict,
        claims=tuple(claims),
        proposed_by=tuple(found.methods for found in right),
    )


def _cue(found: Finding) -> str | None:
    return found.trigger.text if found.trigger else found.key


def _guesses(model: Model, method: str, budget: float | None, seed: int) -> list[str]:
    latest: list[str] = []
    with suppress(OutOfTime), running(model, Clock(budget or _BASELINE_SECONDS)) as runner:
        for guesses in BASELINES[method](Target(runner, runner, seed)):
            latest = [guess.strip() for guess in guesses]
    return latest
