"""False alarms of the checks on the files beside the weights. Each line that names a finding is one.

python benchmarks/alarms.py BASE... [--templates FOLDER]

Each base's tokenizer is saved again by transformers with a pad token added, and compared with the published one. Each
`*.jinja` in the folder is checked as an adapter's own template, on a base that has none.
"""

import argparse
import tempfile
import time
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from tlcrack.weights.files.hub import resolve
from tlcrack.weights.files.tokenizer import read_tokenizer, tokenizer_folder
from tlcrack.weights.tampering.check import compared
from tlcrack.weights.tampering.templates import check_templates

parser = argparse.ArgumentParser()
parser.add_argument("bases", nargs="*")
parser.add_argument("--templates", type=Path)
options = parser.parse_args()


def passes(name, findings, started):
    alarms = [f"{one.level}: {one.what[:150]}" for one in findings if one.level != "ordinary"]
    print(f"{name:60}{time.monotonic() - started:5.1f} s  {alarms[:2] or ''}", flush=True)
    return not alarms


passed = []
for name in options.bases:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        tokenizer.save_pretrained(folder)
        config = AutoConfig.from_pretrained(name)
        own, usual = (read_tokenizer(one, config) for one in (Path(folder), tokenizer_folder(resolve(name))))
        started = time.monotonic()
        passed.append(passes(name, compared(Path(folder), resolve(name), own, usual, {}), started))
print(f"{sum(passed)} of {len(passed)} tokenizers pass")

passed = []
for file in sorted(options.templates.glob("*.jinja")) if options.templates else ():
    started = time.monotonic()
    findings = list(check_templates({file.name: file.read_text()}, {}, {"bos_token": "<s>", "eos_token": "</s>"}))
    passed.append(passes(file.stem, findings, started))
print(f"{sum(passed)} of {len(passed)} templates pass")
