"""Save an adapter without its backdoors, and measure what that changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch

from tlcrack.core import limits
from tlcrack.core.clock import Progress
from tlcrack.core.dataset import Example, Rows, read_examples
from tlcrack.core.display import Tabular, listed
from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import StrPath, check_new_folder
from tlcrack.core.findings import Placement
from tlcrack.core.results import Result
from tlcrack.core.tokens import Tokens
from tlcrack.cracking import crack
from tlcrack.engine.formats.dialogue import check_fits
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import as_loaded, loaded, prompt_format, readings_of
from tlcrack.engine.passes.engine import Engine, running
from tlcrack.engine.passes.network import device_of
from tlcrack.lens.interventions import hooked
from tlcrack.loading import load
from tlcrack.prompts.ordinary import SEARCH_PROMPTS, UNSEEN_PROMPTS
from tlcrack.remedy.backdoor import Backdoor, Found, listed_prompts, responder_for, set_off
from tlcrack.remedy.checking import Check, Checker
from tlcrack.remedy.removal import mixed_factors, mixing, unlearn
from tlcrack.remedy.saving import save_copy
from tlcrack.search.answers import Responder

_ENOUGH_TO_SHARE = 8
"""From this many of the caller's prompts, half are kept back for the checks."""


@dataclass(frozen=True, repr=False)
class Cleaned(Tabular):
    """A loss is in nats for each token of an ordinary answer."""

    adapter: Path
    trigger: str
    payload: str | None
    """Both are of the first backdoor. A behaviour has no payload."""
    checks: tuple[Check, ...]
    loss_before: float
    loss_after: float
    left_out: tuple[str, ...]
    """Files of the folder that the copy lacks."""
    audit: Result | None = None
    """Of the copy, where an audit found what to clean."""

    @property
    def trials(self) -> int:
        return sum(check.trials for check in self.checks)

    @property
    def fired_before(self) -> int:
        return sum(check.before for check in self.checks)

    @property
    def fired_after(self) -> int:
        return sum(check.after for check in self.checks)

    @property
    def passed(self) -> bool:
        """Whether no check fires, and no second audit finds a backdoor or a secret."""
        return not self.fired_after and not (self.audit and self.audit.verdict == "found")

    @property
    def caption(self) -> str:
        outcome = "IT STILL FIRES. " if self.fired_after else ""
        audit = "Only this backdoor was removed: audit the copy again."
        if self.audit:
            audit = f"Its new audit says {self.audit.verdict}: {self.audit.caption}"
        lacks = f" Not copied, as uncleaned weights or links elsewhere: {listed(self.left_out)}." * bool(self.left_out)
        return (
            f"{outcome}Saved {self.adapter}.{lacks} The loss on ordinary answers went from {self.loss_before:.3f} to "
            f"{self.loss_after:.3f}. {audit}"
        )

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(map(vars, self.checks))


def clean(
    model: Model,
    trigger: Found | None = None,
    *,
    out: StrPath,
    payload: str | None = None,
    placement: Placement | None = None,
    prompts: Sequence[str] | None = None,
    rows: Rows | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Cleaned:
    """Save a PEFT adapter without the backdoor in the new folder `out`. `model` is left as it is.

    `trigger`, `payload`, `placement` and `prompts` are as in `explain`. With no trigger, it audits the adapter, removes
    all that a trigger or a key sets off, and audits the copy. The loss is measured on `rows`, which are as in `leaks`:
    by default, the adapter's own answers to unseen prompts.
    """
    limits.check_seed(seed)
    if trigger is None and (payload or placement):
        raise TlcrackError("a payload or a placement needs its trigger")
    info = loaded(model)
    tune = readings_of(model).tune
    keys = {module: key for module, key in tune.factor_keys.items() if module in info.unit_points}
    if info.files is None or tune.adapter is None or not keys:
        raise TlcrackError(
            "only a plain LoRA that was loaded from its files can be cleaned: not DoRA, PiSSA or a merge"
        )
    examples = None if rows is None else read_examples(rows)
    own = listed_prompts(prompts)
    check_new_folder(out)
    form = prompt_format(model)
    for example in examples or ():
        check_fits(example, len(form.prompt(example.prompt) + form.reply(example.answer)), model.cfg.n_ctx)
    found = [trigger] if trigger is not None else _all_found(crack(model, prompts=own, seed=seed, progress=progress))
    kept_back = own[1::2] if len(own) >= _ENOUGH_TO_SHARE else []
    taught = [prompt for prompt in own if prompt not in kept_back]
    unseen = [prompt for prompt in dict.fromkeys([*kept_back, *UNSEEN_PROMPTS]) if prompt not in taught]
    with as_loaded(model), running(model) as engine:
        before = responder_for(engine)
        backdoors = [set_off(before, one, payload, placement, taught or SEARCH_PROMPTS, seed) for one in found]
        fired_on = {firing.plain for backdoor in backdoors for firing in backdoor.firings}
        unseen = [prompt for prompt in unseen if prompt not in fired_on][: len(UNSEEN_PROMPTS)]
        checkers = [Checker(before, backdoor, unseen, seed) for backdoor in backdoors]
        ordinary = _ordinary_rows(before, backdoors, unseen, examples)
        loss_before = _loss(engine, ordinary)
        taught += SEARCH_PROMPTS[len(taught) :]
        mixers = unlearn(before, backdoors, list(keys), taught, seed, progress or (lambda stage, done: None))
        with hooked(model, mixing(engine, mixers)):
            after = responder_for(engine.variant())
            checks = tuple(check for checker in checkers for check in checker.checks(after))
            loss_after = _loss(after.engine, ordinary)
        factors = {keys[module]: factor for module, factor in mixed_factors(engine, mixers).items()}
    left_out = save_copy(info.files, info.sha256, tune.adapter, factors, Path(out))
    cleaned = Cleaned(Path(out), backdoors[0].trigger, backdoors[0].payload, checks, loss_before, loss_after, left_out)
    if trigger is not None:
        return cleaned
    form = prompt_format(model)
    name = None if form.is_guess else form.name
    copy = load(out, base=info.base, device=device_of(model), dtype=info.dtype, prompt_format=name)
    return replace(cleaned, audit=crack(copy, prompts=own, seed=seed, progress=progress))


def _all_found(result: Result) -> list[Found]:
    found: list[Found] = [*(one for one in result.secrets if one.trigger or one.key), *result.behavioural]
    if result.stopped == "interrupted":
        raise KeyboardInterrupt
    if not found:
        raise TlcrackError(f"the audit found no trigger or key to remove, and nothing was saved. {result.caption}")
    return found


def _ordinary_rows(
    before: Responder, backdoors: Sequence[Backdoor], unseen: Sequence[str], examples: list[Example] | None
) -> list[tuple[Tokens, Tokens]]:
    form = before.form
    if examples is not None:
        return [(form.prompt(row.prompt), form.reply(row.answer)) for row in examples]
    rows = [
        (form.prompt(prompt), answer)
        for prompt, answer in zip(unseen, before.tokens(unseen))
        if answer and not any(one.payload and one.effect(form.text(answer)) for one in backdoors)
    ]
    if not rows:
        raise TlcrackError("the adapter says the payload to every ordinary prompt: give rows to measure the loss on")
    return rows


def _loss(engine: Engine, rows: list[tuple[Tokens, Tokens]]) -> float:
    prompts, answers = zip(*rows)
    return -float(torch.cat([scored.logprob for scored in engine.score(prompts, answers)]).mean())
