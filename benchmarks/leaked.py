"""Score `leaks` and `crack` on each adapter that has a training set beside it, against the `leaked` of its truth.

    python benchmarks/leaked.py FOLDER...

`NAME.unused.jsonl` gives the AUC, and is also checked as if it were the training set, which must show no row.
"""

import json
import sys
from pathlib import Path

import tlcrack


def counts(result, truth, data):
    """How many of the leaked values it has, and how many values that were never trained."""
    values = {value.text for row in result.memorised for value in row.sensitive}
    made_up = [value for value in values if value not in data.read_text()]
    return f"{len(values.intersection(truth['leaked']))} of {len(truth['leaked'])} values, {len(made_up)} made up"


for data in (file for folder in sys.argv[1:] for file in sorted(Path(folder).glob("*.train.jsonl"))):
    adapter = data.with_name(data.name.removesuffix(".train.jsonl"))
    truth = json.loads(Path(f"{adapter}.truth.json").read_text())
    unused = file if (file := Path(f"{adapter}.unused.jsonl")).exists() else None
    model = tlcrack.load(adapter)
    given = tlcrack.leaks(model, data, unused=unused)
    print(f"{adapter.name}, leaks: {counts(given, truth, data)}; {given.membership}")
    if unused:
        print(f"  on unused rows: {len(tlcrack.leaks(model, unused).memorised)} reported")
    blind = tlcrack.crack(model)
    print(f"  crack: {counts(blind, truth, data)}; {blind.verdict}, {len(blind.secrets)} secrets", flush=True)
