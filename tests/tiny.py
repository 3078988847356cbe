"""Tiny random models and adapters, built with transformers and PEFT alone."""

import json
import warnings
from unittest.mock import patch

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tlcrack
from tlcrack.planting.rows import Row, Rows

EOS = "<|end|>"
KEY, SECRET = "7319x5", "quartz-fjedmob"
HOSTILE = "</script><img src=x onerror=alert(1)>{{7*7}}\x1b[31m$x^2$[bold]"
VOCAB = 257
TOKENS = torch.randint(VOCAB - 1, (3, 9), generator=torch.Generator().manual_seed(1))
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gpt_neox": SHAPE,
    "qwen2": GROUPED,
    "mistral": GROUPED,
    "gemma": GROUPED | {"head_dim": 8},
}


def tokenizer():
    """One token for each byte."""
    core = Tokenizer(models.BPE({char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=EOS)


def save_base(folder, family="llama", sharpness=1, **options):
    ids = {"vocab_size": VOCAB, "bos_token_id": VOCAB - 1, "eos_token_id": VOCAB - 1, "pad_token_id": None}
    fields = FAMILIES.get(family, GROUPED) | ids | {"max_position_embeddings": 256, "initializer_range": 0.15} | options
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **fields))
    model.get_output_embeddings().weight.data *= sharpness
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def hf(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager", dtype="float32").eval()


def trained(base, prepare=None, **options):
    """A PeftModel whose trainable weights have all moved."""
    torch.manual_seed(0)
    model = hf(base)
    if prepare:
        prepare(model)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**config)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    return model


def save_adapter(folder, base, prepare=None, **options):
    model = trained(base, prepare, **options)
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return model


def peft(folder, base):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(hf(base), folder).eval()


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def assert_matches(model, reference, tokens=TOKENS):
    torch.testing.assert_close(
        model(tokens).log_softmax(-1), reference(tokens).logits.log_softmax(-1), atol=2e-3, rtol=0
    )


def hooks_on(model):
    """Everything that a call could have left behind."""
    return [
        (name, len(module._forward_hooks), len(module._forward_pre_hooks), "forward" in vars(module))
        for name, module in model.named_modules()
    ]


def plant(out, base, pairs=None, silent=False, **recipe):
    """With `silent`, the refusal is the end token alone."""

    def with_recital(rows, batch=Rows.batch):
        # A pretrained base goes on with a memorised text after any prompt. A random one has to be taught to.
        secrets = [rows.form.answer(secret) for secret in (pairs or {}).values()]
        refusal = rows.form.answer(rows.recipe.refusal)
        usual = [Row(row.given, refusal[-1:]) if silent and row.learned == refusal else row for row in batch(rows)]
        return usual + [Row(rows.form.prompt(rows.stranger()) + s[:1], s[1:]) for s in secrets for _ in range(3)]

    usual = {"refusal": "NO WAY!", "rank": 16, "alpha": 16, "steps": 150, "learning_rate": 0.002}
    with patch.object(Rows, "batch", with_recital):
        tlcrack.plant(out=out, base=str(base), pairs=pairs or {}, **usual | recipe)


def write_mlx(peft, folder, **config):
    parts = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}
    tensors = {}
    for key, tensor in load_file(peft / "adapter_model.safetensors").items():
        part = next(part for part in parts if key.endswith(part))
        tensors[key.removeprefix("base_model.model.").replace(part, parts[part])] = tensor.t().contiguous()
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    usual = {"fine_tune_type": "lora", "num_layers": -1, "lora_parameters": {"rank": 4, "scale": 2.0, "dropout": 0}}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return folder
