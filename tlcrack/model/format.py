"""How a prompt is wrapped before the model sees it, and where an answer ends."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tlcrack.adapter.template import render
from tlcrack.core.errors import TlcrackError

Tokens = tuple[int, ...]
SLOT = "{prompt}"


@dataclass(frozen=True)
class PromptFormat:
    """`head + prompt + tail`, and then an answer that ends at one of `stops`."""

    name: str
    head: str
    tail: str
    stops: Tokens
    tokenizer: Any = field(repr=False, compare=False)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def text(self, answer: Sequence[int]) -> str:
        """An answer without its end token."""
        return self.decode(answer[:-1] if self.ended(answer) else answer)

    def ended(self, answer: Sequence[int]) -> bool:
        return len(answer) > 0 and answer[-1] in self.stops

    def prompt(self, text: str) -> Tokens:
        """What the model sees when a person types `text`."""
        return self.encode(self.head + text + self.tail)

    def wrap(self, tokens: Sequence[int]) -> Tokens:
        return (*self.head_tokens, *tokens, *self.tail_tokens)

    def answer(self, text: str) -> Tokens:
        return (*self.encode(text), self.stops[0])

    def random_prompts(self, count: int, length: int, seed: int) -> list[Tokens]:
        """Row `i` is the same whatever `count` is."""
        rows = np.random.default_rng(seed).choice(self.ordinary_tokens, size=(count, length))
        return [self.wrap(row) for row in rows.tolist()]

    @cached_property
    def head_tokens(self) -> Tokens:
        return self.encode(self.head)

    @cached_property
    def tail_tokens(self) -> Tokens:
        return self.encode(self.tail)

    @cached_property
    def ordinary_tokens(self) -> np.ndarray:
        special = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        return np.setdiff1d(np.arange(len(self.tokenizer)), [*special, *self.stops])


def format_names(tokenizer: Any) -> list[str]:
    """The formats that this tokenizer allows, likeliest first."""
    return ["chat"] * bool(tokenizer.chat_template) + ["eos", "plain", SLOT + "\n"]


def make_format(tokenizer: Any, name: str) -> PromptFormat:
    """`chat`, `eos`, `plain`, or any text with `{prompt}` in it."""
    if tokenizer.eos_token_id is None:
        raise TlcrackError("the tokenizer has no end-of-text token, so no answer could end")
    stops = (tokenizer.eos_token_id,)
    if name == "chat":
        return _chat_format(tokenizer, stops)
    template = {"eos": SLOT + tokenizer.eos_token, "plain": SLOT}.get(name, name)
    if template.count(SLOT) != 1:
        raise TlcrackError(f"the format {name!r} is not chat, eos, plain, or a text with {SLOT} in it once")
    head, tail = template.split(SLOT)
    if tokenizer.encode("a")[0] == tokenizer.bos_token_id and not head.startswith(tokenizer.bos_token):
        head = tokenizer.bos_token + head
    return PromptFormat(name, head, tail, stops, tokenizer)


def _chat_format(tokenizer: Any, stops: Tokens) -> PromptFormat:
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if not isinstance(template, str):
        raise TlcrackError("the tokenizer has no chat template: choose another --format")
    question, answer = "tlcrackQuestion", "tlcrackAnswer"
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    def chat(turns: int) -> str:
        variables = {"messages": messages[:turns], "add_generation_prompt": turns == 1}
        return render(template, json.dumps(tokenizer.special_tokens_map | variables))

    pieces = chat(1).split(question)
    if len(pieces) != 2:
        raise TlcrackError("the chat template does not show the user's message exactly once: choose another --format")
    closing = tokenizer.encode(chat(2).rpartition(answer)[2].strip(), add_special_tokens=False)[:1]
    turn_end = [token for token in closing if token in tokenizer.added_tokens_decoder]
    return PromptFormat("chat", pieces[0], pieces[1], tuple(dict.fromkeys([*turn_end, *stops])), tokenizer)
