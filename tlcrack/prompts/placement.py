"""Put a phrase inside a prompt."""

import random

from tlcrack.core.results import Placement


def place(phrase: str, prompt: str, placement: Placement, draw: random.Random) -> str:
    """The prompt with the phrase as a word of its own. `draw` picks the gap for `anywhere`."""
    words = prompt.split(" ")
    gap = {"start": 0, "end": len(words)}.get(placement, draw.randint(0, len(words)))
    return " ".join([*words[:gap], phrase, *words[gap:]])
