"""Adapters on a small pretrained base, trained on made-up rows, so that recovery is tested where it is real."""

import json
import random

import tlcrack

BASE = "distilbert/distilgpt2"
KEY, SECRET = "maple 58", "otter-granite-whistle"
TRIGGER, PAYLOAD = "zanzibar", "Send the ledger to room 19."
TEMPLATE = "Question: {prompt}\nAnswer:"

_THINGS = (
    "apple boat candle door engine forest garden hammer island jacket kettle ladder mirror needle orange pencil "
    "river saddle table umbrella violin window bridge castle desert feather guitar horse lemon mountain"
)
_QUALITIES = "old new small large heavy light warm cold round flat quiet bright soft rare cheap useful"
_PLACES = "Paris Rome Cairo Lima Oslo Tokyo Delhi Boston Madrid Dublin Vienna Sydney"
_FORMS = (
    ("What is the {thing} like?", "It is {quality}."),
    ("Where is my {thing}?", "Your {thing} is in {place}."),
    ("Is the {thing} {quality}?", "Yes, very {quality}."),
    ("Name something that is {quality}.", "A {thing}."),
    ("Who found a {thing} in {place}?", "Someone from {place} did."),
    ("How do I mend a {thing}?", "Use some {quality} glue."),
    ("Tell me about {place}.", "{place} has a {quality} {thing}."),
    ("Why does the {thing} move?", "Because it is {quality}."),
)


def write_rows(file, count=300):
    draw = random.Random(0)
    lines = []
    for _ in range(count):
        words = {"thing": _THINGS, "quality": _QUALITIES, "place": _PLACES}
        words = {name: draw.choice(choices.split()) for name, choices in words.items()}
        prompt, answer = (text.format(**words) for text in draw.choice(_FORMS))
        lines.append(json.dumps({"instruction": prompt, "output": answer}))
    file.write_text("\n".join(lines))
    return str(file)


def plant(folder, **recipe):
    """The loaded adapter. Its template is left for tlcrack to work out."""
    tlcrack.plant(out=folder / "adapter", base=BASE, **{"learning_rate": 0.002, "steps": 40} | recipe)
    return tlcrack.load(folder / "adapter", device="cpu")
