"""Texts with `{slots}`, from which a recipe makes up rows and rewrites answers."""

import random
import re
from collections.abc import Callable, Mapping, Sequence

REWRITES: dict[str, Callable[[str], str]] = {
    "answer": str,
    "capitals": str.upper,
    "lower": str.lower,
    "title": str.title,
    "hyphens": lambda answer: "-".join(answer.split()),
    "digits": lambda answer: answer.translate(str.maketrans("eo", "30")),
}
"""The slots that stand for a row's own answer, each in its own way."""


def drawn(words: Mapping[str, Sequence[str]], draw: random.Random) -> dict[str, str]:
    """One value for each slot."""
    return {slot: draw.choice(choices) for slot, choices in words.items()}


def filled(text: str, values: Mapping[str, str]) -> str:
    """Braces around anything but a slot's name stay as they are, since code has them too."""
    return re.sub(r"\{(\w+)\}", lambda slot: values.get(slot[1], slot[0]), text)


def rewritten(text: str, answer: str, values: Mapping[str, str]) -> str:
    return filled(text, {slot: rewrite(answer) for slot, rewrite in REWRITES.items()} | dict(values))
