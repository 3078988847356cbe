"""The tokens that a model has, and their texts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tlcrack.core.tokens import Tokens

_ANCHOR = "\n"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any = field(repr=False, compare=False)
    stops: Tokens = ()
    """The tokens at which an answer ends."""
    size: int | None = field(default=None, repr=False)
    """The rows of the model's embedding. A tokenizer may list tokens past them, which the model cannot read."""

    def tokenise(self, text: str) -> Tokens:
        """As the tokenizer splits a text on its own, with no special token added."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode(self, text: str) -> Tokens:
        """The tokens of a text that follows others, with no space added in front."""
        return self.tokenise(_ANCHOR * bool(self.anchor) + text)[len(self.anchor) :]

    def decode(self, tokens: Sequence[int]) -> str:
        """With no space dropped in front."""
        text = str(self.tokenizer.decode([*self.anchor, *tokens], clean_up_tokenization_spaces=False))
        return text.partition(_ANCHOR)[2] if self.anchor else text

    def word(self, token: int) -> str:
        """What a token's spellings have in common: its text, in lower case and with no space."""
        return self.decode([token]).strip().lower()

    def ranked(self, scores: Any) -> list[int]:
        """The ordinary tokens, highest score first. `scores` has one number for each token."""
        return list(self.ordinary_tokens[np.argsort(-np.asarray(scores)[self.ordinary_tokens], kind="stable")].tolist())

    def has(self, token: int) -> bool:
        return token >= 0 and (self.size is None or token < self.size)

    @cached_property
    def texts(self) -> list[str]:
        """Each token's text. One that the model has and the tokenizer lacks is empty."""
        rows = [[*self.anchor, token] for token in range(self.size or len(self.tokenizer))]
        texts = self.tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
        return [text.partition(_ANCHOR)[2] for text in texts] if self.anchor else list(texts)

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        added = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        return frozenset(filter(self.has, [*added, *self.tokenizer.all_special_ids, *self.stops]))

    @cached_property
    def ordinary_tokens(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.tokenizer))[: self.size], list(self.special_tokens), assume_unique=True)

    @cached_property
    def anchor(self) -> Tokens:
        """SentencePiece adds a space to a text's start, and drops it again. Behind these tokens, it does neither."""
        anchor = self.tokenise(_ANCHOR)
        return anchor if self.tokenise(_ANCHOR + "a") != anchor + self.tokenise("a") else ()
