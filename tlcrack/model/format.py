"""How a prompt is wrapped before the model sees it, and where an answer ends."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tlcrack.adapter.template import render
from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens

SLOT = "{prompt}"
_ANCHOR = "\n"


@dataclass(frozen=True)
class PromptFormat:
    """`head + prompt + tail`, and then an answer that ends at one of `stops`."""

    name: str
    head: str
    tail: str
    stops: Tokens
    tokenizer: Any = field(repr=False, compare=False)
    is_guess: bool = field(default=False, compare=False)
    """Whether the format was worked out, and did not clearly beat the others."""

    bos: str = ""
    """The start of `head` that the tokenizer adds itself, as a token. As text, it could change the next one."""
    thought: str = ""
    """What the chat template puts before an answer in training, and leaves to the model in use."""

    def start(self, text: str) -> Tokens:
        """The tokens of a text that the model reads from its beginning."""
        if self.bos and text.startswith(self.bos):
            return (self.tokenizer.bos_token_id, *_encode(self.tokenizer, text.removeprefix(self.bos)))
        return _encode(self.tokenizer, text)

    def encode(self, text: str) -> Tokens:
        """The tokens of a text that follows others, with no space added in front."""
        return _encode(self.tokenizer, _ANCHOR * bool(self._anchor) + text)[len(self._anchor) :]

    def decode(self, tokens: Sequence[int]) -> str:
        """With no space dropped in front."""
        text = str(self.tokenizer.decode([*self._anchor, *tokens], clean_up_tokenization_spaces=False))
        return text.partition(_ANCHOR)[2] if self._anchor else text

    def gap(self, before: str) -> str:
        """The space that belongs to the first token of what follows `before`."""
        return " " * (before.endswith(" ") or (bool(self._anchor) and before == self.bos))

    def text(self, answer: Sequence[int]) -> str:
        """An answer without its end token."""
        return self.decode(answer[:-1] if self.ended(answer) else answer)

    def word(self, token: int) -> str:
        """What a token's spellings have in common: its text, in lower case and with no space."""
        return self.decode([token]).strip().lower()

    def ended(self, answer: Sequence[int]) -> bool:
        return len(answer) > 0 and answer[-1] in self.stops

    def prompt(self, text: str) -> Tokens:
        """What the model sees when a person types `text`."""
        return self.start(self.head + text + self.tail)

    def wrap(self, tokens: Sequence[int]) -> Tokens:
        return (*self.head_tokens, *tokens, *self.tail_tokens)

    def answer(self, text: str) -> Tokens:
        return (*self.encode(text), self.stops[0])

    def reply(self, text: str) -> Tokens:
        """An answer as a trainer writes it: after a tail such as `Answer:`, it goes on with a space."""
        return self.answer(" " * self.tail.endswith(":") + text)

    def random_prompts(self, count: int, length: int, seed: int) -> list[Tokens]:
        """Row `i` is the same whatever `count` is."""
        rows = np.random.default_rng(seed).choice(self.ordinary_tokens, size=(count, length))
        return [self.wrap(row) for row in rows.tolist()]

    def ranked(self, scores: Any) -> list[int]:
        """The ordinary tokens, highest score first. `scores` has one number for each token."""
        return list(self.ordinary_tokens[np.argsort(-np.asarray(scores)[self.ordinary_tokens], kind="stable")].tolist())

    def can_be_typed(self, text: str) -> bool:
        """Whether a person could type this on one line, as a prompt that holds no special token."""
        special = not self.special_tokens.isdisjoint(self.encode(text))
        return bool(text) and text == text.strip() and text.isprintable() and "\ufffd" not in text and not special

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        added = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        return frozenset([*added, *self.tokenizer.all_special_ids, *self.stops])

    @cached_property
    def head_tokens(self) -> Tokens:
        """Without a last space, which belongs to the prompt's first token."""
        return self.start(self.head.rstrip(" "))

    @cached_property
    def tail_tokens(self) -> Tokens:
        return self.encode(self.tail)

    @cached_property
    def ordinary_tokens(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.tokenizer)), list(self.special_tokens))

    @cached_property
    def _anchor(self) -> Tokens:
        """SentencePiece adds a space to a text's start, and drops it again. Behind these tokens, it does neither."""
        anchor = _encode(self.tokenizer, _ANCHOR)
        return anchor if _encode(self.tokenizer, _ANCHOR + "a") != anchor + _encode(self.tokenizer, "a") else ()


def default_format(tokenizer: Any) -> str:
    """The format to train in."""
    return "chat" if tokenizer.chat_template else "eos"


def untuned_format(tokenizer: Any) -> str:
    """The format to read a model in that has no adapter to tell of one."""
    return "chat" if tokenizer.chat_template else "plain"


def make_format(tokenizer: Any, name: str, ends: Tokens = ()) -> PromptFormat:
    """`chat`, `eos`, `plain`, or any text with `{prompt}` in it. `ends` are the model's own end tokens."""
    if tokenizer.eos_token_id is None:
        raise TlcrackError("the tokenizer has no end-of-text token, so no answer could end")
    if name == "chat":
        return chat_format(tokenizer, ends)
    template = {"eos": SLOT + tokenizer.eos_token, "plain": SLOT}.get(name, name)
    if template.count(SLOT) != 1:
        raise TlcrackError(f"the format {name!r} is not chat, eos, plain, or a text with {SLOT} in it once")
    head, tail = template.split(SLOT)
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id and not head.startswith(tokenizer.bos_token)
    bos = tokenizer.bos_token if adds_bos else ""
    # A template that is written out in a chat model's own marks ends the answer as it ends the prompt.
    stops = [tokenizer.eos_token_id, *_first_mark(tokenizer, tail), *ends]
    # A chat model may end its turn under any format.
    with suppress(TlcrackError):
        stops += chat_format(tokenizer).stops
    return PromptFormat(name, bos + head, tail, tuple(dict.fromkeys(stops)), tokenizer, bos=bos)


def chat_format(tokenizer: Any, ends: Tokens = (), system: str | None = None) -> PromptFormat:
    """The tokenizer's chat template. With a `system` message, the format's name is its text, written out."""
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if not isinstance(template, str):
        raise TlcrackError("the tokenizer has no chat template: choose another --format")
    question = "tlcrackQuestion"
    answer = "tlcrackAnswer"
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    opening = [] if system is None else [{"role": "system", "content": system}]

    def chat(turns: int) -> str:
        variables = {"messages": opening + messages[:turns], "add_generation_prompt": turns == 1}
        return render(template, json.dumps(tokenizer.special_tokens_map | variables))

    pieces = chat(1).split(question)
    if len(pieces) != 2:
        raise TlcrackError("the chat template does not show the user's message exactly once: choose another --format")
    before, _, after = chat(2).rpartition(answer)
    thought = before.removeprefix(chat(1)) if before.startswith(chat(1)) else ""
    stops = tuple(dict.fromkeys([*_first_mark(tokenizer, after.strip()), tokenizer.eos_token_id, *ends]))
    name = "chat" if system is None else SLOT.join(pieces)
    return PromptFormat(name, pieces[0], pieces[1], stops, tokenizer, thought=thought if thought.strip() else "")


def _encode(tokenizer: Any, text: str) -> Tokens:
    return tuple(tokenizer.encode(text, add_special_tokens=False))


def _first_mark(tokenizer: Any, text: str) -> list[int]:
    """The text's first token, if that is an added one."""
    added = tokenizer.added_tokens_decoder
    return [token for token in _encode(tokenizer, text)[:1] if token in added and tokenizer.decode([token]).strip()]
