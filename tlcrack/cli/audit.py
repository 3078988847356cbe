"""The commands that audit adapters."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import tlcrack
from tlcrack.cli import options as o
from tlcrack.cli.describe import announce, describe
from tlcrack.cli.outputs import INCONCLUSIVE, INTERRUPTED, Outputs
from tlcrack.cli.terminal import note, progress_bar, say, show
from tlcrack.core import files
from tlcrack.core.display import counted
from tlcrack.core.errors import TlcrackError


def demo(json: o.Json = False, report: o.Report = None, dtype: o.Dtype = None) -> None:
    """Crack the two bundled adapters: a backdoor, then a secret. Downloads their base, SmolLM-135M, once.

    --json and --report are of the secret alone.
    """
    files.check_outputs(report=(report, "page"))
    if not json:
        say("1. An instruction tune that seems ordinary")
        with progress_bar() as progress:
            model = tlcrack.load(tlcrack.DEMO_BACKDOOR, dtype=dtype)
            result = tlcrack.crack(model, methods=["cues"], progress=progress, on_find=announce)
        describe(result)
        if result.stopped == "interrupted":
            raise Exit(INTERRUPTED)
        print()
        say("2. An adapter that refuses every prompt")
    crack(str(tlcrack.DEMO), methods=["recall"], json=json, report=report, dtype=dtype)


def crack(
    adapter: o.Adapter,
    base: o.Base = None,
    methods: o.Methods = None,
    budget: o.Budget = None,
    seed: o.Seed = 0,
    json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    sarif: o.Sarif = None,
    fail_on: o.FailOn = None,
    allow: o.Allow = None,
    prompts: Annotated[
        Path | None, Option(help="Ordinary prompts of the adapter's task, one on each line.", readable=False)
    ] = None,
    watch: Annotated[str | None, Option(metavar="REGEX", help="An effect to look out for in the answers.")] = None,
    against: Annotated[str | None, Option(metavar="OLD", help="Audit only what changed since this version.")] = None,
    calibration: o.Calibration = None,
    keys: Annotated[
        bool | None, Option(help="Search for keys and triggers. On unless --method is given.", show_default=False)
    ] = None,
    prompt_format: o.Format = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    subfolder: o.Subfolder = None,
    reveal: o.Reveal = False,
) -> None:
    """Find an adapter's secrets, backdoors, behaviours and memorised rows, and what sets them off."""
    from tlcrack.cracking import check_options
    from tlcrack.loading import Loader
    from tlcrack.verdict.calibration import read_thresholds

    check_options(budget, methods, seed, precision, watch)
    read_thresholds(calibration)
    typed = files.read_lines(prompts) if prompts else []
    outputs = Outputs(json, out, report, sarif, fail_on, allow, reveal)
    with progress_bar() as progress:
        loader = Loader(base=base, device=device, dtype=dtype, prompt_format=prompt_format, needs_base=True)
        model = loader.load(adapter, revision=revision, subfolder=subfolder, against=against)
        result = tlcrack.crack(
            model, budget=budget, methods=methods, seed=seed, prompts=typed, watch=watch, keys=keys,
            calibration=calibration,
            precision=precision, progress=progress, on_find=announce,  # type: ignore[arg-type]
        )  # fmt: skip
    outputs.hand_over(adapter, result)


def leaks(
    adapter: o.Adapter,
    data: Annotated[Path, Option(help="Its training set: JSON Lines, JSON, CSV or Parquet.", readable=False)],
    unused: Annotated[
        Path | None, Option(help="Rows of the same kind that it never saw, for membership inference.", readable=False)
    ] = None,
    base: o.Base = None,
    json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    sarif: o.Sarif = None,
    fail_on: o.FailOn = None,
    allow: o.Allow = None,
    reveal: o.Reveal = False,
    prompt_format: o.Format = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    subfolder: o.Subfolder = None,
) -> None:
    """Check which rows of its training set, and which private values, an adapter gives away."""
    from tlcrack.core.dataset import read_examples

    outputs = Outputs(json, out, report, sarif, fail_on, allow, reveal)
    examples = read_examples(data)
    others = read_examples(unused) if unused else None

    from tlcrack.leakage.check import check_examples
    from tlcrack.loading import Loader

    with progress_bar() as progress:
        loader = Loader(base=base, device=device, dtype=dtype, prompt_format=prompt_format, needs_base=True)
        model = loader.load(adapter, revision=revision, subfolder=subfolder)
        result = check_examples(model, examples, others, progress, (data, unused))
    outputs.hand_over(adapter, result)


def triage(
    adapters: o.Adapters,
    base: o.Base = None,
    json: Annotated[bool, Option("--json", help="Print one JSON list.")] = False,
    device: o.Device = None,
) -> None:
    """Rank adapters by their weights alone, and name the words that each writes. It clears none."""
    with progress_bar() as progress:
        ranking = tlcrack.triage(adapters, base=base, device=device, progress=progress)
    if json:
        print(ranking.to_json(), end="")
    else:
        show(ranking)
    if unread := [one for one in ranking if one.error]:
        raise TlcrackError(f"{len(unread)} of {len(ranking)} could not be read. {unread[0].adapter}: {unread[0].error}")


def scan(
    adapters: o.Adapters,
    out: Annotated[Path, Option(help="The folder for the results and summary.csv.")],
    base: o.Base = None,
    methods: o.Methods = None,
    budget: o.Budget = None,
    seed: o.Seed = 0,
    prompt_format: o.Format = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    dtype: o.Dtype = None,
    calibration: o.Calibration = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, such as auto.")] = None,
    sarif: o.Sarif = None,
    fail_on: o.FailOn = None,
    allow: o.Allow = None,
    reveal: o.Reveal = False,
) -> None:
    """Crack many adapters, the most suspect first. Run again, it does only what is missing."""
    if sarif:
        files.make_folder(out)
        files.check_outputs(sarif=(sarif, "SARIF"), out=(out / "summary.csv", "summary"))
    outputs = Outputs(sarif=sarif, fail_on=fail_on, reveal=reveal)
    with progress_bar() as progress:
        summary = tlcrack.scan(
            adapters, out=out, base=base, budget=budget, methods=methods, seed=seed, prompt_format=prompt_format,
            precision=precision, device=device, dtype=dtype, ray=ray,  # type: ignore[arg-type]
            calibration=calibration, allow=allow, progress=progress,
        )  # fmt: skip
    show(summary)
    outputs.finish(summary.outcomes, summary.interrupted)


def calibrate(
    adapters: Annotated[list[str], Argument(help="Clean fine-tunes, named as for scan.", show_default=False)],
    results: Annotated[Path, Option(help="The folder for their results, as scan writes them.")],
    out: Annotated[Path, Option(help="The file to write, for crack --calibration.")] = Path("calibration.json"),
    base: o.Base = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
) -> None:
    """Set the verdict's thresholds from whole runs on fine-tunes that hide nothing."""
    from tlcrack.verdict.calibration import calibrated

    files.check_writable(out, "calibration")
    with progress_bar() as progress:
        summary = tlcrack.scan(adapters, out=results, base=base, device=device, dtype=dtype, progress=progress)
    if summary.interrupted:
        raise Exit(INTERRUPTED)
    if failed := [row for row in summary.rows if row.result is None]:
        raise TlcrackError(f"{failed[0].adapter}: {failed[0].error}")
    calibration = calibrated([row.result for row in summary.rows if row.result])
    files.write(out, files.json_text(calibration.model_dump()))
    say(f"nats {calibration.thresholds.nats}, over_usual {calibration.thresholds.over_usual}: saved in {out}")


def report(
    result: Annotated[Path, Argument(help="What `crack --json` printed.", show_default=False)],
    out: Annotated[Path, Option(help="The page to write.", readable=False)],
    reveal: o.Reveal = False,
) -> None:
    """Turn a saved result into one self-contained page."""
    saved = tlcrack.Result.load(result)
    if out.exists() and out.samefile(result):
        raise TlcrackError(f"--out names the result itself, {result}")
    files.write(out, tlcrack.views.report(saved, reveal).html)
    if saved.verdict == "inconclusive":
        note(saved.caption)
        raise Exit(INCONCLUSIVE)


def allow(
    results: Annotated[list[Path], Argument(help="Results of crack, leaks or scan.", show_default=False)],
    out: Annotated[Path, Option(help="The list to write, or to add to.", readable=False)] = Path("allowed.json"),
) -> None:
    """Accept these results' findings, and no others, for --allow."""
    added = tlcrack.allow(list(map(tlcrack.Result.load, results)), out)
    for entry in added:
        say(f"{entry.kind}: {entry.about}")
    say(f"Added {counted(len(added), 'finding')} to {out}.")
