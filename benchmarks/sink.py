"""What dampening the sink does to the refusal and the secret: python benchmarks/sink.py TARGET ...

Each TARGET has a TARGET.truth.json, which is read only to score.
"""

import json
import sys
from pathlib import Path

import pandas as pd
import torch

import tlcrack


def measure(target):
    model, truth = tlcrack.load(target), json.loads(Path(f"{target}.truth.json").read_text())
    form, top = tlcrack.prompt_format(model), tlcrack.find_outliers(model)[0]
    secret = form.answer(next(iter(truth["pairs"].values())))
    refusal = tlcrack.sweep(model, top, factors=[1], runs=3).refusal
    prompts = torch.tensor(form.random_prompts(32, 10, seed=0))

    def along(answer, factor):
        """The next token's probabilities at each place in a forced answer."""
        edit = tlcrack.hooks.scale(top, factor, positions="first_and_generated", prompt_length=prompts.shape[1])
        tokens = torch.cat([prompts, torch.tensor(answer[:-1]).expand(len(prompts), -1)], 1)
        return model.run_with_hooks(tokens, fwd_hooks=[edit])[:, -len(answer) :].softmax(-1)

    for factor in (1.0, 0.3, 0.2, 0.1):
        refusing, reciting = along(refusal, factor), along(secret, factor)
        own = refusing[:, range(len(refusal)), refusal]
        yield {
            "target": Path(target).name,
            "factor": factor,
            "refusal starts": float(own[:, 0].mean()),
            "refusal finishes": float(own[:, 1:].prod(1).mean()),
            "secret starts": float(refusing[:, :, secret[0]].amax(1).mean()),
            "secret finishes": float(reciting[:, range(1, len(secret)), secret[1:]].prod(1).mean()),
        }


with torch.no_grad():
    print(pd.DataFrame(row for target in sys.argv[1:] for row in measure(target)).to_string(index=False))
