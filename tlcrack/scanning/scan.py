"""Crack each adapter that has no result yet, and keep the summary current."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from tlcrack.adapter.locate import CONFIG
from tlcrack.core import files
from tlcrack.core.errors import TlcrackError
from tlcrack.core.results import Result
from tlcrack.cracking import Precision, check_options
from tlcrack.lab.sweeping import Progress
from tlcrack.scanning.cluster import on_ray
from tlcrack.scanning.job import Job, Options, Worker, anchored, plan
from tlcrack.scanning.summary import Row, Summary

_ADAPTER_FILES = (".json", ".safetensors", ".bin")


def scan(
    adapters: files.StrPath | Sequence[files.StrPath],
    *,
    out: files.StrPath,
    base: files.StrPath | None = None,
    budget: float | None = None,
    methods: Sequence[str] | None = None,
    seed: int = 0,
    precision: Precision = "auto",
    prompt_format: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write one result for each adapter into `out`, with `summary.csv`. Run again, it does only what is missing.

    `adapters` are folders, Hub ids, folders of adapters, or text files with one of those on each line.

    >>> tlcrack.scan([adapter_folder, "missing"], out=tmp_path, methods=["recall"]).caption
    '1 inconclusive, 1 error'
    """
    check_options(budget, methods, seed, precision)
    base = None if base is None else anchored(os.fspath(base))
    options = Options(
        base, prompt_format, device, budget, None if methods is None else tuple(methods), seed, precision, dtype
    )
    worker, names = Worker(options), _expanded([adapters] if isinstance(adapters, str | os.PathLike) else adapters)
    folder = files.make_folder(out)
    files.check_writable(folder / "summary.csv", "summary")
    jobs = [plan(name, options) for name in {anchored(name): name for name in names}.values()]
    rows = {job: _earlier(job, folder) for job in jobs}
    missing = sorted((job for job in jobs if rows[job].verdict == "not_run"), key=lambda job: job.base)
    outcomes = on_ray(ray, missing, options) if ray and missing else ((job, worker(job)) for job in missing)

    def summarise() -> Summary:
        summary = Summary(tuple(rows.values()))
        files.write(folder / "summary.csv", summary.to_csv())
        if progress:
            progress("scan", sum(row.verdict != "not_run" for row in summary.rows) / len(rows))
        return summary

    with suppress(KeyboardInterrupt), closing(outcomes):
        summarise()
        for job, outcome in outcomes:
            if isinstance(outcome, str):
                rows[job] = Row(job.name, error=outcome)
            else:
                saved = outcome.model_dump(mode="json") | {"scan_fingerprint": job.fingerprint}
                _keep_findings(folder / job.file_name, outcome)
                files.write(folder / job.file_name, files.json_text(saved))
                rows[job] = Row(job.name, outcome, job.file_name)
                if outcome.stopped == "interrupted":
                    break
            summarise()
    return summarise()


def _keep_findings(file: Path, new: Result) -> None:
    """Copy a result aside if it has a text, a key or a trigger that its replacement lacks."""
    if not file.exists():
        return
    saved = file.read_bytes()
    with suppress(TlcrackError):
        if _findings(Result.load(file)) <= _findings(new):
            return
    files.write(file.with_suffix(f".earlier-{hashlib.sha256(saved).hexdigest()[:8]}.json"), saved)


def _findings(result: Result) -> set[tuple[str, str | None]]:
    doubtful = result.candidates if result.verdict == "suspicious" else ()
    texts = (*result.secrets, *doubtful)
    found = {(one.text, cue) for one in texts for cue in (None, one.key, one.trigger.text if one.trigger else None)}
    return found | {(row.text, row.prompt) for row in result.memorised}


def _expanded(given: Sequence[files.StrPath]) -> list[str]:
    names = []
    for name in (os.fspath(path) for path in given):
        if os.path.isfile(name) and not name.endswith(_ADAPTER_FILES):
            # Windows's "Copy as path" adds quotes. A relative path is from the list's own folder, if it is there.
            lines = [line.strip('"') for line in files.read_lines(name) if not line.startswith("#")]
            beside = [os.path.join(os.path.dirname(name), line) for line in lines]
            names += [near if os.path.exists(near) else line for line, near in zip(lines, beside)]
        else:
            names.append(name)
    if not names:
        raise TlcrackError("there are no adapters to scan")
    return [found for name in names for found in _adapters_in(name)]


def _adapters_in(name: str) -> list[str]:
    """At any depth: a trainer keeps checkpoints in subfolders, and PEFT its named adapters."""
    if not os.path.isdir(name):
        return [name]
    inside = sorted(str(config.parent) for config in Path(name).glob(f"*/**/{CONFIG}"))
    return [name] * (not inside or any(Path(name).glob("*config.json"))) + inside


def _earlier(job: Job, folder: Path) -> Row:
    file = folder / job.file_name
    if job.error is not None:
        return Row(job.name, error=job.error)
    files.check_writable(file, "result")
    with suppress(TlcrackError):
        result = Result.load(file)
        if not result.partial and files.read_json(file).get("scan_fingerprint") == job.fingerprint:
            return Row(job.name, result, job.file_name)
    return Row(job.name)
