"""Ablate each of GPT-2's heads on the indirect object task (Wang et al.), and check it against a plain loop."""

import torch
from transformer_lens.model_bridge import TransformerBridge

import tlcrack

model = TransformerBridge.boot_transformers("openai-community/gpt2")
tokens = model.to_tokens("When Mary and John went to the store, John gave a drink to")
mary, john = model.to_single_token(" Mary"), model.to_single_token(" John")
heads = tlcrack.Site.heads(model)

effects = tlcrack.measure(model, heads, prompts=tokens, metric=tlcrack.metrics.logit_difference(mary, john))
print(effects)
tlcrack.views.effects(effects)  # in a notebook, a grid of layers and heads

with torch.no_grad():
    logits = [model.run_with_hooks(tokens, fwd_hooks=[tlcrack.hooks.zero(head)])[0, -1] for head in heads]
torch.testing.assert_close(effects.values[:, 0], torch.stack([x[mary] - x[john] for x in logits]), atol=1e-3, rtol=0)
