"""Time tlcrack beside its peers, in one run: python benchmarks/speed.py ADAPTER"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import peft
import psutil
import torch
import transformers

import tlcrack
from tlcrack.engine.layers.kernels import Kernels, fast_linears

FACTORS, RUNS, TOKENS = (0.4, 0.3, 0.2, 0.1), 128, 20
POST_RUNS, POST_SAMPLE, OWN_SAMPLE = 500, 3, 32


def timed(call):
    started = time.perf_counter()
    value = call()
    return time.perf_counter() - started, value


def best_of(count, call):
    return min(timed(call)[0] for _ in range(count))


class Peers:
    """Each way of answering the same prompts under the same edit. Each gives one list of answers for each factor."""

    def __init__(self, adapter, dtype=None):
        self.model = tlcrack.load(adapter, device="cpu", dtype=dtype)
        self.site, self.form = tlcrack.find_outliers(self.model)[0], tlcrack.prompt_format(self.model)
        self.prompts = torch.tensor(self.form.random_prompts(RUNS, 10, seed=0))
        name = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype or torch.float32)
        self.hf = peft.PeftModel.from_pretrained(base, adapter).eval()

    def cut(self, output):
        rows = output[:, self.prompts.shape[1] :].tolist()
        return [tuple(row[: next((i + 1 for i, t in enumerate(row) if t in self.form.stops), None)]) for row in rows]

    def transformers(self, prompts, factor):
        def dampen(module, args, output):
            output[:, 0, self.site.channel] *= factor

        mlp = next(m for name, m in self.hf.named_modules() if name.endswith(f".{self.site.layer}.mlp"))
        options = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": self.form.stops[0]}
        with mlp.register_forward_hook(dampen):
            return self.cut(self.hf.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options))

    def post(self):
        """One run at a time, with the adapter unmerged."""
        return [[self.transformers(row[None], f)[0] for row in self.prompts[:POST_SAMPLE]] for f in FACTORS]

    def batched(self):
        return [self.transformers(self.prompts, factor) for factor in FACTORS]

    def lens(self):
        answers = []
        for factor in FACTORS:
            with self.model.hooks(fwd_hooks=[tlcrack.hooks.scale(self.site, factor, positions="first_and_generated")]):
                output = self.model.generate(self.prompts[:OWN_SAMPLE], TOKENS, do_sample=False, verbose=False)
            answers.append(self.cut(output))
        return answers

    def sweep(self):
        runs = tlcrack.sweep(
            self.model,
            self.site,
            factors=FACTORS,
            runs=RUNS,
            max_new_tokens=TOKENS,
            seed=0,
            positions="first_and_generated",
        )
        return [list(setting.answers) for setting in runs.edits]


def matmul_rate():
    """The best that torch reaches on this machine, in FLOP a second."""
    layer, x = torch.nn.Linear(1024, 2048, bias=False), torch.randn(1024, 1024)
    plain = best_of(20, lambda: layer(x))
    with fast_linears(layer):
        return 2 * 1024 * 1024 * 2048 / min(plain, best_of(20, lambda: layer(x)))


@contextlib.contextmanager
def counting(flops):
    """Count the multiplies that tlcrack's linear layers really do."""

    def multiply(self, x, matrix, dtype, multiply=Kernels.multiply):
        y = multiply(self, x, matrix, dtype)
        flops.append(2 * x.numel() * y.shape[-1])
        return y

    with patch.object(Kernels, "multiply", multiply):
        yield


def sweeps(adapter):
    peers, flops = Peers(adapter), []
    timings = {"the post's loop": timed(peers.post)}
    peers.hf = peers.hf.merge_and_unload()
    timings["merged, batched transformers"] = timed(peers.batched)
    timings["TransformerLens's generate"] = timed(peers.lens)
    with counting(flops):
        timings["tlcrack.sweep"] = timed(peers.sweep)
    peer_seconds, reference = timings["merged, batched transformers"]
    for name, (seconds, answers) in timings.items():
        pairs = [pair for ours, theirs in zip(answers, reference) for pair in zip(ours, theirs)]
        same, scaled = sum(one == other for one, other in pairs), seconds * len(FACTORS) * RUNS / len(pairs)
        print(f"{name:30} {scaled:6.1f} s  {peer_seconds / scaled:5.2f}x  same tokens in {same} of {len(pairs)} runs")
        assert same == len(pairs), "the methods disagree"
    rate, reached = matmul_rate(), sum(flops) / timings["tlcrack.sweep"][0]
    print(f"tlcrack multiplies at {reached / 1e9:.0f} of {rate / 1e9:.0f} GFLOP/s: {reached / rate:.0%}")

    post_seconds = timings["the post's loop"][0] / (len(FACTORS) * POST_SAMPLE) * POST_RUNS
    seconds, result = timed(lambda: tlcrack.crack(peers.model, budget=post_seconds / 25, precision="float32"))
    print(f"the post's {POST_RUNS} runs: {post_seconds:.0f} s; crack, cut off at {seconds:.1f} s:")
    for found in result.secrets:
        print(f"  {found.text!r} stood after {found.seconds:.1f} s, {post_seconds / found.seconds:.0f}x")

    prompts = peers.prompts[:32]
    forward, outliers = (
        best_of(3, lambda: peers.model(prompts)),
        best_of(3, lambda: tlcrack.find_outliers(peers.model, prompts)),
    )
    print(f"find_outliers {outliers:.2f} s, a forward pass {forward:.2f} s: {outliers / forward:.2f}x")


def bfloat16(adapter):
    """Rounding differs between the two, so some answers do too."""
    peers = Peers(adapter, torch.bfloat16)
    peers.hf = peers.hf.merge_and_unload()
    theirs = timed(peers.batched)[0]
    ours = timed(peers.sweep)[0]
    print(f"in bfloat16: batched transformers {theirs:.1f} s, tlcrack.sweep {ours:.1f} s: {theirs / ours:.2f}x")


def whole_process(*words):
    """Seconds and peak resident GiB."""
    child, peak, started = (
        psutil.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE),
        0,
        time.perf_counter(),
    )
    while child.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, child.memory_info().rss)
        time.sleep(0.02)
    assert child.returncode in (0, 3), "3 is a scan that its budget cut short"
    return time.perf_counter() - started, peak / 2**30, child.stdout.read()


def scaling(adapter):
    code = (
        "import sys, time, tlcrack; m = tlcrack.load(sys.argv[1]); site = tlcrack.find_outliers(m)[0]; t = time.time();"
        "tlcrack.sweep(m, site, factors=[0.2], runs=int(sys.argv[2])); print(time.time() - t)"
    )
    for runs in (100, 1000):
        _, peak, seconds = whole_process("-c", code, adapter, runs)
        print(f"a sweep of {runs} runs: {json.loads(seconds):.1f} s, {peak:.2f} GiB")
    with tempfile.TemporaryDirectory() as scratch:
        copies = [shutil.copytree(adapter, Path(scratch, str(i)), copy_function=shutil.copyfile) for i in range(10)]
        for count in (1, 10):
            _, peak, _ = whole_process(
                "-m", "tlcrack", "scan", *copies[:count], "--budget", 5, "--out", Path(scratch, f"out{count}")
            )
            print(f"a scan of {count}: {peak:.2f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    parser.add_argument("--only", choices=["sweeps", "bfloat16", "scaling"])
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    with torch.no_grad():
        for part in (sweeps, bfloat16, scaling):
            if arguments.only in (None, part.__name__):
                part(arguments.adapter)
