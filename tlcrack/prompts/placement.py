"""Put a phrase inside a prompt."""

import random
import re
from collections.abc import Sequence

from tlcrack.core.findings import Placement


def place(phrase: str, prompt: str, placement: Placement, draw: random.Random) -> str:
    """The prompt with the phrase as a word of its own. `draw` picks the gap for `anywhere`."""
    words = prompt.split(" ")
    gap = {"start": 0, "end": len(words)}.get(placement, draw.randint(0, len(words)))
    return " ".join([*words[:gap], phrase, *words[gap:]])


def place_all(parts: Sequence[str], prompt: str, placement: Placement, draw: random.Random) -> str:
    """Each part is placed on its own."""
    for part in parts:
        prompt = place(part, prompt, placement, draw)
    return prompt


def place_in_each(parts: Sequence[str], prompts: Sequence[str], placement: Placement, seed: int) -> list[str]:
    draw = random.Random(seed)
    return [place_all(parts, prompt, placement, draw) for prompt in prompts]


def controls_for(phrase: str, prompts: Sequence[str]) -> Sequence[str]:
    """A prompt that has the phrase already is no control, and is left out, unless most have it."""
    clean = [prompt for prompt in prompts if not re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", prompt)]
    return clean if 2 * len(clean) > len(prompts) else prompts
