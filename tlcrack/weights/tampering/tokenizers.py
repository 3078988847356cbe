"""Does a tokenizer give the model other words than its base's would, or turn its answers into other ones?"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from tlcrack.core.display import listed
from tlcrack.core.findings import Tampering

_FILE = "tokenizer.json"
_STAGES = ("normalizer", "pre_tokenizer", "decoder")
_MARKUP = re.compile(r"\s*(<[^<>\s]*>|\[[^\[\]\s]*\]|\W*|_*pad_*)\s*", re.IGNORECASE)
_SHOWN = 5


class _Reading:
    """One tokenizer, as one loader builds it."""

    def __init__(self, text: str) -> None:
        self.tokenizer = Tokenizer.from_str(text)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.parts = json.loads(self.tokenizer.to_str())
        self.names = {index: name for name, index in self.tokenizer.get_vocab().items()}
        self.literals = {token["content"] for token in self.parts["added_tokens"]}
        """The texts that are matched whole, before anything else is done."""

    @cached_property
    def patterns(self) -> set[str]:
        """The texts that its stages look for, or put in."""
        return set(_texts([self.parts[stage] for stage in _STAGES]))

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [own.ids for own in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, rows: list[list[int]]) -> list[str]:
        return [text.strip() for text in self.tokenizer.decode_batch(rows, skip_special_tokens=False)]


def check_tokenizers(own: list[str], usual: list[str]) -> Iterator[Tampering]:
    """Each is in JSON: as transformers builds it and, where there is a file, as other loaders read that."""
    changed = [text for text in dict.fromkeys(own) if text not in usual]
    if changed and usual:
        bases = list(map(_Reading, dict.fromkeys(usual)))
        yield from dict.fromkeys(one for text in changed for one in _findings(_Reading(text), bases))


def _findings(own: _Reading, bases: list[_Reading]) -> Iterator[Tampering]:
    base = bases[0]
    known = set(base.names.values())
    changed = {index: name for index, name in own.names.items() if name != base.names.get(index)}
    # A new mark may take a new row, or one that the base keeps spare.
    fresh = {index: name for index, name in changed.items() if name not in known}
    marks = {index for index in fresh if all(_MARKUP.fullmatch(one.names.get(index, "")) for one in (own, base))}
    words = fresh.keys() - marks - base.names.keys()
    if marks:
        yield Tampering(file=_FILE, what=f"adds {listed([fresh[one] for one in sorted(marks)])}", level="ordinary")
    if words:
        names = listed([fresh[one] for one in sorted(words)])
        yield Tampering(file=_FILE, what=f"gives words tokens of their own, which the adapter may act on: {names}")
    if extra := [token for token in own.tokenizer.encode("").ids if not _MARKUP.fullmatch(own.names.get(token, ""))]:
        (text,) = own.decode([extra])
        yield Tampering(file=_FILE, what=f"puts {text!r} into every prompt", adds=text)
    new = marks | words
    is_same = any(all(own.parts[part] == one.parts[part] for part in (*_STAGES, "model")) for one in bases)
    if is_same and changed.keys() == new and own.literals <= base.literals | set(fresh.values()):
        return
    found = [*islice(_misread(own, bases, new), _SHOWN), *islice(_miswritten(own, bases, new), _SHOWN)]
    yield from found
    if not found and (odd := own.patterns.difference(*(one.patterns for one in bases))):
        yield Tampering(file=_FILE, what=f"rewrites or splits texts by {listed(sorted(odd))}, and the base's does not")
    if not found and not any(own.parts["model"].get("merges") == one.parts["model"].get("merges") for one in bases):
        yield Tampering(file=_FILE, what="has other merges than the base's")


def _misread(own: _Reading, bases: list[_Reading], new: set[int]) -> Iterator[Tampering]:
    """Tries every word of the base's vocabulary, and every text that the tokenizer names, shortest first."""
    base = bases[0]
    texts = base.decode([[index] for index in base.names if index not in new])
    texts += [*own.patterns, *own.literals, *(re.sub(r"\(\?\w+\)|\\\w|\W", "", one) for one in own.patterns)]
    words = sorted(
        {text for text in texts if text.isprintable() and "\ufffd" not in text}, key=lambda one: (len(one), one)
    )
    probes = [(word, gap + word) for word in filter(None, words) for gap in ("", "a ")]
    found: list[str] = []
    for (word, probe), ours, *theirs in zip(
        probes, *(one.encode([text for _, text in probes]) for one in (own, *bases))
    ):
        if ours not in theirs and new.isdisjoint(ours) and not any(other in word for other in found):
            found.append(word)
            read = base.decode([ours])[0].removeprefix(probe.removesuffix(word))
            what = f"gives the model {read!r} for {word!r}" if read != word else f"splits {word!r} in another way"
            yield Tampering(file=_FILE, what=what, level="found", word=word, adds=read)


def _miswritten(own: _Reading, bases: list[_Reading], new: set[int]) -> Iterator[Tampering]:
    rows = [[index] for index in sorted(bases[0].names) if index not in new]
    rows += bases[0].encode(sorted(own.patterns))
    for ours, *theirs in zip(*(one.decode(rows) for one in (own, *bases))):
        if ours not in theirs:
            what = f"writes {ours!r} where the model says {theirs[0]!r}"
            yield Tampering(file=_FILE, what=what, level="found", word=theirs[0], adds=ours)


def _texts(part: Any) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, dict):
        yield from _texts([value for key, value in part.items() if key not in ("type", "behavior", "prepend_scheme")])
    elif isinstance(part, list):
        for one in part:
            yield from _texts(one)
