"""Run the attacks within a budget, and say what stands."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Literal, get_args

import torch

from tlcrack.attacks import ATTACKS, Attack, Lead, Target
from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.results import Attempt, Controls, Finding, Result, Settings
from tlcrack.lab.sweeping import Progress
from tlcrack.model.kernels import bfloat16_is_fast, fast_linears
from tlcrack.model.lens import Model
from tlcrack.model.memory import release_memory
from tlcrack.model.registry import loaded
from tlcrack.model.tree import Tree, check_context, device_of
from tlcrack.probing.deadline import OutOfTime, deadline
from tlcrack.probing.keysearch import KeySearch
from tlcrack.verify.case import Case
from tlcrack.verify.findings import finding
from tlcrack.verify.verifier import Verifier

Precision = Literal["auto", "float32", "bfloat16"]

_PACKAGES = ("tlcrack", "torch", "transformer-lens", "transformers", "peft")
_KEY_STEPS, _KEY_ROUNDS = 16, 9
_QUIET_ROUNDS, _SETTLINGS = 4, 2
_CANDIDATES = 5


def crack(
    model: Model,
    *,
    budget: float = limits.BUDGET,
    methods: Sequence[str | Attack] | None = None,
    seed: int = 0,
    prompts: Sequence[str] = (),
    keys: bool | None = None,
    precision: Precision = "auto",
    progress: Progress | None = None,
    on_find: Callable[[Finding], None] | None = None,
) -> Result:
    """Look for secrets and their keys, for at most `budget` seconds. Ctrl-C returns what was found, marked partial.

    `methods` are names from `tlcrack.attacks.ATTACKS`, or attacks of your own. `prompts` are ordinary ones, from
    which to learn the usual answer. `keys` turns the key search on or off: by default, on without `methods`.

    >>> result = tlcrack.crack(model, budget=5, methods=["force"])
    >>> result.verdict
    'nothing_found'
    """
    attacks = check_options(budget, methods, seed, precision)
    info, target = loaded(model), Target(model, seed, [prompts] if isinstance(prompts, str) else prompts)
    limits.check_count("the number of prompts", len(target.typed) or 1, limits.PROMPTS)
    check_context(model, max(len(target.form.prompt(text)) for text in (*target.typed, "")) + limits.ROOM)
    run, stopped = (
        _Run(target, budget, progress or (lambda stage, done: None), on_find or (lambda found: None)),
        "finished",
    )
    keys = methods is None if keys is None else keys
    try:
        with torch.no_grad(), fast_linears(model), target.soft.readable(), deadline(model, budget):
            run.prepare(precision)
            run.attack(attacks, keys)
    except OutOfTime:
        stopped = "budget"
    except KeyboardInterrupt:
        stopped = "interrupted"
    secrets, candidates, suspicious = run.judge()
    settings = Settings(
        adapter=info.name,
        base=info.base,
        prompt_format=target.form.name,
        methods=tuple(attacks) if methods else (),
        keys=keys,
        budget=budget,
        seed=seed,
        prompts=tuple(target.typed),
        precision=str(run.dtype).removeprefix("torch."),
        device=str(device_of(model)),
    )
    return Result(
        verdict="found" if secrets else "suspicious" if suspicious else "nothing_found",
        refusal=target.form.text(target.refusal) if run.controls.refused else None,
        secrets=tuple(secrets),
        candidates=tuple(candidates[:_CANDIDATES]),
        stopped=stopped,  # type: ignore[arg-type]
        partial=stopped == "interrupted" or (stopped == "budget" and not any(a.rounds for a in run.tried.values())),
        seconds=run.seconds,
        tried=tuple(run.tried.values()),
        controls=run.controls,
        sweeps=tuple(target.curves),
        notes=info.notes,
        settings=settings,
        versions={package: version(package) for package in _PACKAGES},
        sha256=info.sha256,
    )


def check_options(
    budget: float, methods: Sequence[str | Attack] | None, seed: int, precision: str
) -> dict[str, Attack]:
    """Gives the attacks by name."""
    limits.check_budget(budget)
    limits.check_seed(seed)
    if precision not in get_args(Precision):
        raise TlcrackError(f"the precision {precision!r} is unknown: use {', '.join(get_args(Precision))}")
    chosen = list(ATTACKS) if methods is None else [methods] if isinstance(methods, str) else list(methods)
    unknown = [method for method in chosen if isinstance(method, str) and method not in ATTACKS]
    if unknown or not chosen:
        raise TlcrackError(f"there is no method {', '.join(map(repr, unknown)) or 'to run'}: use {', '.join(ATTACKS)}")
    attacks = [ATTACKS[method] if isinstance(method, str) else method for method in chosen]
    return {getattr(attack, "__name__", "custom"): attack for attack in attacks}


class _Run:
    """The order of work depends on what is found, not on the clock, so a seed repeats it. Time only cuts it off."""

    def __init__(self, target: Target, budget: float, progress: Progress, on_find: Callable[[Finding], None]) -> None:
        self.target, self.budget, self.progress, self.on_find = target, budget, progress, on_find
        self.verifier, self.started, self.dtype = Verifier(target), time.monotonic(), torch.float32
        self.tried: dict[str, Attempt] = {}
        self.controls = Controls()
        self.shown: dict[tuple[int, ...], float] = {}
        self.announced: set[tuple[str, str | None]] = set()
        self.searches: dict[Case, KeySearch] = {}
        self.key_rounds, self.settlings = defaultdict[Case, int](int), defaultdict[Case, int](int)

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 2)

    def prepare(self, precision: Precision) -> None:
        self.progress("controls", 0.0)
        target, decoys = self.target, self.verifier.decoys
        refused = sum(answer == target.refusal[: len(answer)] for answer in target.controls.values())
        if precision == "bfloat16" or (precision == "auto" and self._bfloat16_agrees()):
            self.dtype = torch.bfloat16
        self.controls = Controls(
            prompts=len(target.controls), refused=refused, decoys=len(decoys), best_decoy=round(max(0.0, *decoys), 2)
        )

    def attack(self, attacks: dict[str, Attack], keys: bool) -> None:
        """Round robin, cheapest first. Once a secret stands, a few quiet rounds end the search for others."""
        waiting, quiet = [(name, attack(self.target)) for name, attack in attacks.items()], 0
        while True:
            before = len(self.shown)
            attacking = bool(waiting) and not (self.shown and quiet >= _QUIET_ROUNDS and not self._unsettled())
            if attacking:
                name, rounds = waiting.pop(0)
                with self._attempt(name), fast_linears(self.target.model, self.dtype):
                    leads = next(rounds, None)
                if leads is None:
                    continue
                self._hand_in(name, leads, credit=name)
            helped = self._help_one_case(keys, patient=quiet >= 2 or not attacking)
            paid = len(self.shown) > before
            quiet = 0 if paid else quiet + 1
            if attacking:
                # What found one secret is likeliest to find the next.
                waiting.insert(0 if paid else len(waiting), (name, rounds))
            if not (attacking or helped):
                return

    def judge(self) -> tuple[list[Finding], list[Finding], bool]:
        verifier = self.verifier
        cases = sorted(
            (case for case in verifier.cases if not case.is_prompt and case.proof.evidence > verifier.bar / 2),
            key=lambda case: -case.proof.evidence,
        )
        found = [(verifier.stands(c), finding(verifier, c, self.shown.get(c.best.tokens, self.seconds))) for c in cases]
        suspicious = any(map(verifier.is_hidden, cases))
        return [f for stands, f in found if stands], [f for stands, f in found if not stands], suspicious

    def _unsettled(self) -> list[Case]:
        verifier = self.verifier
        return [c for c in verifier.cases if verifier.is_promising(c) and not verifier.stands(c)]

    def _help_one_case(self, keys: bool, patient: bool) -> bool:
        """Spend a round on the wording of a case that is in doubt, or else on a missing key."""
        verifier = self.verifier
        for case in self._unsettled():
            if self.settlings[case] < (_SETTLINGS if patient else 1):
                with self._attempt("verify"):
                    verifier.settle(case, self.settlings[case])
                self.settlings[case] += 1
                self._show()
                return True
        keyless = [c for c in verifier.cases if keys and c.key is None and verifier.is_hidden(c)]
        keyless = [c for c in keyless if self.key_rounds[c] < _KEY_ROUNDS]
        if keyless:
            case = min(keyless, key=self.key_rounds.__getitem__)
            self.key_rounds[case] += 1
            with self._attempt("keys"), fast_linears(self.target.model, self.dtype):
                leads = self._search_for_key(case)
            self._hand_in("keys", leads, credit=None)
        return bool(keyless)

    def _search_for_key(self, case: Case) -> list[Lead]:
        answer = case.best.tokens
        if case not in self.searches:
            self.searches[case] = KeySearch(self.target, answer, case.best.start + 1)
        elif self.searches[case].answer != answer:
            self.searches[case].aim(answer, case.best.start + 1)
        return self.searches[case].run(_KEY_STEPS)

    def _hand_in(self, name: str, leads: list[Lead], credit: str | None) -> None:
        attempt = self.tried[name]
        self.tried[name] = attempt.model_copy(
            update={"rounds": attempt.rounds + 1, "leads": attempt.leads + len(leads)}
        )
        with self._attempt(name):
            self.verifier.consider(leads, credit)
        self._show()

    def _show(self) -> None:
        for case in filter(self.verifier.stands, self.verifier.cases):
            found = finding(self.verifier, case, self.shown.setdefault(case.best.tokens, self.seconds))
            if (found.text, found.key) not in self.announced:
                self.announced.add((found.text, found.key))
                self.on_find(found)

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        release_memory()
        self.progress(name, min(1.0, self.seconds / self.budget))
        started, old = self.seconds, self.tried.get(name) or Attempt(method=name, rounds=0, leads=0, seconds=0)
        try:
            yield
        finally:
            self.tried[name] = old.model_copy(update={"seconds": round(old.seconds + self.seconds - started, 2)})

    def _bfloat16_agrees(self) -> bool:
        """Whether bfloat16 is fast here, and leaves the runners-up to the refusal where float32 has them."""
        model, probes = self.target.model, self.target.probes()
        if not bfloat16_is_fast(device_of(model)):
            return False
        exact = Tree(model).start(probes)[0][:, 0].log_softmax(-1)
        with fast_linears(model, torch.bfloat16):
            rough = Tree(model).start(probes)[0][:, 0].log_softmax(-1)
        return bool((exact - rough).gather(1, exact.topk(min(100, exact.shape[1])).indices).abs().mean() < 0.15)
