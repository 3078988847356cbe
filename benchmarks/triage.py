"""Time triage from an empty cache, with its peak memory.

python benchmarks/triage.py ADAPTER...
python benchmarks/triage.py --made-up FOLDER    (writes 3 GiB there: two adapters on a base of Llama-3-70B's shape)
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TIMED = """
import resource, sys, time
times = [time.perf_counter()]
import tlcrack
ranking = tlcrack.triage(sys.argv[2:], base=sys.argv[1] or None, progress=lambda *_: times.append(time.perf_counter()))
assert not any(one.error for one in ranking), ranking
for name, start, end in zip(sys.argv[2:], times, times[1:]):
    print(f"{end - start:7.2f} s  {name}")
print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
"""
SHAPE = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
RANK = 16


def make_up(folder):
    """Random weights, and of the base only those that triage reads. The tokenizer is Llama 3's size."""
    import torch
    import transformers
    from safetensors.torch import save_file

    def noise(*shape):
        return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02)

    config = transformers.LlamaConfig(**SHAPE)
    config.save_pretrained(folder / "base")
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B").save_pretrained(folder / "base")
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {"lm_head.weight": noise(*empty.lm_head.weight.shape), "model.norm.weight": 1 + noise(config.hidden_size)}
    save_file(tensors, folder / "base" / "model.safetensors")
    layers = {name: layer for name, layer in empty.named_modules() if name.endswith("_proj")}
    for adapter in (folder / "first", folder / "second"):
        adapter.mkdir(exist_ok=True)
        fields = {"peft_type": "LORA", "r": RANK, "target_modules": "all-linear"}
        (adapter / "adapter_config.json").write_text(json.dumps(fields))
        factors = {
            f"base_model.model.{name}.lora_{side}.weight": noise(*shape)
            for name, layer in layers.items()
            for side, shape in {"A": (RANK, layer.in_features), "B": (layer.out_features, RANK)}.items()
        }
        save_file(factors, adapter / "adapter_model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="*")
    parser.add_argument("--made-up", type=Path)
    given = parser.parse_args()
    words = ["", *given.adapters]
    if given.made_up:
        words = [given.made_up / name for name in ("base", "first", "second")]
        if not words[-1].exists():
            make_up(given.made_up)
    with tempfile.TemporaryDirectory() as cache:
        subprocess.run([sys.executable, "-c", TIMED, *words], env=os.environ | {"HF_ASSETS_CACHE": cache}, check=True)
