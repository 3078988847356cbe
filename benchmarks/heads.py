"""Time `measure` over GPT-2's 144 heads beside a plain `run_with_hooks` loop: python benchmarks/heads.py"""

import itertools
import time

import torch
from transformer_lens.model_bridge import TransformerBridge

import tlcrack

NAMES = ["Mary", "John", "Tom", "Anna"]

model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
heads = tlcrack.Site.heads(model)
pairs = list(itertools.permutations(NAMES, 2))


def ablate(head):
    def hook(z, hook):
        z[:, :, head.channel] = 0

    return head.hook_name, hook


for count in (1, 8):
    tokens = model.to_tokens([f"When {a} and {b} went to the store, {b} gave a drink to" for a, b in pairs[:count]])
    right, wrong = ([model.to_single_token(f" {name}") for name in side] for side in zip(*pairs[:count]))
    metric = tlcrack.metrics.logit_difference(right, wrong)
    started = time.perf_counter()
    effects = tlcrack.measure(model, heads, prompts=tokens, metric=metric)
    ours = time.perf_counter() - started
    with torch.no_grad():
        logits = (model.run_with_hooks(tokens, fwd_hooks=[ablate(head)]) for head in heads)
        expected = torch.stack([metric(own, tokens, torch.arange(count)).mean() for own in logits])
    loop = time.perf_counter() - started - ours
    torch.testing.assert_close(effects.values[:, 0], expected, atol=1e-3, rtol=0)
    print(f"{count} prompts: measure {ours:.1f} s, the loop {loop:.1f} s: {loop / ours:.1f}x")
