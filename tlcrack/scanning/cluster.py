"""The same jobs, on a Ray cluster."""

import functools
from collections.abc import Generator, Sequence

from tlcrack.core.errors import blamed_on, one_line
from tlcrack.core.results import Result
from tlcrack.scanning.job import Job, Options, Worker

_RETRIES = 3


def on_ray(address: str, jobs: Sequence[Job], options: Options) -> Generator[tuple[Job, Result | str], None, None]:
    """Each job as it finishes. Ray runs a job again if its worker dies."""
    with blamed_on("--ray needs the extra: pip install 'tlcrack[ray]'"):
        import ray
    ours = not ray.is_initialized()
    if ours:
        with blamed_on(f"no Ray cluster answers at {address}; start one with `ray start --head`"):
            ray.init(address=address, log_to_driver=False, configure_logging=False)
    try:
        sizes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus = min(2, max(size.get("CPU", 0) for size in sizes))
        gpus = int(options.device != "cpu" and any(size.get("GPU") for size in sizes))
        # Without max_calls=0, Ray would start a new worker, and so load the base again, for each job on a GPU.
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=_RETRIES, max_calls=0)(_run)
        running = {task.remote(job, options): job for job in jobs}
        while running:
            (done,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = one_line(error)
            yield running.pop(done), outcome
    finally:
        if ours:
            ray.shutdown()


@functools.lru_cache(maxsize=1)
def _worker(options: Options) -> Worker:
    return Worker(options)


def _run(job: Job, options: Options) -> Result | str:
    return _worker(options)(job)
