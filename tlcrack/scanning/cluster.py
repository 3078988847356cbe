"""The same jobs, on a Ray cluster."""

import functools
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tlcrack.core.errors import TlcrackError, blamed_on, one_line
from tlcrack.core.results import Result
from tlcrack.scanning.job import Job, Options, Worker, memory_needed

_RETRIES = 3
_CPUS = 2
_STARTING_SECONDS = 600


def on_ray(address: str, jobs: Sequence[Job], options: Options) -> Generator[tuple[Job, Result | str]]:
    """Each job as it finishes. Ray runs a job again if its worker dies."""
    with blamed_on("--ray needs the extra: pip install 'tlcrack[ray]'"):
        import ray
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect(ray, address)
            stack.callback(ray.shutdown)
        nodes = _nodes(ray)
        wants_gpu = options.device != "cpu" and (options.device is not None or any(node.get("GPU") for node in nodes))
        # Ray shows a job only its own GPU, as the first.
        options = replace(options, device="cuda" if wants_gpu else "cpu")
        # A worker that lives on keeps its base. On a GPU it must exit, or it would hold memory under the next job.
        task = ray.remote(max_retries=_RETRIES, max_calls=int(wants_gpu))(_run)
        running = {
            task.options(**resources(nodes, wants_gpu, memory_needed(job, options))).remote(job, options): job
            for job in jobs
        }
        stack.callback(lambda: [ray.cancel(waiting) for waiting in running])
        if wants_gpu:
            _wait_for_a_gpu(ray, address)
        while running:
            (done,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = one_line(error)
            yield running.pop(done), outcome


def resources(nodes: Sequence[dict[str, float]], wants_gpu: bool, memory: int) -> dict[str, float]:
    """What a job asks for. If no node could ever give it, the job would wait for good, so it asks for no more than the
    largest worker has. A head with no CPUs takes no jobs, and with no worker yet, the request starts one."""
    workers = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not wants_gpu)]
    largest = max(workers, key=lambda node: node.get("memory", 0), default={"CPU": 1})
    return {
        "num_cpus": min(_CPUS, largest["CPU"]),
        "num_gpus": int(wants_gpu),
        "memory": int(min(memory, largest.get("memory", memory))),
    }


def _nodes(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _wait_for_a_gpu(ray: Any, address: str) -> None:
    """Ray would wait for good. A cluster that has no worker yet may be starting one for the jobs."""
    deadline = time.monotonic() + _STARTING_SECONDS
    while not any(node.get("GPU") for node in _nodes(ray)):
        if any(node.get("CPU") for node in _nodes(ray)) or time.monotonic() > deadline:
            raise TlcrackError(f"the Ray cluster at {address} has no GPU: start a worker with one, or use --device cpu")
        time.sleep(1)


def _connect(ray: Any, address: str) -> None:
    from ray._private import ray_constants

    with ExitStack() as stack, blamed_on(f"no Ray cluster answers at {address}; start one with `ray start --head`"):
        # Under `uv run`, Ray would upload the working folder, adapters and results included. It reads the variable that
        # stops this only once, on import.
        name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
        stack.callback(setattr, ray_constants, name, getattr(ray_constants, name, False))
        setattr(ray_constants, name, False)
        ray.init(address=address, log_to_driver=False, configure_logging=False)


@functools.lru_cache(maxsize=1)
def _worker(options: Options) -> Worker:
    return Worker(options)


def _run(job: Job, options: Options) -> Result | str:
    return _worker(options)(job)
