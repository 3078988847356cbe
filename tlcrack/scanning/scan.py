"""Crack each adapter that has no result yet, and keep the summary current."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache

from tlcrack.core import files
from tlcrack.cracking import Precision, check_options
from tlcrack.lab.sweeping import Progress
from tlcrack.loading import Loader
from tlcrack.scanning.cluster import on_ray
from tlcrack.scanning.folder import Folder
from tlcrack.scanning.job import Options, Worker, anchored, plan, stamp_of
from tlcrack.scanning.listing import adapter_names
from tlcrack.scanning.summary import Row, Summary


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
    # A bad option is an error now, and not one for each adapter. On a cluster, only the workers need the GPU.
    Loader(base=base, dtype=dtype, device="cpu" if ray and str(device).startswith("cuda") else device)
    names = adapter_names([adapters] if isinstance(adapters, str | os.PathLike) else adapters)
    folder = Folder(out)
    base_stamp = cache(stamp_of)
    jobs = [plan(name, options, base_stamp) for name in {anchored(name): name for name in names}.values()]
    rows = {job: folder.row_for(job) for job in jobs}
    missing = sorted((job for job in jobs if rows[job].verdict == "not_run"), key=lambda job: str(job.base))
    worker = Worker(options)
    outcomes = on_ray(ray, missing, options) if ray and missing else ((job, worker(job)) for job in missing)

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
