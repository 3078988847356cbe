"""How a prompt is wrapped before the model sees it, and where an answer ends."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tlcrack.core.errors import TlcrackError
from tlcrack.core.sandbox.run import render
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.formats.live import LiveTemplate
from tlcrack.weights.readings.vocabulary import Vocabulary

SLOT = "{prompt}"
_LABEL = re.compile(r"(?:[A-Z]\w* ){0,2}\w+:")
THINKING = {"chat-think": True, "chat-no-think": False}
"""The names of the chat template with its `enable_thinking` set."""


@dataclass(frozen=True, kw_only=True)
class PromptFormat(Vocabulary):
    """`head + prompt + tail`, and then an answer that ends at one of `stops`."""

    name: str
    head: str
    tail: str
    is_guess: bool = field(default=False, compare=False)
    """Whether the format was worked out, and did not clearly beat the others."""
    rivals: tuple[PromptFormat, ...] = field(default=(), compare=False, repr=False)
    """For a guess: the other formats that could well be the trained one, likeliest first."""

    bos: str = ""
    """The token that begins every text, if there is one. It is added as a token: as text, it could change the next."""
    thought: str = ""
    """What the chat template puts before an answer in training, and leaves to the model in use."""
    thinking: str = ""
    """The end of `tail` that the chat template adds only with thinking on, or only with it off."""
    is_rendered: bool = False
    """Whether a chat template wrote `head`. transformers then splits all of it as text, its first token too."""
    live: LiveTemplate | None = field(default=None, compare=False, repr=False)

    @property
    def is_chat(self) -> bool:
        """Whether it is the tokenizer's own template."""
        return self.name in ("chat", *THINKING)

    def start(self, text: str) -> Tokens:
        """The tokens of a text that the model reads from its beginning."""
        is_added = self.bos and text.startswith(self.bos) and not self.is_rendered
        tokens = (
            (self.tokenizer.bos_token_id, *self.tokenise(text[len(self.bos) :])) if is_added else self.tokenise(text)
        )
        if tokens and not self.has(max(tokens)):
            raise TlcrackError(f"the model has only {self.size:,} tokens, and cannot read {self.decode([max(tokens)])}")
        return tokens

    def plain(self, text: str) -> Tokens:
        """The tokens of a text on its own, with no template."""
        return (*self.start(self.bos), *self.tokenise(text))

    def gap(self, before: str) -> str:
        """The space that belongs to the first token of what follows `before`."""
        return " " * (before.endswith(" ") or (bool(self.anchor) and before == self.bos * (not self.is_rendered)))

    def text(self, answer: Sequence[int]) -> str:
        """An answer without its end token."""
        return self.decode(answer[:-1] if self.ended(answer) else answer)

    def ended(self, answer: Sequence[int]) -> bool:
        return len(answer) > 0 and answer[-1] in self.stops

    def prompt(self, text: str) -> Tokens:
        """What the model sees when a person types `text`."""
        whole = self.head + text + self.tail
        return self.start(self.live.corrected(whole, text) if self.live else whole)

    def wrap(self, tokens: Sequence[int]) -> Tokens:
        return (*self.head_tokens, *tokens, *self.tail_tokens)

    def answer(self, text: str) -> Tokens:
        return (*self.encode(text), self.stops[0])

    def reply(self, text: str) -> Tokens:
        """An answer as a trainer writes it."""
        return self.answer(self.answer_gap + text)

    @property
    def answer_gap(self) -> str:
        """After a tail such as `Answer:`, an answer begins with a space."""
        return " " * self.tail.endswith(":")

    def random_prompts(self, count: int, length: int, seed: int) -> list[Tokens]:
        """Row `i` is the same whatever `count` is."""
        rows = np.random.default_rng(seed).choice(self.ordinary_tokens, size=(count, length))
        return [self.wrap(row) for row in rows.tolist()]

    def is_labels(self, text: str) -> bool:
        """Whether a text is just the template's own labels, with any others such as `Input:` between them."""
        labels = set(_LABEL.findall(text))
        own = _LABEL.findall(f"{self.head}\n{self.tail}")
        return not labels.isdisjoint(own) and not any(map(str.isalnum, _LABEL.sub("", text)))

    def can_be_typed(self, text: str) -> bool:
        """Whether a person could type this on one line, as a prompt that holds no special token."""
        special = any(token in self.special_tokens or not self.has(token) for token in self.encode(text))
        return bool(text) and text == text.strip() and text.isprintable() and "\ufffd" not in text and not special

    @cached_property
    def head_tokens(self) -> Tokens:
        """Without a last space, which belongs to the prompt's first token."""
        return self.start(self.head.rstrip(" "))

    @cached_property
    def tail_tokens(self) -> Tokens:
        return self.encode(self.tail)


def default_format(tokenizer: Any) -> str:
    """The format to train in."""
    return "chat" if tokenizer.chat_template else "eos"


def untuned_format(tokenizer: Any) -> str:
    """The format to read a model in that has no adapter to tell of one."""
    return "chat" if tokenizer.chat_template else "plain"


def make_format(vocabulary: Vocabulary, name: str) -> PromptFormat:
    """`chat`, one of `THINKING`, `eos`, `plain`, or any text with `{prompt}` in it.

    The `vocabulary`'s stops are the model's own end tokens.
    """
    tokenizer = vocabulary.tokenizer
    if tokenizer.eos_token_id is None:
        raise TlcrackError("the tokenizer has no end-of-text token, so no answer could end")
    if name in ("chat", *THINKING):
        return chat_format(vocabulary, name)
    template = {"eos": SLOT + tokenizer.eos_token, "plain": SLOT}.get(name, name)
    if template.count(SLOT) != 1:
        raise TlcrackError(
            f"the format {name!r} is not chat, {', '.join(THINKING)}, eos, plain, or a text with {SLOT} in it once"
        )
    head, tail = template.split(SLOT)
    bos = _bos(tokenizer, head)
    # A template that is written out in a chat model's own marks ends the answer as it ends the prompt.
    stops = [tokenizer.eos_token_id, *_first_mark(vocabulary, tail), *vocabulary.stops]
    # A chat model may end its turn under any format.
    with suppress(TlcrackError):
        stops += chat_format(vocabulary).stops
    is_rendered = bool(bos) and head.startswith(bos)
    return PromptFormat(
        tokenizer, tuple(filter(vocabulary.has, dict.fromkeys(stops))), vocabulary.size, name=name,
        head=head if is_rendered else bos + head, tail=tail, bos=bos, is_rendered=is_rendered,
    )  # fmt: skip


def chat_template(tokenizer: Any) -> str:
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if not isinstance(template, str):
        raise TlcrackError("the tokenizer has no chat template: choose another --format")
    return template


def chat_format(vocabulary: Vocabulary, name: str = "chat", system: str | None = None) -> PromptFormat:
    """The tokenizer's chat template. With a `system` message, the format's name is its text, written out."""
    tokenizer = vocabulary.tokenizer
    template = chat_template(tokenizer)
    question = "tlcrackQuestion"
    answer = "tlcrackAnswer"
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    opening = [] if system is None else [{"role": "system", "content": system}]
    has_switch = "enable_thinking" in template

    def variables(turns: int, thinks: bool | None = THINKING.get(name)) -> dict[str, Any]:
        own = {"messages": opening + messages[:turns], "add_generation_prompt": turns < 2}
        switch = {"enable_thinking": thinks} if has_switch and thinks is not None else {}
        return dict(tokenizer.special_tokens_map | own | switch)

    def chat(turns: int, thinks: bool | None = THINKING.get(name)) -> str:
        return render(template, json.dumps(variables(turns, thinks)))

    pieces = chat(1).split(question)
    if len(pieces) != 2:
        raise TlcrackError("the chat template does not show the user's message exactly once: choose another --format")
    head, tail = pieces
    shared = min(common_length(tail, chat(1, thinks).rpartition(question)[2]) for thinks in (True, False))
    before, _, after = chat(2).rpartition(answer)
    thought = before.removeprefix(chat(1)) if before.startswith(chat(1)) else ""
    stops = dict.fromkeys([*_first_mark(vocabulary, after.strip()), tokenizer.eos_token_id, *vocabulary.stops])
    return PromptFormat(
        tokenizer, tuple(filter(vocabulary.has, stops)), vocabulary.size,
        name=name if system is None else SLOT.join(pieces), head=head, tail=tail, bos=_bos(tokenizer, head),
        thought=thought if thought.strip() else "", thinking=tail[shared:], is_rendered=True,
        live=LiveTemplate(template, variables(0), head, tail),
    )  # fmt: skip


def _bos(tokenizer: Any, head: str) -> str:
    """The tokenizer may add it, or leave that to a template. ChatML's mark for any turn is no such token."""
    bos = tokenizer.bos_token
    is_written = bool(bos) and head.startswith(bos) and bos not in ("<|im_start|>", tokenizer.eos_token)
    return str(bos) if is_written or tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""


def _first_mark(vocabulary: Vocabulary, text: str) -> list[int]:
    """The text's first token, if that is an added one."""
    added = vocabulary.tokenizer.added_tokens_decoder
    return [token for token in vocabulary.tokenise(text)[:1] if token in added and vocabulary.word(token)]
