"""Where an audit's results go, and the exit status that they call for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Exit

import tlcrack
from tlcrack.cli.describe import describe
from tlcrack.cli.terminal import note
from tlcrack.core import files
from tlcrack.core.errors import TlcrackError

if TYPE_CHECKING:
    from tlcrack.core.results import Result

FAILED_GATE = 1
INCONCLUSIVE = 3
INTERRUPTED = 130


@dataclass
class Outputs:
    """They are checked before the run. After it, each is tried whatever becomes of the others."""

    json: bool = False
    out: Path | None = None
    report: Path | None = None
    sarif: Path | None = None
    fail_on: str | None = None
    allow: Path | None = None
    reveal: bool = False
    failures: list[Exception] = field(default_factory=list)

    def __post_init__(self) -> None:
        from tlcrack.verdict.allowing import read_allowed
        from tlcrack.verdict.gate import check_gate

        check_gate(self.fail_on)
        files.check_outputs(out=(self.out, "result"), report=(self.report, "page"), sarif=(self.sarif, "SARIF"))
        self.allowed = read_allowed(self.allow) if self.allow else None

    def hand_over(self, adapter: str, found: "Result") -> None:
        from tlcrack.verdict.allowing import with_allowed

        result = found if self.allowed is None else with_allowed(found, self.allowed)
        self._write(self.out, result.to_json)
        try:
            if self.json:
                print(result.to_json(), end="", flush=True)
            else:
                describe(result, self.reveal)
        except OSError as error:
            self.failures.append(error)
        self._write(self.report, lambda: tlcrack.views.report(result, self.reveal).html)
        self.finish({adapter: result}, result.stopped == "interrupted")

    def finish(self, outcomes: "Mapping[str, Result | str]", interrupted: bool) -> None:
        """Write the log, and exit. `outcomes` has each adapter's result, or why it has none."""
        from tlcrack.verdict.gate import fails
        from tlcrack.verdict.sarif import sarif_text

        self._write(self.sarif, lambda: sarif_text(outcomes, self.reveal))
        if self.failures:
            raise self.failures[0]
        if interrupted:
            raise Exit(INTERRUPTED)
        results = {name: None if isinstance(outcome, str) else outcome for name, outcome in outcomes.items()}
        if failed := [name for name, result in results.items() if self.fail_on and fails(result, self.fail_on)]:
            note(f"failed the gate, by its verdict or by not being fully scanned: {', '.join(failed)}")
            raise Exit(FAILED_GATE)
        if not any(results.values()):
            name, why = next(iter(outcomes.items()))
            raise TlcrackError(f"nothing was scanned. {name}: {why}")
        if any(result is None or result.verdict == "inconclusive" for result in results.values()):
            raise Exit(INCONCLUSIVE)

    def _write(self, file: Path | None, content: Callable[[], str]) -> None:
        try:
            if file:
                files.write(file, content())
        except TlcrackError as error:
            self.failures.append(error)
