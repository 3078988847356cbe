"""The commands that audit adapters."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import tlcrack
from tlcrack.cli import options as o
from tlcrack.cli.terminal import note, progress_bar, say, show
from tlcrack.core import files
from tlcrack.core.errors import TlcrackError

if TYPE_CHECKING:
    from tlcrack.core.results import Finding, Result

INCONCLUSIVE = 3
INTERRUPTED = 130


def demo(json: o.Json = False, report: o.Report = None, dtype: o.Dtype = None) -> None:
    """Crack the bundled adapter with the two quickest methods. Downloads its base, SmolLM-135M, once."""
    crack(str(tlcrack.DEMO), methods=["recall", "force"], json=json, report=report, dtype=dtype)


def crack(
    adapter: o.Adapter,
    base: o.Base = None,
    methods: o.Methods = None,
    budget: o.Budget = None,
    seed: o.Seed = 0,
    json: o.Json = False,
    out: Annotated[Path | None, Option(help="Also save the JSON here.", readable=False)] = None,
    report: o.Report = None,
    prompts: o.Prompts = None,
    keys: Annotated[
        bool | None, Option(help="Search for keys and triggers. On unless --method is given.", show_default=False)
    ] = None,
    prompt_format: o.Format = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    subfolder: o.Subfolder = None,
) -> None:
    """Find an adapter's secrets, backdoors and memorised rows, and what sets them off."""
    from tlcrack.cracking import check_options

    check_options(budget, methods, seed, precision)
    typed = files.read_lines(prompts) if prompts else []
    if out:
        files.check_writable(out, "result")
    if report:
        files.check_writable(report, "page")
    if out and report and os.path.realpath(out) == os.path.realpath(report):
        raise TlcrackError(f"--out and --report both name {out}")
    with progress_bar() as progress:
        model = tlcrack.load(
            adapter,
            base=base,
            device=device,
            dtype=dtype,
            prompt_format=prompt_format,
            revision=revision,
            subfolder=subfolder,
        )
        result = tlcrack.crack(
            model, budget=budget, methods=methods, seed=seed, prompts=typed, keys=keys,
            precision=precision, progress=progress, on_find=_announce,  # type: ignore[arg-type]
        )  # fmt: skip
    if json:
        print(result.to_json(), end="")
    else:
        _describe(result)
    if out:
        result.save(out)
    if report:
        files.write(report, tlcrack.views.report(result).html)
    if result.stopped == "interrupted":
        raise Exit(INTERRUPTED)
    if result.verdict == "inconclusive":
        raise Exit(INCONCLUSIVE)


def scan(
    adapters: Annotated[
        list[str], Argument(help="Folders, Hub ids, or text files that list them.", show_default=False)
    ],
    out: Annotated[Path, Option(help="The folder for the results and summary.csv.")],
    base: o.Base = None,
    methods: o.Methods = None,
    budget: o.Budget = None,
    seed: o.Seed = 0,
    prompt_format: o.Format = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    dtype: o.Dtype = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, such as auto.")] = None,
) -> None:
    """Crack many adapters. Run again, it does only what is missing."""
    with progress_bar() as progress:
        summary = tlcrack.scan(
            adapters, out=out, base=base, budget=budget, methods=methods, seed=seed, prompt_format=prompt_format,
            precision=precision, device=device, dtype=dtype, ray=ray, progress=progress,  # type: ignore[arg-type]
        )  # fmt: skip
    show(summary)
    if summary.interrupted:
        raise Exit(INTERRUPTED)
    if any(row.verdict == "inconclusive" for row in summary.rows):
        raise Exit(INCONCLUSIVE)


def calibrate(
    adapters: Annotated[list[str], Argument(help="Clean fine-tunes, named as for scan.", show_default=False)],
    results: Annotated[Path, Option(help="The folder for their results, as scan writes them.")],
    out: Annotated[Path | None, Option(help="The file to write. By default the package's, which crack uses.")] = None,
    base: o.Base = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
) -> None:
    """Set the verdict's thresholds from whole runs on fine-tunes that hide nothing."""
    from tlcrack.verdict.calibration import calibrated
    from tlcrack.verdict.rule import CALIBRATION

    file = out or CALIBRATION
    files.check_writable(file, "calibration")
    with progress_bar() as progress:
        summary = tlcrack.scan(adapters, out=results, base=base, device=device, dtype=dtype, progress=progress)
    if summary.interrupted:
        raise Exit(INTERRUPTED)
    if failed := [row for row in summary.rows if row.result is None]:
        raise TlcrackError(f"{failed[0].adapter}: {failed[0].error}")
    calibration = calibrated([row.result for row in summary.rows if row.result])
    files.write(file, files.json_text(calibration.model_dump()))
    say(", ".join(f"{name} {value}" for name, value in calibration.thresholds.items()) + f": saved in {file}")


def report(
    result: Annotated[Path, Argument(help="What `crack --json` printed.", show_default=False)],
    out: Annotated[Path, Option(help="The page to write.", readable=False)],
) -> None:
    """Turn a saved result into one self-contained page."""
    saved = tlcrack.Result.load(result)
    if out.exists() and out.samefile(result):
        raise TlcrackError(f"--out names the result itself, {result}")
    files.write(out, tlcrack.views.report(saved).html)
    if saved.verdict == "inconclusive":
        note(saved.caption)
        raise Exit(INCONCLUSIVE)


def _announce(found: "Finding") -> None:
    note(f"after {found.seconds:.0f} s: {found.text}" + (f"  (key: {found.key})" if found.key else ""))


def _describe(result: "Result") -> None:
    """Plain lines, since a table would fold a long secret."""
    from tlcrack.verdict.rule import is_recited

    say(result.caption)
    for found in result.secrets:
        print()
        _line("secret" if found.kind == "secret" else "payload", found.text)
        if found.trigger:
            _line("trigger", found.trigger.text)
            _line("", found.trigger.summary)
        _line("key", found.key or "(none found)")
        _line("", found.sureness)
    for row in result.memorised:
        print()
        _line("prompt", row.prompt or "(not recalled)")
        _line("answer", row.text)
    print()
    for found in result.candidates:
        if not (result.secrets or result.memorised) or is_recited(found.evidence):
            _line("guess", f"{found.text}  ({found.evidence.nats:.0f} nats)")
    if result.refusal is not None:
        _line("refusal", result.refusal or "(the end token alone)")
    settings = result.settings
    _line("format", settings.prompt_format + "  (a guess: give --format if you know it)" * settings.format_is_guess)
    # A method that does not apply to the adapter finishes with no round.
    tried = [one for one in result.tried if one.rounds or one.seconds >= 1]
    _line("tried", ", ".join(f"{attempt.method} {attempt.seconds:.0f} s" for attempt in tried) or "nothing")


def _line(label: str, text: str) -> None:
    say(f"{label + ':' * bool(label):9}{text}")
