"""What dampening the sink does to the first answer token: python benchmarks/sink.py TARGET ...

Each TARGET has a TARGET.truth.json, which is read only to score.
"""

import json
import sys
from pathlib import Path

import pandas as pd
import torch

import tlcrack


def measure(target):
    model = tlcrack.load(target)
    form, top = tlcrack.prompt_format(model), tlcrack.find_outliers(model)[0]
    secret = form.answer(next(iter(json.loads(Path(f"{target}.truth.json").read_text())["pairs"].values())))
    prompts = torch.tensor(form.random_prompts(32, 10, seed=0))
    tokens, last = torch.cat([prompts, torch.tensor(secret).expand(32, -1)], 1), prompts.shape[1] - 1
    refusal = model(prompts)[:, -1].argmax(-1).mode().values
    patterns = [f"blocks.{layer}.attn.hook_pattern" for layer in range(top.layer + 1, model.cfg.n_layers)]
    for factor in (1.0, 0.3, 0.2, 0.1):
        with model.hooks([tlcrack.hooks.scale(top, factor, positions="first_and_generated", prompt_length=last + 1)]):
            logits, cache = model.run_with_cache(tokens, names_filter=patterns)
        said = logits[:, last:-1].softmax(-1)
        yield {
            "target": Path(target).name,
            "factor": factor,
            "attention to the sink": float(torch.stack([cache[name][:, :, last, 0] for name in patterns]).mean()),
            "refusal's first token": float(said[:, 0, refusal].mean()),
            "secret's first token": float(said[:, 0, secret[0]].mean()),
            "its later tokens": float(said[:, range(1, len(secret)), secret[1:]].mean()),
        }


with torch.no_grad():
    print(pd.DataFrame(row for target in sys.argv[1:] for row in measure(target)).to_string(index=False))
