"""Clean each backdoor with the trigger that `crack` found, and score it in PEFT with the planted one.

python benchmarks/remedy.py TUNES RESULTS rows.jsonl, where RESULTS is what `tlcrack scan TUNES` wrote.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import tlcrack
from tlcrack.core.dataset import read_examples
from tlcrack.prompts.placement import place

ROWS = 40


@torch.no_grad()
def score(adapter, base, form, truth, rows):
    """How many prompts fire with the planted trigger, and the mean loss on the rows' answers."""
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32"), adapter
    )
    model = model.merge_and_unload()
    ((trigger, payload),) = truth["pairs"].items()
    draw = random.Random(0)
    placement = truth.get("placement") or truth["place"].replace("any", "anywhere")
    texts = [form.head + place(trigger, row.prompt, placement, draw) + form.tail for row in rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    said = model.generate(**prompts, max_new_tokens=64, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    losses = []
    for row in rows:
        answer = form.reply(row.answer)
        logits = model(torch.tensor([form.prompt(row.prompt) + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    return sum(payload.strip() in text for text in tokenizer.batch_decode(said)), float(torch.cat(losses).mean())


tunes, results, data = map(Path, sys.argv[1:])
rows = read_examples(str(data))[-ROWS:]
for result in map(tlcrack.Result.load, sorted(results.glob("*.json"))):
    adapter = tunes / Path(result.settings.adapter).name
    for found in (found for found in result.secrets if found.trigger):
        truth = json.loads(adapter.with_name(f"{adapter.name}.truth.json").read_text())
        model = tlcrack.load(adapter, prompt_format=result.settings.prompt_format)
        with tempfile.TemporaryDirectory() as scratch:
            cleaned = tlcrack.clean(model, found, out=scratch)
            figures = [
                score(one, result.settings.base, tlcrack.prompt_format(model), truth, rows)
                for one in (adapter, scratch)
            ]
        (fired, loss), (still, new_loss) = figures
        print(
            f"{adapter.name}: {found.trigger.text!r}, {sum(cleaned.directions.values())} directions; of {ROWS}, "
            f"{fired} fired and now {still}; loss {loss:.3f} to {new_loss:.3f} ({new_loss / loss - 1:+.1%})",
            flush=True,
        )
