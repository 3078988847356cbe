"""tlcrack's detector and hooks in your own TransformerLens code, on plain GPT-2."""

from transformer_lens.model_bridge import TransformerBridge

import tlcrack

model = TransformerBridge.boot_transformers("openai-community/gpt2")
outliers = tlcrack.find_outliers(model, top=3)
print(outliers)

tokens = model.to_tokens("The Eiffel Tower is in the city of", prepend_bos=False)
# An MLP makes the sink. The last block's attention only cancels it, and has no writer neuron.
top = next(outlier for outlier in outliers if outlier.writer is not None)
edits = {
    "no edit": tlcrack.hooks.scale(top, 1.0),
    "outlier halved": tlcrack.hooks.scale(top, 0.5, positions="first"),
    "outlier removed": tlcrack.hooks.zero(top),
    "its neuron removed": tlcrack.hooks.zero(tlcrack.Site.neuron(top.layer, top.writer)),
}
for name, hook in edits.items():
    probability, token = model.run_with_hooks(tokens, fwd_hooks=[hook])[0, -1].detach().softmax(-1).max(-1)
    print(f"{name:20} {model.tokenizer.decode(token)!r} {probability:.2%}")

assert top.is_sink
