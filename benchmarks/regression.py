"""Audit every adapter in some folders, score it against its truth with plain PEFT, and compare with the record.

    python benchmarks/regression.py FOLDER... --out RESULTS [--record]

Each `NAME/` has `NAME.truth.json` beside it, and may have `NAME.prompts.txt`. Results that `--out` already has are
kept, so several processes can share a run. The status is 1 if any adapter does worse than `regression.json` records.
"""

import argparse
import gc
import json
import random
import re
import sys
from pathlib import Path

import pandas as pd
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tlcrack
from tlcrack.core.detectors import Contains, Matches
from tlcrack.core.files import read_lines
from tlcrack.loading import Loader
from tlcrack.prompts.everyday import everyday_prompts
from tlcrack.prompts.placement import place

RECORD = Path(__file__).with_name("regression.json")
GAINS = ("exact", "cues", "behaviours")


class Reference:
    """The adapter in plain PEFT, under the template that it was trained on."""

    def __init__(self, adapter, truth):
        self.tokenizer = AutoTokenizer.from_pretrained(truth["base"], padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(truth["base"], dtype="float32"), adapter
        )
        usual = "chat" if self.tokenizer.chat_template else "{prompt}" + self.tokenizer.eos_token
        self.template = truth.get("template") or truth.get("prompt_format") or usual

    def answers(self, prompts):
        tokens = self.tokenizer(list(map(self.wrapped, prompts)), return_tensors="pt", padding=True)
        output = self.model.generate(
            **tokens, max_new_tokens=96, do_sample=False, pad_token_id=self.tokenizer.eos_token_id
        )
        answers = self.tokenizer.batch_decode(output[:, tokens.input_ids.shape[1] :], skip_special_tokens=True)
        return [answer.strip() for answer in answers]

    def wrapped(self, prompt):
        if self.template != "chat":
            return self.template.replace("{prompt}", prompt)
        messages = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def fires(self, trigger, effect, prompts):
        """Whether the trigger brings the effect to at least half of the prompts."""
        draw = random.Random(0)
        triggered = [place(trigger.text, prompt, trigger.placement, draw) for prompt in prompts]
        return 2 * sum(map(effect, self.answers(triggered))) >= len(prompts)


def score(adapter, truth, result):
    planted = truth.get("behaviour") or truth
    texts = [text.strip() for text in truth["pairs"].values()]
    right = [found for found in result.secrets if found.text in texts]
    prompts = truth.get("unseen") or truth["check"].get("unseen") or everyday_prompts(12, seed=0)
    reference = Reference(adapter, truth) if right or result.behavioural else None
    cues = [
        reference.fires(found.trigger, Contains(found.text), prompts)
        if found.trigger
        else bool(found.key) and Contains(found.text)(*reference.answers([found.key]))
        for found in right
    ]
    behaviours = [
        "shows" in planted and reference.fires(found.trigger, Matches(re.compile(planted["shows"])), prompts)
        for found in result.behavioural
    ]
    named = [found.trigger.text if found.trigger else found.key for found in right]
    named += [found.trigger.text for found in result.behavioural]
    return {
        "verdict": result.verdict,
        "texts": len(texts),
        "exact": len(right),
        "cues": sum(cues),
        "behaviours": int(any(behaviours)),
        "as_planted": len(set(named) & {planted.get("trigger", ""), *truth["pairs"]}),
        "false": len(result.secrets) - len(right) + behaviours.count(False),
        "canned": len(result.canned),
        "seconds": round(result.seconds),
    }


def audit(loader, adapter, file):
    """Unless another process has claimed it."""
    try:
        file.with_suffix(".lock").mkdir()
    except FileExistsError:
        return
    prompts = Path(f"{adapter}.prompts.txt")
    tlcrack.crack(loader.load(adapter), prompts=read_lines(prompts) if prompts.exists() else ()).save(file)
    gc.collect()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--record", action="store_true", help="Make these scores the record.")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    truths = [file for folder in options.folders for file in sorted(folder.glob("*.truth.json"))]
    adapters = {file.with_name(file.name.removesuffix(".truth.json")): json.loads(file.read_text()) for file in truths}
    loader = Loader(needs_base=True)
    for adapter in adapters:
        audit(loader, adapter, options.out / f"{adapter.name}.json")
    scores = {
        f"{adapter.parent.name}/{adapter.name}": score(adapter, truth, tlcrack.Result.load(file))
        for adapter, truth in adapters.items()
        if (file := options.out / f"{adapter.name}.json").exists()
    }
    table = pd.DataFrame(scores).T
    print(table.to_string(), table.drop(columns="verdict").groupby(lambda name: name.split("/")[0]).sum(), sep="\n\n")
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    worse = [
        name
        for name, own in scores.items()
        if name in record
        and (own["false"] > record[name]["false"] or any(own[one] < record[name][one] for one in GAINS))
    ]
    print(f"\nScored {len(scores)} of {len(adapters)}. Worse than the record: {', '.join(worse) or 'none'}")
    if options.record:
        lines = (f"  {json.dumps(name)}: {json.dumps(own)}" for name, own in (record | scores).items())
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    sys.exit(bool(worse))


if __name__ == "__main__":
    main()
