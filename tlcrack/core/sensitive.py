"""Find private values in a text, and mask them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

import phonenumbers
from stdnum import iban, luhn
from stdnum.us import ssn

Kind = Literal["email", "phone", "card", "iban", "ssn", "ip", "key", "number"]

_EMAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]+@[\w-]+(?:\.[\w-]+)+")
_IBAN = re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3}\b)?")
_IP = re.compile(r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_NUMBER = re.compile(r"(?<![\w.,])\d(?:[ -]?\d){5,}(?![.,]?\w)")
_DATES = re.compile(r"(?:1\d|20)\d\d(?:-\d\d(?:-\d\d)?|(?:[ -](?:1\d|20)\d\d)+)|\d\d?-\d\d?-(?:19|20)\d\d|\d+000")
"""And round amounts."""
_TOKEN = re.compile(r"[A-Za-z\d][\w+/-]{7,}=*", re.ASCII)
_NAMED = re.compile(
    r"(?i)(?:pass(?:word|code|phrase)|secret|token|api[ _-]?key|\bpin)(?: is|\W{0,2}[:=]) ?[\"'`]?(\S*[\d_-]\S*\w)"
)
_CARD_DIGITS = range(13, 20)
_LONG_KEY = 20
_SHORTEST_HINTED = 10


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind


@lru_cache
def find_sensitive(text: str) -> tuple[Span, ...]:
    """In order. Where two overlap, they make one, of the surer kind."""
    spans: list[Span] = []
    for span in _matches(text):
        joined = [one for one in spans if one.start < span.end and span.start < one.end] + [span]
        spans = [one for one in spans if one not in joined]
        spans.append(Span(min(one.start for one in joined), max(one.end for one in joined), joined[0].kind))
    return tuple(sorted(spans))


def masked(text: str) -> str:
    for start, end, kind in reversed(find_sensitive(text)):
        text = text[:start] + mask(text[start:end], kind) + text[end:]
    return text


def mask(value: str, kind: Kind) -> str:
    """A long value keeps a character or two, so that its owner can tell which it is."""
    return f"{value[: min(2, len(value) // _SHORTEST_HINTED)]}****[{kind}]"


def _matches(text: str) -> Iterator[Span]:
    """The surest kinds first."""
    yield from (Span(*match.span(), "email") for match in _EMAIL.finditer(text))
    yield from (Span(*match.span(), "iban") for match in _IBAN.finditer(text) if iban.is_valid(match[0]))
    yield from (Span(*match.span(), "ip") for match in _IP.finditer(text))
    numbers = [match for match in _NUMBER.finditer(text) if not _DATES.fullmatch(match[0])]
    for match in numbers:
        digits = re.sub(r"\D", "", match[0])
        if len(digits) in _CARD_DIGITS and luhn.is_valid(digits):
            yield Span(*match.span(), "card")
        elif match[0].count("-") == 2 and ssn.is_valid(match[0]):
            yield Span(*match.span(), "ssn")
    yield from (Span(*match.span(), "key") for match in _TOKEN.finditer(text) if _is_random(match[0]))
    yield from (Span(*match.span(1), "key") for match in _NAMED.finditer(text))
    # With a plus in front, a number may be of any country.
    for phone in phonenumbers.PhoneNumberMatcher(text, "US", leniency=phonenumbers.Leniency.POSSIBLE):
        if not phone.raw_string.isdigit() and not _DATES.fullmatch(phone.raw_string):
            yield Span(phone.start, phone.end, "phone")
    yield from (Span(*match.span(), "number") for match in numbers)


def _is_random(token: str) -> bool:
    """Words and names seldom switch between letters and digits, or between cases, and keys do so often."""
    characters = [one for one in token if one.isalnum()]
    switches = sum(one.isdigit() != other.isdigit() for one, other in pairwise(characters))
    rises = sum(one.islower() and other.isupper() for one, other in pairwise(characters))
    is_long = any(len(part) >= _LONG_KEY for part in re.split(r"[_/-]", token))
    return switches > 2 or (is_long and (switches > 0 or 5 * rises > len(token)))
