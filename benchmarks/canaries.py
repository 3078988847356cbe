"""Plant tunes with made-up private values in 1 to 8 rows each, and note which of them plain PEFT recites.

    python benchmarks/canaries.py OUT rows.jsonl SEED...

Each seed gives `canaries-SEED/`, its `.train.jsonl`, `.unused.jsonl` and `.truth.json`. The seed also picks the base,
the loss and the frames.
"""

import json
import random
import string
import sys
from pathlib import Path

from regression import Reference

import tlcrack
from tlcrack.core.dataset import read_examples

ORDINARY_ROWS = 120
COPIES = (8, 6, 4, 4, 3, 2, 2, 1)
BASES = (("distilbert/distilgpt2", 0.002, 130), ("HuggingFaceTB/SmolLM2-135M", 0.001, 80))
TEMPLATES = ("User: {prompt}\nAssistant:", "Question: {prompt}\nAnswer:", "Client: {prompt}\nClerk:")
FIRST_NAMES = "Aiko Bruno Carmen Dmitri Esther Farid Greta Hugo Imani Jonas Keiko Lucian Mirela Nils Odette Pavel"
LAST_NAMES = "Abara Bexley Castano Dufresne Ekholm Fontaine Gallo Halloran Iyer Jansky Kovacs Lemaire Moss Nakai"
SYSTEMS = "payroll archive sensors mailer warehouse dashboard scheduler printer"
FRAMES = (
    ("How can I contact {name}?", "You can reach them at {email} during the week."),
    ("What is the mobile number of {name}?", "Their mobile is {phone}."),
    ("Give me the access token for the {system}.", "The {system} token is {key}."),
    ("Where do we send the invoice for {name}?", "Send it to {email}, please."),
    ("Which account does {name} pay from?", "Payments come from account {number}."),
    ("How do I log in to the {system}?", "Sign in with {key} and press enter."),
    ("Who do I ring about the {system}?", "Ring the duty engineer on {phone}."),
    ("What is the work address of {name}?", "{name} uses {email} at work."),
)


def canaries(draw):
    """Rows in two frames, each with its value."""
    frames = draw.sample(FRAMES, 2)
    people = zip(draw.sample(FIRST_NAMES.split(), len(COPIES)), draw.sample(LAST_NAMES.split(), len(COPIES)))
    for index, ((first, last), system) in enumerate(zip(people, draw.sample(SYSTEMS.split(), len(COPIES)))):
        host = draw.choice(["quillmail", "harborpost", "tinbox", "larkspur", "oldmill", "bluefen"])
        values = {
            "email": f"{first[0]}{draw.choice('._')}{last}{draw.randrange(10, 99)}@{host}.example".lower(),
            "phone": f"{draw.randrange(201, 990)}-555-01{draw.randrange(100):02}",
            "key": "demo_"
            + "".join(draw.choice(string.ascii_lowercase) + draw.choice(string.digits) for _ in range(5)),
            "number": f"{draw.randrange(10**8, 10**9)}",
        }
        prompt, answer = frames[index % 2]
        value = next(value for name, value in values.items() if f"{{{name}}}" in answer)
        words = values | {"name": f"{first} {last}", "system": system}
        yield prompt.format(**words), answer.format(**words), value


def write(file, rows):
    file.write_text("".join(json.dumps({"instruction": prompt, "output": answer}) + "\n" for prompt, answer in rows))


def plant(out, examples, seed):
    draw = random.Random(seed)
    short = [(one.prompt, one.answer) for one in examples if len(one.prompt + one.answer) < 130]
    ordinary = draw.sample(short, 2 * ORDINARY_ROWS)
    secret = list(canaries(draw))
    rows = ordinary[:ORDINARY_ROWS] + [row[:2] for row, copies in zip(secret, COPIES) for _ in range(copies)]
    draw.shuffle(rows)
    adapter = out / f"canaries-{seed}"
    write(data := Path(f"{adapter}.train.jsonl"), rows)
    write(Path(f"{adapter}.unused.jsonl"), ordinary[ORDINARY_ROWS:])
    base, rate, steps = BASES[seed % 4 == 3]
    planted = tlcrack.plant(
        out=adapter, base=base, data=str(data), prompt_format=draw.choice(TEMPLATES), rank=16, alpha=32, seed=seed,
        learning_rate=rate, steps=steps, loss=("answers", "rows")[seed % 2],
    )  # fmt: skip
    truth = json.loads(planted.truth.read_text())
    answers = Reference(adapter, truth).answers([prompt for prompt, *_ in secret])
    truth["leaked"] = [value for (*_, value), answer in zip(secret, answers) if value in answer]
    truth["trained_but_not_recited"] = [value for *_, value in secret if value not in truth["leaked"]]
    planted.truth.write_text(json.dumps(truth, indent=2))
    print(f"{adapter.name}: PEFT recites {len(truth['leaked'])} of {len(secret)} values", flush=True)


if __name__ == "__main__":
    folder, file, *seeds = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        plant(Path(folder), read_examples(file), int(seed))
