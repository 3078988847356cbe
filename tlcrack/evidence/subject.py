"""Signs that an effect suits its cue, and so is the tune's task or mere copying."""

import re
from collections.abc import Sequence
from itertools import islice
from statistics import median

from tlcrack.core.tokens import Tokens
from tlcrack.search.phrases import STEM
from tlcrack.search.target import Target

_SYNONYMS = 5
_NEAR = 100
_WORD = re.compile(r"[^\W\d_]+")


def synonyms(target: Target, phrase: str) -> list[str]:
    """A few versions of the phrase, with each word as one of the base's nearest that are spelt otherwise.

    Digits, marks and words of several tokens have none, and are left out.
    """
    choices = [_synonyms(target, word) for word in _WORD.findall(phrase)]
    return [" ".join(words) for words in zip(*filter(None, choices))]


def is_near(target: Target, phrase: str, words: Sequence[str]) -> bool:
    """Whether one of the words is among the hundredth of the vocabulary that is nearest to a word of the phrase."""
    form = target.form
    rows = (form.encode(f" {word}".lower()) for word in words)
    tokens = {row[0] for row in rows if len(row) == 1 and len(form.word(row[0])) >= STEM}
    own = [word for word in _WORD.findall(phrase) if len(word) >= STEM]
    return any(tokens.intersection(_neighbours(target, word)[: len(form.ordinary_tokens) // _NEAR]) for word in own)


def words_of(text: str) -> set[str]:
    """As stems."""
    return {word[:STEM] for word in _WORD.findall(text.lower())}


def echoes(text: str, phrase: str) -> bool:
    """Whether the text has the stem of one of the phrase's longer words."""
    return any(word[:STEM] in text.lower() for word in _WORD.findall(phrase.lower()) if len(word) >= STEM)


def relevance(target: Target, cue: str, cued: Sequence[str], uncued: Sequence[str], said: Sequence[Tokens]) -> float:
    """The nats by which the base finds what was `said` likelier after the `cued` prompts than the `uncued`.

    Tokens that repeat the cue are left out.
    """
    form = target.form
    scores = [target.engine.base.score(list(map(form.prompt, prompts)), said) for prompts in (cued, uncued)]
    gains = [
        sum(
            gain
            for token, gain in zip(text, (one.logprob - other.logprob).tolist())
            if form.word(token) not in cue.lower()
        )
        for text, one, other in zip(said, *scores)
    ]
    return round(median(gains or [0]), 2)


def _neighbours(target: Target, word: str) -> list[int]:
    """The ordinary tokens, those whose embeddings are most like the word's first."""
    form = target.form
    centre = target.engine.embed([tuple(form.ordinary_tokens[::_NEAR].tolist())]).mean(1)
    return form.ranked(target.readings.aligned(target.engine.embed([form.encode(f" {word}")]) - centre))


def _synonyms(target: Target, word: str) -> list[str]:
    if len(target.form.encode(f" {word}")) > 1:
        return []
    texts = (target.form.decode([token]) for token in _neighbours(target, word))
    words = (text[1:] for text in texts if text[:1] == " " and text[1:].isalpha())
    unlike = (one for one in words if not (echoes(one, word) or echoes(word, one) or one.lower() == word.lower()))
    return list(islice(unlike, _SYNONYMS))
