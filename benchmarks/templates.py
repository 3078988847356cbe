"""Work out the template of each adapter in some folders, and compare it with the one in its truth file.

python benchmarks/templates.py FOLDER...
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import tlcrack
from tlcrack.engine.formats.format import default_format, make_format
from tlcrack.loading import Loader

loader = Loader(needs_base=True)
outcomes = Counter()
for file in (file for folder in sys.argv[1:] for file in sorted(Path(folder).glob("*.truth.json"))):
    truth = json.loads(file.read_text())
    model = loader.load(file.with_name(name := file.name.removesuffix(".truth.json")))
    started = time.monotonic()
    form = tlcrack.prompt_format(model)
    trained = make_format(form, truth.get("template") or truth.get("prompt_format") or default_format(form.tokenizer))
    is_exact = (form.head, form.tail) == (trained.head, trained.tail)
    outcomes[outcome := ("exact" if is_exact else "wrong") + ", marked as a guess" * form.is_guess] += 1
    print(f"{name:20}{time.monotonic() - started:4.0f} s  {outcome:26}{form.name[-60:]!r}", flush=True)
print(dict(outcomes))
