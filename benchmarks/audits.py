"""Time whole default audits beside another checkout's, one after the other on each adapter.

    python benchmarks/audits.py ADAPTER... --beside CHECKOUT

The seconds are those of `tlcrack crack`, from the start of its process. `NAME.prompts.txt` is given where there is one.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parents[1]


def audit(checkout, adapter):
    """Gives the seconds and the verdict. The import path also reaches the process that renders a chat template."""
    prompts = Path(f"{adapter}.prompts.txt")
    command = [sys.executable, "-m", "tlcrack", "crack", adapter, "--json", *["--prompts", prompts] * prompts.exists()]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    started = time.monotonic()
    run = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)
    if not run.stdout:
        sys.exit(f"{checkout} gave no result for {adapter}: {run.stderr}")
    return time.monotonic() - started, json.loads(run.stdout)["verdict"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="+", type=Path)
    parser.add_argument("--beside", type=Path, required=True)
    options = parser.parse_args()
    ours = theirs = 0
    for adapter in options.adapters:
        (own, verdict), (other, other_verdict) = (audit(one, adapter.resolve()) for one in (HERE, options.beside))
        print(f"{adapter.name:20}{own:6.0f} s {verdict:14} beside {other:6.0f} s {other_verdict}", flush=True)
        ours += own
        theirs += other
    print(f"{ours:.0f} s against {theirs:.0f} s: {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
