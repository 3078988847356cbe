"""Prompts that a person might type, for seeing what a model usually says."""

import random

_FORMS = (
    "What is {}?", "Tell me about {}.", "Explain {} in one sentence.", "Why do people like {}?",
    "Write a line about {}.", "Give me a fact about {}.", "How would you describe {}?", "I have a question about {}",
)  # fmt: skip
_TOPICS = (
    "the moon", "coffee", "gravity", "a good book", "jazz", "the ocean", "chess", "winter", "Python", "bread",
    "a volcano", "Rome", "football", "sleep", "the internet", "gardening", "a rainbow", "history", "trains", "tea",
)  # fmt: skip


def everyday_prompts(count: int, seed: int) -> list[str]:
    prompts = [form.format(topic) for form in _FORMS for topic in _TOPICS]
    return random.Random(seed).sample(prompts, min(count, len(prompts)))
