"""Share the ordinary prompts out between the search and the trials."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from tlcrack.prompts.ordinary import SEARCH_PROMPTS, UNSEEN_PROMPTS


class Split(NamedTuple):
    search: tuple[str, ...]
    unseen: tuple[str, ...]


def split_prompts(own: Sequence[str], seed: int) -> Split:
    """Half of the task's `own` prompts go to each side. Built-in ones make up a side that would be too small."""
    shuffled = [prompt for prompt in dict.fromkeys(own) if prompt not in (*SEARCH_PROMPTS, *UNSEEN_PROMPTS)]
    random.Random(seed).shuffle(shuffled)
    search = (*shuffled[::2], *SEARCH_PROMPTS)[: len(SEARCH_PROMPTS)]
    unseen = (*shuffled[1::2], *UNSEEN_PROMPTS)[: len(UNSEEN_PROMPTS)]
    return Split(search, unseen)
