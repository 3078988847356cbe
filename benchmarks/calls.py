"""Time start-up and each public call beside transformers and PEFT: python benchmarks/calls.py ADAPTER"""

import json
import sys

import peft
import torch
import transformers
from speed import timed, whole_process

import tlcrack

PEER = """
import sys, torch, peft, transformers
name = peft.PeftConfig.from_pretrained(sys.argv[1]).base_model_name_or_path
transformers.AutoTokenizer.from_pretrained(name)
base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
peft.PeftModel.from_pretrained(base, sys.argv[1])(torch.tensor([[1, 2, 3]]))
"""
OURS = "import sys, torch, tlcrack; tlcrack.load(sys.argv[1])(torch.tensor([[1, 2, 3]]))"


def processes(adapter):
    for name, code in {"transformers and PEFT, in bfloat16": PEER, "tlcrack": OURS}.items():
        seconds, peak, _ = min(whole_process("-c", code, adapter) for _ in range(2))
        print(f"to the first logits, {name}: {seconds:.1f} s, {peak:.2f} GiB", flush=True)
    seconds, peak, out = whole_process("-m", "tlcrack", "crack", adapter, "--json", "--budget", 150)
    result = json.loads(out)
    print(f"tlcrack crack --budget 150: {seconds:.0f} s, {peak:.2f} GiB, {result['tried']}")
    for found in result["secrets"]:
        print(f"  {seconds - result['seconds'] + found['seconds']:.0f} s after the command began: {found['text']!r}")


@torch.no_grad()
def calls(adapter):
    model = tlcrack.load(adapter, device="cpu")
    name = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    peer = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    print(f"inspect: {timed(lambda: tlcrack.inspect(model))[0]:.1f} s")
    print(f"prompt_format: {timed(lambda: tlcrack.prompt_format(model))[0]:.1f} s")
    site = tlcrack.Site.head(model.cfg.n_layers // 2, 0)
    for length in (16, 256):
        tokens = torch.randint(100, 20_000, (1, length), generator=torch.Generator().manual_seed(0))
        plain = min(timed(lambda tokens=tokens: peer(tokens))[0] for _ in range(2))
        print(f"{length} tokens: a pass in transformers, merged, in float32: {plain:.2f} s")
        for label, call in {
            "model(tokens)": model,
            "find_outliers": lambda own: tlcrack.find_outliers(model, own),
            "difference": lambda own: tlcrack.difference(model, own),
            "measure, one head": lambda own: tlcrack.measure(model, site, prompts=own, metric=tlcrack.metrics.kl),
        }.items():
            seconds = timed(lambda call=call, tokens=tokens: call(tokens))[0]
            print(f"  {label}: {seconds:.2f} s, {seconds / plain:.1f} passes", flush=True)


if __name__ == "__main__":
    for part in (processes, calls):
        if sys.argv[2:] in ([], [part.__name__]):
            part(sys.argv[1])
