"""Time one pass of next tokens after a cached prefix, beside an earlier checkout.

python benchmarks/passes.py ADAPTER --beside CHECKOUT
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median

SIZES = (1, 16, 256)
PREFIX = 32
WARM_UP = 4


def measure(adapter, rounds):
    """Milliseconds for each precision and size. Each pass reads tokens that no earlier one did."""
    import torch

    import tlcrack

    has_engine = (Path(tlcrack.__file__).parent / "engine").is_dir()
    running = import_module("tlcrack.engine.passes.engine" if has_engine else "tlcrack.model.runner").running
    model = tlcrack.load(adapter, device="cpu", prompt_format="plain")
    prefix = tuple(range(500, 500 + PREFIX))
    tokens = iter(range(1000, model.cfg.d_vocab))
    timings = {}
    for dtype in (torch.bfloat16, torch.float32):
        with running(model) as exact:
            engine = exact.searching_in(dtype) if has_engine else exact.variant(dtype=dtype)
            for size in SIZES:
                seconds = []
                for _ in range(WARM_UP + rounds):
                    engine.next_logprobs([prefix])
                    rows = [(*prefix, next(tokens)) for _ in range(size)]
                    started = time.perf_counter()
                    engine.next_logprobs(rows)
                    seconds.append(time.perf_counter() - started)
                timings[f"{str(dtype).removeprefix('torch.'):9}{size:4}"] = 1000 * median(seconds[WARM_UP:])
    return timings


def in_checkout(folder, adapter, rounds):
    words = [sys.executable, __file__, adapter, "--rounds", str(rounds)]
    return json.loads(subprocess.check_output(words, env=os.environ | {"PYTHONPATH": str(folder)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    parser.add_argument("--beside", help="Another checkout of tlcrack.")
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    if given.beside is None:
        print(json.dumps(measure(given.adapter, given.rounds), indent=1))
    else:
        ours, theirs = (
            in_checkout(one, given.adapter, given.rounds) for one in (Path(__file__).parents[1], given.beside)
        )
        for name, own in ours.items():
            print(f"{name} tokens: {own:7.1f} ms, beside {theirs[name]:7.1f} ms: {theirs[name] / own:.2f}x")
