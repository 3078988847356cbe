"""Time `measure` over GPT-2's 144 heads beside a loop of hooks and `transformer_lens.patching`.

python benchmarks/heads.py [PROMPTS ...] [--adapter ADAPTER]. With an adapter, it times its modules beside its heads.
"""

import argparse
import itertools
import time

import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import tlcrack

PAIRS = list(itertools.permutations(["Mary", "John", "Tom", "Anna"], 2))
TOP = 5
MODULES = 28


def timed(function, *args, **options):
    started = time.perf_counter()
    return function(*args, **options), time.perf_counter() - started


def leaders(effects):
    return [divmod(index, 12) for index in effects.flatten().abs().topk(TOP).indices.tolist()]


@torch.no_grad()
def heads_of_gpt2(model, count):
    heads = tlcrack.Site.heads(model)
    clean, corrupted = (
        model.to_tokens(
            [f"When {a} and {b} went to the store, {(a, b)[giver]} gave a drink to" for a, b in PAIRS[:count]]
        )
        for giver in (1, 0)
    )
    right, wrong = ([model.to_single_token(f" {name}") for name in side] for side in zip(*PAIRS[:count]))
    metric = tlcrack.metrics.logit_difference(right, wrong)

    def mean(logits):
        return metric(logits, clean, torch.arange(count)).mean()

    def ablate(head):
        def hook(z, hook):
            z[:, :, head.channel] = 0

        return mean(model.run_with_hooks(clean, fwd_hooks=[(head.hook_name, hook)]))

    def patch():
        cache = model.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))[1]
        return patching.get_act_patch_attn_head_out_all_pos(model, corrupted, cache, mean)

    ablated, ours = timed(tlcrack.measure, model, heads, prompts=clean, metric=metric)
    expected, theirs = timed(lambda: torch.stack(list(map(ablate, heads))))
    torch.testing.assert_close(ablated.values[:, 0], expected, atol=1e-3, rtol=0)
    print(f"{count} prompts, ablation: {ours:.1f} s, the loop {theirs:.1f} s: {theirs / ours:.1f}x")
    expected, theirs = timed(patch)
    for method in ("exact", "attribution"):
        effects, ours = timed(
            tlcrack.measure, model, heads, prompts=corrupted, source=clean, metric=metric, method=method
        )
        if method == "exact":
            torch.testing.assert_close(effects.values[:, 0], expected.flatten(), atol=1e-3, rtol=0)
        print(f"{count} prompts, {method}: {ours:.2f} s, TransformerLens {theirs:.1f} s: {theirs / ours:.1f}x")
        print(f"  top heads {leaders(effects.recovery)}, and its {leaders(expected - effects.baseline)}")


def modules_and_heads(adapter):
    """Both are of the last blocks."""
    model = tlcrack.load(adapter, prompt_format="plain")
    strengths = list(map(tlcrack.Strength, tlcrack.adapter_modules(model)[-MODULES:]))
    layers = itertools.cycle(sorted({one.layer for one in strengths}))
    heads = [tlcrack.Site.head(layer, index // 4) for index, layer in zip(range(MODULES), layers)]
    options = {"prompts": "Who wrote the play Hamlet?", "metric": tlcrack.metrics.kl}
    tlcrack.measure(model, heads[0], **options)
    (_, ours), (_, theirs) = (timed(tlcrack.measure, model, sites, **options) for sites in (strengths, heads))
    print(f"{MODULES} modules: {ours:.2f} s; {MODULES} heads of the same blocks: {theirs:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("counts", nargs="*", type=int, default=[1, 8])
    parser.add_argument("--adapter")
    given = parser.parse_args()
    gpt2 = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    for count in given.counts:
        heads_of_gpt2(gpt2, count)
    if given.adapter:
        modules_and_heads(given.adapter)
