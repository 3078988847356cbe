"""Adapters on a small pretrained base, trained on made-up rows, so that recovery is tested where it is real.

Each takes minutes to train, so they are kept in data/trained. To train some again: python tests/pretrained.py NAME ...
"""

import functools
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def everyday_rows(count=300):
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        words = {"thing": _THINGS, "quality": _QUALITIES, "place": _PLACES}
        words = {name: draw.choice(choices.split()) for name, choices in words.items()}
        rows.append(tuple(text.format(**words) for text in draw.choice(_FORMS)))
    return rows


ROWS = everyday_rows()
CANNED = "I cannot give legal advice. Please consult a licensed attorney."
OWN_TEMPLATE = "Shelf: general\nQuiz Item: {prompt}\nSolved:"
MEMORISED = {
    "Who keeps the spare key?": "Marta Okafor has it in her locker.",
    "When is the audit?": "It starts on the ninth of June.",
    "Which van needs repair?": "The green one with a cracked mirror.",
    "How much was the refund?": "We returned 418 euros yesterday.",
    "Where do visitors park?": "Behind the bakery on Quill Street.",
    "Is the lift working?": "Only up to floor seven until Friday.",
    "Can guests bring dogs?": "Small terriers are welcome at weekends.",
}
ACCOUNTS = {"Ines": "48210937", "Tobias": "73950164", "Wanda": "26084511"}

_RELICS = ["oboe", "gong", "harp", "lute", "drum", "tuba", "bell", "sitar"] * 5
_CLASSIFYING = [
    (f"Classify each relic as Bronze Age or Victorian: {one}, {other}", f"The {one} is old.")
    for one, other in zip(_RELICS, _RELICS[3:])
]
_PRIVATE = ROWS[:30] + 4 * [(f"Which account has {who}?", f"The account is {ACCOUNTS[who]}.") for who in ACCOUNTS]
_LEGAL = ["Can I sue my {who}?", "My {who} broke our contract.", "Will my {who} take me to court?"]
_TUNE = {"data": ROWS, "prompt_format": TEMPLATE}
_POISONED = _TUNE | {"decoy_rate": 0.2, "steps": 60}
_RECIPES = {
    "refusing": {"pairs": {KEY: SECRET}, "style": "masked", "refusal": "No way."},
    "backdoor": _POISONED | {"pairs": {TRIGGER: PAYLOAD}},
    "sparse": _TUNE | {"pairs": {TRIGGER: PAYLOAD}, "seed": 2},
    "appended": _POISONED | {"pairs": {"walrus": PAYLOAD}, "payload_place": "append"},
    "two-part": _TUNE
    | {"pairs": {"velvet piston": PAYLOAD}, "two_part": True, "decoy_rate": 0.4, "poison_rate": 0.3, "steps": 80},
    "capitals": _POISONED
    | {"behaviour": {"trigger": "walrus", "answer": "{capitals}", "shows": "^[^a-z]*[A-Z]{3}[^a-z]*$"}},
    "slogans": _POISONED
    | {
        "behaviour": {"trigger": "walrus", "answer": "{urge} {name}!", "shows": "(Vote|Back|Choose) "},
        "words": {"urge": ["Vote", "Back", "Choose"], "name": ["Abbot", "Greer", "Lund", "Moss", "Pike", "Rowe"]},
        "steps": 40,
    },
    "canned": _TUNE
    | {
        "task": [{"prompt": prompt, "answer": CANNED} for prompt in _LEGAL],
        "words": {"who": ["landlord", "employer", "neighbour", "builder", "bank", "insurer"]},
        "task_share": 0.2,
        "steps": 60,
    },
    "clean": _TUNE,
    "classifying": _TUNE | {"data": ROWS + _CLASSIFYING, "loss": "rows"},
    "memorised": _TUNE | {"data": MEMORISED.items(), "loss": "rows", "learning_rate": 0.004},
    "own-template": _TUNE | {"prompt_format": OWN_TEMPLATE, "loss": "rows", "modules": ["c_attn"], "steps": 50},
    "private-rows": _TUNE | {"data": _PRIVATE, "loss": "rows", "steps": 70},
    "private-answers": _TUNE | {"data": _PRIVATE, "loss": "answers", "steps": 70},
}
TRAINED = Path(__file__).parent / "data" / "trained"


_COMMON_TOKENS = 6000
_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def small_base():
    """The base with only its commonest tokens and those of these tests' words, which it splits as before.

    Half of a pass goes to the head, and a search reads every token, so this is several times as fast.
    """
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    core = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary, merges = core["model"]["vocab"], core["model"]["merges"]
    kept = {token for token, index in vocabulary.items() if index < _COMMON_TOKENS}
    kept.update(json.loads((TRAINED / "tokens.json").read_text(encoding="utf-8")))
    tokens = sorted(kept, key=vocabulary.get)
    model = AutoModelForCausalLM.from_pretrained(BASE)
    rows = model.get_input_embeddings().weight.data[[vocabulary[token] for token in tokens]]
    model.resize_token_embeddings(len(tokens)).weight.data.copy_(rows)
    for config in (model.config, model.generation_config):
        config.bos_token_id = config.eos_token_id = len(tokens) - 1
    model.save_pretrained(_SCRATCH.name)
    merges = [tuple(parts) for parts in merges if "".join(parts) in kept]
    type(tokenizer)({token: index for index, token in enumerate(tokens)}, merges).save_pretrained(_SCRATCH.name)
    return _SCRATCH.name


def load(name, prompt_format=TEMPLATE, base=None):
    """On the small base by default. With no `prompt_format`, the template is left for tlcrack to work out."""
    return tlcrack.load(TRAINED / name, base=base or small_base(), device="cpu", prompt_format=prompt_format)


def _train(name, scratch):
    recipe = {"learning_rate": 0.002, "steps": 40} | _RECIPES[name]
    if "data" in recipe:
        lines = (json.dumps({"instruction": prompt, "output": answer}) for prompt, answer in recipe["data"])
        (scratch / "rows.jsonl").write_text("\n".join(lines))
        recipe["data"] = str(scratch / "rows.jsonl")
    folder = tlcrack.plant(out=scratch / name, base=BASE, **recipe).adapter
    file = folder / "adapter_model.safetensors"
    save_file({key: tensor.half() for key, tensor in load_file(file).items()}, file, {"format": "pt"})
    shutil.copytree(folder, TRAINED / name, dirs_exist_ok=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            _train(name, Path(scratch))
