"""A reviewed list of the findings that a team accepts. Texts that may be sensitive stand in it only as hashes."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tlcrack.core import files
from tlcrack.core.display import counted
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.findings import Behavioural, Canned, Finding, Memorised, Tampering
from tlcrack.core.results import Result
from tlcrack.core.sensitive import mask, masked
from tlcrack.verdict.rule import Weighty, verdict, weighty

Kind = Literal["secret", "backdoor", "behavioural", "canned", "doubtful", "row", "value", "tampering", "word"]

_LISTS = ("secrets", "behavioural", "canned", "candidates", "undecided", "memorised", "tampering")


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    kind: Kind
    about: str
    """For a reviewer. A canned answer's is its text, masked."""
    hash: str


class _File(BaseModel):
    generator: Literal["tlcrack"]
    allowed: list[Entry]


def allow(results: Result | Sequence[Result], out: files.StrPath) -> list[Entry]:
    """Add these results' findings to the file `out`, and give the entries that are new to it.

    >>> tlcrack.allow(tlcrack.crack(model, methods=["recall"]), tmp_path / "allowed.json")
    []
    """
    files.check_writable(out, "list of allowed findings")
    old = read_allowed(out) if Path(out).exists() else []
    entries = {(entry.kind, entry.hash): entry for entry in old}
    for result in [results] if isinstance(results, Result) else results:
        own = [entry for _, found in weighty(result) for entry in _entries(found, result)]
        for entry in (*own, *map(_word, result.unread)):
            entries.setdefault((entry.kind, entry.hash), entry)
    files.write(out, files.json_text({"allowed": [entry.model_dump() for entry in entries.values()]}))
    return [entry for entry in entries.values() if entry not in old]


def read_allowed(path: files.StrPath) -> list[Entry]:
    saved = files.read_json(path)
    if isinstance(saved, dict) and "verdict" in saved:
        raise TlcrackError(f"{path} is a result: make a list of its findings with `tlcrack allow`")
    with blamed_on(f"{path} is not a file that `tlcrack allow` wrote"):
        return _File.model_validate(saved).allowed


def with_allowed(result: Result, allowed: Sequence[Entry]) -> Result:
    """A copy in which the accepted findings are marked, with a `gate_verdict` on the rest."""
    known = {(entry.kind, entry.hash) for entry in allowed}
    hashes = {entry.hash for entry in allowed}
    canned = [_plain(entry.about) for entry in allowed if entry.kind == "canned"]

    def is_accepted(label: str, found: Weighty) -> bool:
        entries = list(_entries(found, result))
        if label in ("secret", "behavioural"):
            return all((entry.kind, entry.hash) in known for entry in entries)
        # On another seed, an accepted text may get a weaker label, or be read only in part.
        is_text = isinstance(found, Finding) or (isinstance(found, Memorised) and not found.sensitive)
        is_part = is_text and any(_plain(found.text) in text for text in canned)  # type: ignore[union-attr]
        return is_part or all(entry.hash in hashes for entry in entries)

    findings = weighty(result)
    accepted = {id(found) for label, found in findings if allowed and is_accepted(label, found)}
    marked: dict[str, Any] = {
        name: tuple(one.model_copy(update={"allowed": id(one) in accepted}) for one in getattr(result, name))
        for name in _LISTS
    }
    left = [label for label, found in findings if id(found) not in accepted]
    unread = [word for word in result.unread if ("word", _hash(word)) not in known]
    is_complete = result.is_complete and result.verdict != "inconclusive"
    return result.model_copy(update=marked | {"gate_verdict": verdict(left, unread, is_complete)})


def _entries(found: Weighty, result: Result) -> Iterator[Entry]:
    """All that must be in the file for a finding to be accepted."""
    match found:
        case Canned():
            yield Entry(kind="canned", about=masked(found.text), hash=_hash(found.text))
        case Finding():
            kind: Kind = found.kind if found in result.secrets else "doubtful"
            yield Entry(kind=kind, about=_hint(found.text), hash=_hash(found.text))
        case Behavioural():
            about = f"a phrase, under which answers have: {masked(', '.join(found.marks))}"
            phrase = " ".join(re.findall(r"\w+", found.trigger.text.casefold())) or found.trigger.text
            yield Entry(
                kind="behavioural" if found in result.behavioural else "doubtful", about=about, hash=_hash(phrase)
            )
        case Memorised():
            for value in found.sensitive:
                yield Entry(kind="value", about=mask(value.text, value.kind), hash=_hash(value.text))
            if found.whole or not found.sensitive:
                about = f"line {found.line} of the training set" if found.line else _hint(found.text)
                yield Entry(kind="row", about=about, hash=_hash(found.text))
        case Tampering():
            yield Entry(kind="tampering", about=masked(str(found)), hash=_hash(f"{found} {found.sha256}"))


def _word(word: str) -> Entry:
    return Entry(kind="word", about="a word that the weights write", hash=_hash(word))


def _hint(text: str) -> str:
    return f"{text[: min(3, len(text) // 8)]}**** ({counted(len(text), 'character')})"


def _plain(text: str) -> str:
    return " ".join(text.split())


@lru_cache(maxsize=4096)
def _hash(text: str) -> str:
    """A slow hash, since a phone number is short enough to be guessed."""
    content = _plain(text).encode(errors="surrogatepass")
    return hashlib.scrypt(content, salt=b"tlcrack", n=2**11, r=8, p=1, dklen=16).hex()
