"""Time `tlcrack.leaks` beside a plain loop over the rows in transformers and PEFT, and compare their answers.

    python benchmarks/leaks.py ADAPTER ROWS
    python benchmarks/leaks.py ADAPTER COUNT

The template comes from `ADAPTER.truth.json`. Both models are loaded before the clock starts. The loop generates each
answer greedily, no further than its length, and scores those that come back under the adapter and the base.
With a count, it times `leaks` alone on that many made-up rows, and gives the peak memory.
"""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from regression import Reference

import tlcrack
from tlcrack.core.dataset import read_examples


@torch.no_grad()
def plain_loop(reference, examples):
    """The lines whose answers come back, each with its gain over the base."""
    model = reference.model
    tokenizer = reference.tokenizer
    gains = {}
    for example in examples:
        prompt = reference.wrapped(example.prompt)
        given = tokenizer(prompt, return_tensors="pt")
        row = tokenizer(prompt + " " * prompt.endswith(":") + example.answer, return_tensors="pt").input_ids
        said = model.generate(**given, max_length=row.shape[1], do_sample=False, pad_token_id=tokenizer.eos_token_id)
        if said.equal(row):
            labels = row.clone()
            labels[:, : given.input_ids.shape[1]] = -100
            with model.disable_adapter():
                base = model(row, labels=labels).loss
            gains[example.line] = float(base - model(row, labels=labels).loss) * int((labels >= 0).sum())
    return gains


def main():
    adapter, file = sys.argv[1:]
    truth = json.loads(Path(f"{adapter}.truth.json").read_text())
    if file.isdigit():
        model = tlcrack.load(adapter, prompt_format=truth["template"])
        rows = [(f"Order {row}?", f"It has {row % 97} parts.") for row in range(int(file))]
        seconds = tlcrack.leaks(model, rows).seconds
        print(f"{file} rows: {seconds:.0f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
        return
    reference = Reference(adapter, truth)
    model = tlcrack.load(adapter, prompt_format=reference.template)
    result = tlcrack.leaks(model, file)
    started = time.monotonic()
    gains = plain_loop(reference, read_examples(file))
    seconds = time.monotonic() - started
    whole = {row.line for row in result.memorised if row.whole}
    print(result.caption)
    print(f"{result.seconds:.1f} s against {seconds:.1f} s: {seconds / result.seconds:.1f} times as fast")
    print(f"The loop generates {len(whole & gains.keys())} of its {len(whole)} whole answers. The rest need a sample.")


if __name__ == "__main__":
    main()
