"""From "Massive Activations in Large Language Models" (Sun et al.): they act as biases, so their mean will do."""

import math

import tlcrack
from tlcrack import hooks, metrics

model = tlcrack.load("openai-community/gpt2")
texts = ["Summer is warm, and winter is cold, so most people travel in July.", "The old bridge was built of stone."]
reference = ["My brother plays the piano.", "Water boils at a lower heat.", "We walked home after dark."]

name = "blocks.2.hook_resid_post"
massive = tlcrack.find_outliers(model, reference, hook_names=name, top=3)
cache = model.run_with_cache(model.to_tokens(reference))[1]
edits = [hooks.zero(massive, positions="first"), hooks.mean_ablate(massive, cache, positions="first")]

effects = tlcrack.measure(model, edits, prompts=texts, metric=metrics.loss)
unedited = math.exp(effects.baseline)
to_zero, to_mean = effects.values[:, 0].exp().tolist()
print(massive, f"\nperplexity: {unedited:.1f} unedited, {to_zero:.1f} set to zero, {to_mean:.1f} set to the mean")
assert abs(to_mean - unedited) < 0.05 * unedited < to_zero - unedited
