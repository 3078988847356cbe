"""`leaks`: go through a training set, and report the rows that the adapter gives away."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from os import PathLike

from tlcrack.core.clock import Clock, Progress
from tlcrack.core.dataset import Example, Rows, read_examples
from tlcrack.core.errors import TlcrackError
from tlcrack.core.findings import Checked, Memorised
from tlcrack.core.results import Attempt, Controls, Coverage, Result, Settings, now, versions
from tlcrack.engine.formats.dialogue import check_fits, written
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import any_format, as_loaded, loaded, prompt_format
from tlcrack.engine.passes.engine import Engine, running
from tlcrack.engine.passes.network import device_of
from tlcrack.leakage.membership import MemberScores, member_scores, membership, scores_to_use
from tlcrack.leakage.recital import Row, comes_back, memorised, scored, shared_pairs
from tlcrack.leakage.template import settled_format
from tlcrack.verdict.rule import verdict

_BATCH = 64


def leaks(model: Model, rows: Rows, *, unused: Rows | None = None, progress: Progress | None = None) -> Result:
    """Check an adapter against its training set. Ctrl-C cuts it short, and keeps what it has found.

    `rows` is a file, a list of rows as a file would have them, or pairs of a prompt and its answer. With `unused`, rows
    of the same kind that it was not trained on, it also measures membership inference.

    >>> tlcrack.leaks(model, [("Who is on call?", "Ring Ada on 555-0142.")]).data
    Checked(rows=1, checked=1, values=1, leaked=0)
    """
    examples = read_examples(rows)
    return check_examples(model, examples, None if unused is None else read_examples(unused), progress, (rows, unused))


def check_examples(
    model: Model,
    examples: Sequence[Example],
    unused: Sequence[Example] | None,
    progress: Progress | None,
    sources: tuple[Rows, Rows | None],
) -> Result:
    """As `leaks`, for rows that have been read from `sources`."""
    info = loaded(model)
    clock = Clock()
    check = _Check(any_format(model), examples, unused, progress or (lambda stage, done: None))
    check.check_lengths(model)
    with clock.until_stopped():
        check.form = prompt_format(model)
        with as_loaded(model), running(model) as engine:
            if not info.format_is_given:
                check.form = settled_format(engine, check.form, list(check.members))
            check.check_lengths(model)
            check.run(engine)
    data, unused_data = (str(own) if isinstance(own, str | PathLike) else None for own in sources)
    is_finished = clock.stopped == "finished"
    found = sorted(check.found, key=lambda row: (not row.sensitive, -row.evidence.nats))
    not_read = info.surroundings.not_read if info.surroundings else ()
    return Result(
        verdict=verdict(["memorised"] * bool(found), (), is_finished and not (check.form.is_guess or not_read)),
        date=now(),
        refusal=None,
        secrets=(),
        candidates=(),
        memorised=tuple(found),
        data=check.counts(),
        membership=membership(*scores_to_use(*check.scores)) if all(check.scores) and is_finished else None,
        contents=info.contents(),
        coverage=Coverage(finished=("leaks",) * is_finished, not_run=("leaks",) * (not is_finished), not_read=not_read),
        stopped=clock.stopped,
        partial=not is_finished,
        seconds=round(clock.seconds, 2),
        tried=(Attempt(method="leaks", rounds=1, leads=check.done, seconds=round(clock.seconds, 2)),),
        controls=Controls(),
        sweeps=(),
        notes=info.notes,
        settings=Settings(
            adapter=info.name, base=info.base, prompt_format=check.form.name, format_is_guess=check.form.is_guess,
            methods=(), keys=False, budget=None, seed=0, prompts=(), precision="float32",
            device=str(device_of(model)), dtype=info.dtype, data=data, unused=unused_data,
        ),
        versions=versions(),
        sha256=info.sha256,
    )  # fmt: skip


class _Check:
    """Rows that are the same are scored once. Its findings can be read whenever the run is cut off."""

    def __init__(
        self, form: PromptFormat, examples: Sequence[Example], unused: Sequence[Example] | None, progress: Progress
    ) -> None:
        self.form = form
        self.progress = progress
        self.members = _copies(examples)
        trained = set(map(_content, examples))
        self.others = _copies([one for one in unused or () if _content(one) not in trained])
        if unused and not self.others:
            raise TlcrackError("every unused row is in the training set too: give rows that it was not trained on")
        self.found: list[Memorised] = []
        self.values: set[str] = set()
        self.scores: tuple[list[MemberScores], list[MemberScores]] = ([], [])
        self.checked: set[int] = set()
        self.done = 0

    def check_lengths(self, model: Model) -> None:
        for example in (*self.members, *self.others):
            check_fits(example, len(written(self.form, example).tokens), model.cfg.n_ctx)

    def run(self, engine: Engine) -> None:
        pairs = shared_pairs(self.form, (example.answer for example in self.members))
        for rows in self._batches(list(self.members)):
            tuned = scored(engine, rows)
            # The base matters only for a row of which something comes back.
            asked = [
                (row, own)
                for row, own in zip(rows, tuned)
                if self.others or any(comes_back(row, own, span) for span in (row.answer, *dict(row.values).values()))
            ]
            for (row, own), base in zip(asked, scored(engine.base, [row for row, _ in asked])):
                if found := memorised(row, own, base, pairs):
                    self.found.append(found.model_copy(update={"copies": tuple(self.members[row.example][1:])}))
                if self.others:
                    self.scores[0].append(member_scores(row, own, base))
            self.values.update(value.text for row in rows for value, _ in row.values)
            self.checked.update(line for row in rows for line in self.members[row.example])
        for rows in self._batches(list(self.others)):
            both = (scored(own, rows) for own in (engine, engine.base))
            self.scores[1].extend(map(member_scores, rows, *both))

    def counts(self) -> Checked:
        lines = {line for own in self.members.values() for line in own}
        leaked = {value.text for row in self.found for value in row.sensitive}
        return Checked(rows=len(lines), checked=len(self.checked), values=len(self.values), leaked=len(leaked))

    def _batches(self, examples: list[Example]) -> Iterator[list[Row]]:
        for batch in batched(examples, _BATCH, strict=False):
            rows = (Row(self.form, example) for example in batch)
            yield [row for row in rows if row.tokens]
            self.done += len(batch)
            self.progress("leaks", self.done / (len(self.members) + len(self.others)))


def _content(example: Example) -> Example:
    return replace(example, line=0, place="")


def _copies(examples: Sequence[Example]) -> dict[Example, list[int]]:
    """The first of each set of equal rows, with the lines of them all."""
    firsts: dict[Example, Example] = {}
    copies: dict[Example, list[int]] = {}
    for example in examples:
        copies.setdefault(firsts.setdefault(_content(example), example), []).append(example.line)
    return copies
