"""Crack each adapter that has no result yet, and keep the summary current."""

import math
import os
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import cache

from tlcrack.auditing import Precision
from tlcrack.core import files
from tlcrack.core.clock import Progress
from tlcrack.core.results import Result
from tlcrack.cracking import check_options
from tlcrack.loading import Loader
from tlcrack.scanning.cluster import on_ray
from tlcrack.scanning.folder import Folder, alone_in
from tlcrack.scanning.job import Job, Options, Worker, anchored, plan
from tlcrack.scanning.summary import Row, Summary
from tlcrack.verdict.allowing import read_allowed
from tlcrack.verdict.calibration import read_thresholds
from tlcrack.weights.files.listing import adapter_names
from tlcrack.weights.files.origin import stamp_of
from tlcrack.weights.reader import Reader
from tlcrack.weights.triage import assess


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
    calibration: files.StrPath | None = None,
    allow: files.StrPath | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write one result for each adapter into `out`, with `summary.csv`. Run again, it does only what is missing.

    `adapters` are folders, Hub ids, folders of adapters, or text files with one of those on each line. Those
    that `triage` ranks highest are taken first. A second scan into the same folder is refused while this one runs.

    >>> tlcrack.scan([adapter_folder, "missing"], out=tmp_path, methods=["recall"]).caption
    '1 inconclusive, 1 error'
    """
    check_options(budget, methods, seed, precision)
    base = None if base is None else anchored(os.fspath(base))
    options = Options(
        base,
        prompt_format,
        device,
        budget,
        None if methods is None else tuple(methods),
        seed,
        precision,
        dtype,
        None if calibration is None else anchored(os.fspath(calibration)),
    )
    read_thresholds(calibration)
    # A bad option is an error now, and not one for each adapter. On a cluster, only the workers need the GPU.
    loader = Loader(base=base, dtype=dtype, device="cpu" if ray and str(device).startswith("cuda") else device)
    allowed = None if allow is None else read_allowed(allow)
    names = adapter_names(adapters, loader.base)
    with alone_in(out):
        return _scan(names, Folder(out, allowed), options, ray, progress)


def _scan(names: list[str], folder: Folder, options: Options, ray: str | None, progress: Progress | None) -> Summary:
    base_stamp = cache(stamp_of)
    jobs = [plan(name, options, base_stamp) for name in {anchored(name): name for name in names}.values()]
    rows = {job: folder.row_for(job) for job in jobs}
    outcomes = _outcomes([job for job in jobs if rows[job].verdict == "not_run"], options, ray)

    def summarise() -> Summary:
        summary = folder.summarise(list(rows.values()))
        if progress:
            progress("scan", sum(row.verdict != "not_run" for row in summary.rows) / len(rows))
        return summary

    with suppress(KeyboardInterrupt), closing(outcomes):
        summarise()
        for job, outcome in outcomes:
            rows[job] = Row(job.name, error=outcome) if isinstance(outcome, str) else folder.save(job, outcome)
            if not isinstance(outcome, str) and outcome.stopped == "interrupted":
                break
            summarise()
    return summarise()


def _outcomes(jobs: list[Job], options: Options, ray: str | None) -> Generator[tuple[Job, Result | str]]:
    if len(jobs) > 1:
        jobs = _most_suspect_first(jobs, options)
    worker = Worker(options)
    yield from on_ray(ray, jobs, options) if ray and jobs else ((job, worker(job)) for job in jobs)


def _most_suspect_first(jobs: list[Job], options: Options) -> list[Job]:
    """One that triage cannot read is the least known, so it comes before all, as one with tampered files does."""
    reader = Reader(base=options.base, device="cpu")
    suspects = {job: assess(reader, job.source) for job in sorted(jobs, key=lambda job: str(job.base))}
    scores = {job: None if one.tampering else one.score for job, one in suspects.items()}
    return sorted(jobs, key=lambda job: -math.inf if (score := scores[job]) is None else -score)
