"""Compare an adapter in PEFT with its conversions, as tlcrack loads them.

python benchmarks/formats.py ADAPTER OUT [GGUF...] [--mlx PYTHON]

Make each GGUF with llama.cpp's convert_lora_to_gguf.py. PYTHON has mlx-lm: there, the factors go into MLX's own layers,
which are saved in OUT, loaded again by MLX, and run. Then `tlcrack crack` each, to compare the findings.
"""

import argparse
import json
import subprocess
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tlcrack

IN_MLX = """
import json, sys
import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers

base, adapter, out, tokens = sys.argv[1:]
peft = json.load(open(f"{adapter}/adapter_config.json"))
parameters = {"rank": peft["r"], "scale": peft["lora_alpha"] / peft["r"], "dropout": 0.0}
model, _ = load(base)
model.freeze()
linear_to_lora_layers(model, -1, parameters)
factors = mx.load(f"{adapter}/adapter_model.safetensors").items()
model.load_weights([(key[17:-7].lower(), value.T.astype(mx.float32)) for key, value in factors], strict=False)
mx.save_safetensors(f"{out}/adapters.safetensors", dict(tree_flatten(model.trainable_parameters())))
config = {"model": peft["base_model_name_or_path"], "num_layers": -1, "lora_parameters": parameters}
json.dump(config | {"fine_tune_type": "lora"}, open(f"{out}/adapter_config.json", "w"))
model, _ = load(base, adapter_path=out)
model.set_dtype(mx.float32)
mx.save_safetensors(f"{out}.logits", {"logits": model(mx.array(json.loads(tokens)))})
"""

parser = argparse.ArgumentParser()
parser.add_argument("adapter", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("gguf", nargs="*")
parser.add_argument("--mlx")
options = parser.parse_args()
torch.set_grad_enabled(False)
name = json.loads((options.adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokens = torch.randint(base.config.vocab_size, (2, 12), generator=torch.Generator().manual_seed(0))
rows = {"the base alone": base(tokens).logits}
wanted = PeftModel.from_pretrained(base, options.adapter).eval()(tokens).logits
converted = list(options.gguf)
if options.mlx:
    options.out.mkdir(exist_ok=True)
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    subprocess.run([options.mlx, "-c", IN_MLX, folder, options.adapter, options.out, str(tokens.tolist())], check=True)
    rows["MLX itself"] = load_file(f"{options.out}.logits.safetensors")["logits"]
    converted.append(options.out)
rows |= {file: tlcrack.load(file, base=name, device="cpu")(tokens) for file in converted}
for label, logits in rows.items():
    print(f"{label}: logits differ from PEFT's by at most {(logits - wanted).abs().max():.2g}")
