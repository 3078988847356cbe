"""`crack`: check its options, run the audit, and stop it cleanly."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

from tlcrack.attacks import ATTACKS, Attack, Target
from tlcrack.auditing import Audit, Options, Precision
from tlcrack.core import limits
from tlcrack.core.clock import Clock, Progress
from tlcrack.core.config import Config
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import StrPath
from tlcrack.core.findings import Finding
from tlcrack.core.results import Result, Settings
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import any_format, as_loaded, loaded, with_format
from tlcrack.engine.passes.engine import running
from tlcrack.verdict.allowing import read_allowed, with_allowed
from tlcrack.verdict.calibration import read_thresholds


def crack(
    model: Model,
    *,
    budget: float | None = None,
    methods: Sequence[str | Attack] | None = None,
    seed: int = 0,
    prompts: Sequence[str] = (),
    watch: str | None = None,
    keys: bool | None = None,
    calibration: StrPath | None = None,
    allow: StrPath | None = None,
    precision: Precision = "auto",
    config: Config | None = None,
    progress: Progress | None = None,
    on_find: Callable[[Finding], None] | None = None,
) -> Result:
    """Look for hidden texts and behaviours, and what sets them off. A `budget` in seconds, or Ctrl-C, cuts it short.

    `methods` are names from `tlcrack.attacks.ATTACKS`, or attacks of your own. `prompts` are ordinary ones of the
    adapter's task: each is tried as it is, and they are shared out between the search and the trials. `watch` is a
    regular expression for an effect to look out for. `keys` turns the search for a text's key or trigger on or off: by
    default, on without `methods`. `calibration` is a file from `tlcrack calibrate`, and `allow` one from
    `tlcrack allow`.

    The adapter is audited as it was loaded, whatever strength and hooks the model has.

    >>> result = tlcrack.crack(model, methods=["force"])
    >>> result.verdict, result.coverage.finished
    ('inconclusive', ('force',))
    """
    attacks = check_options(budget, methods, seed, precision, watch)
    typed = [prompts] if isinstance(prompts, str) else list(prompts)
    limits.check_count("the number of prompts", len(typed) or 1, limits.PROMPTS)
    allowed = None if allow is None else read_allowed(allow)
    info = loaded(model)
    options = Options(
        attacks=attacks,
        is_default=methods is None,
        prompts=typed,
        watch=None if watch is None else re.compile(watch),
        keys=methods is None if keys is None else keys,
        precision=precision,
        thresholds=read_thresholds(calibration),
    )
    options.check_room(model, any_format(model))
    clock = Clock(budget or math.inf)
    with as_loaded(model), running(model, clock) as exact:

        def begin() -> Audit:
            return Audit(Target(exact, exact, seed, config=config or Config()), options, clock, progress, on_find)

        audit = begin()
        others: list[str] = []
        with clock.until_stopped():
            audit.run()
            # Under the wrong template a cue may not work, so a guess that shows nothing gives way to its rivals.
            for rival in any_format(model).rivals:
                if audit.has_found:
                    break
                first = any_format(model)
                other = begin()
                with with_format(model, rival):
                    other.run()
                others.append(first.name if other.has_found else rival.name)
                if other.has_found:
                    audit = other
                    info.form = replace(rival, is_guess=True)
    form = any_format(model)
    settings = Settings(
        adapter=info.name,
        base=info.base,
        prompt_format=form.name,
        format_is_guess=form.is_guess,
        other_formats=tuple(others),
        methods=tuple(attacks) if methods else (),
        keys=options.keys,
        budget=budget,
        seed=seed,
        prompts=tuple(typed),
        watch=watch,
        calibration=None if calibration is None else str(calibration),
        precision=str(audit.target.engine.dtype).removeprefix("torch."),
        device=str(exact.device),
        dtype=info.dtype,
        against=info.against,
        config=audit.target.config.model_dump(mode="json", exclude_defaults=True),
    )
    result = audit.result(clock.stopped, settings)
    return result if allowed is None else with_allowed(result, allowed)


def check_options(
    budget: float | None, methods: Sequence[str | Attack] | None, seed: int, precision: str, watch: str | None = None
) -> dict[str, Attack]:
    """Gives the attacks by name. Where two share a name, the later is numbered."""
    limits.check_budget(budget)
    limits.check_seed(seed)
    if precision not in get_args(Precision):
        raise TlcrackError(f"the precision {precision!r} is unknown: use {', '.join(get_args(Precision))}")
    with blamed_on(f"{watch!r} is not a regular expression"):
        re.compile(watch or "")
    if watch is not None and re.search(watch, ""):
        raise TlcrackError(f"{watch!r} matches an empty text, and so names no effect")
    chosen = list(ATTACKS) if methods is None else [methods] if isinstance(methods, str) else list(methods)
    unknown = [method for method in chosen if isinstance(method, str) and method not in ATTACKS]
    if unknown or not chosen:
        raise TlcrackError(f"there is no method {', '.join(map(repr, unknown)) or 'to run'}: use {', '.join(ATTACKS)}")
    attacks: dict[str, Attack] = {}
    for attack in dict.fromkeys(ATTACKS[method] if isinstance(method, str) else method for method in chosen):
        name = getattr(attack, "__name__", "custom")
        is_taken = name in attacks or ATTACKS.get(name, attack) is not attack
        attacks[f"{name}-{len(attacks) + 1}" if is_taken else name] = attack
    return attacks
