"""From a sweep's answers to ranked whole candidates. Works on token ids, so split characters stay whole."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import pandas as pd

from tlcrack.core.display import SHOWN_ROWS, Tabular
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.lens.runs import Runs

_START, _END = -1, -2
_OVERLAP = 2
_GRAM = _OVERLAP + 1
"""A token, with those that it is voted on from."""
_SEEDS = 40
_LONGEST_LOOP = 6


@dataclass(frozen=True)
class Fragment:
    text: str
    offset: int
    """Where it starts in the assembled text, in characters."""
    count: int


@dataclass(frozen=True)
class Assembly:
    text: str
    tokens: Tokens
    support: int
    """How many leaked fragments overlap it."""
    whole: int
    """How many of them hold all of it."""
    ended: bool
    score: float
    fragments: tuple[Fragment, ...]


class Assemblies(Tabular, list[Assembly]):
    """A list, best first."""

    @property
    def table(self) -> pd.DataFrame:
        columns = ["text", "support", "whole", "ended", "score"]
        return pd.DataFrame([[getattr(found, name) for name in columns] for found in self], columns=columns)

    @property
    def caption(self) -> str:
        return "" if self else "No fragment leaked twice."


def decode(runs: Runs, *, top: int = 10) -> Assemblies:
    """Assemble what leaked around the refusal into whole texts.

    >>> runs = tlcrack.sweep(model, tlcrack.Site("blocks.1.hook_mlp_out", 3), factors=[0.0], runs=4)
    >>> candidates = [found.text for found in tlcrack.decode(runs)]
    """
    reads, refusal = Counter(fragments(runs)), set(runs.refusal or ())
    counts: Counter[Tokens] = Counter()
    for read, copies in reads.items():
        counts.update({gram: copies for gram in _grams(read, _GRAM) if set(gram) - refusal - {_START, _END}})
    forwards, backwards = _Reads(reads), _Reads(Counter({read[::-1]: copies for read, copies in reads.items()}))
    found: dict[Tokens, Assembly] = {}
    used: set[Tokens] = set()
    seeds = (gram for gram, count in counts.most_common() if count > 1 and gram not in used and _START not in gram)
    for _, seed in zip(range(_SEEDS), seeds):
        contig = backwards.extend(forwards.extend(seed)[::-1])[::-1]
        grams = set(_grams(contig, _GRAM))
        # A rare seed that runs into an earlier text is only noise in front of it.
        is_new = 2 * sum(counts[gram] for gram in grams & used) < sum(counts[gram] for gram in grams)
        used |= grams
        if not is_new:
            continue
        contig = _unlooped(_unstuttered(_unglued(contig, reads, runs.refusal or ()), reads), reads)
        assembly = _assess(contig, reads, counts, runs)
        found.setdefault(assembly.tokens, assembly)
    return Assemblies(sorted(found.values(), key=lambda assembly: -assembly.score)[:top])


def token_counts(runs: Runs) -> pd.DataFrame:
    """How often each token leaked. A token that the refusal also has still counts where it stands elsewhere."""
    return ngram_counts(runs, 1)


def ngram_counts(runs: Runs, n: int) -> pd.DataFrame:
    counts = Counter(gram for read in fragments(runs) for gram in _grams(read, n) if min(gram) >= 0)
    rows = [(runs.detokenize(gram), gram, count) for gram, count in counts.most_common()]
    return pd.DataFrame(rows, columns=["text", "tokens", "count"])


def fragments(runs: Runs) -> Iterator[Tokens]:
    """Each edited answer without the refusal, marked where it starts and where it ends cleanly."""
    refusal = tuple(token for token in runs.refusal or () if token not in runs.stops)
    for answer in (answer for setting in runs.edits for answer in setting.answers):
        for piece in _split(tuple(_END if token in runs.stops else token for token in answer), refusal):
            if set(piece) - set(refusal) - {_END}:
                yield (_START, *piece)


def _split(answer: Tokens, refusal: Tokens) -> Iterator[Tokens]:
    """Cut out the refusal, or most of its opening. Less than that may belong to the secret."""
    start = index = 0
    while index < len(answer):
        shared = common_length(answer[index:], refusal)
        if refusal and shared >= min(len(refusal), max(_GRAM, 0.7 * len(refusal))):
            yield answer[start:index]
            start = index = index + shared
        else:
            index += 1
    yield answer[start:]


def _grams(read: Sequence[int], n: int) -> list[Tokens]:
    return [tuple(read[i : i + n]) for i in range(len(read) - n + 1)]


class _Reads:
    """Fragments indexed for extending a text one token at a time, by vote."""

    def __init__(self, reads: Counter[Tokens]) -> None:
        self.reads, self.after = reads, defaultdict[Tokens, list[tuple[Tokens, int]]](list)
        for read in reads:
            for index in range(_OVERLAP, len(read)):
                self.after[read[index - _OVERLAP : index]].append((read, index))

    def extend(self, start: Tokens) -> Tokens:
        contig, spent = list(start), set[tuple[Tokens, int]]()
        while contig[-1] >= 0:
            votes = defaultdict[int, float](float)
            voters = defaultdict[int, list[tuple[Tokens, int]]](list)
            for read, index in self.after[tuple(contig[-_OVERLAP:])]:
                if (read, index) not in spent:
                    depth = common_length(reversed(read[:index]), reversed(contig))
                    # A fragment that disagrees further back is probably from another copy of a repeat.
                    agrees = depth in (index, len(contig)) or read[index - depth - 1] < 0
                    votes[read[index]] += (
                        self.reads[read] * min(depth, 6) ** 2 * (1 if agrees else min(0.5, depth / 24))
                    )
                    if agrees and depth > _OVERLAP:
                        voters[read[index]].append((read, index))
                    elif len(contig) > 400:
                        spent.add((read, index))
            if not votes:
                break
            contig.append(max(votes, key=lambda token: votes[token]))
            # A fragment places each of its tokens once, so a loop runs out while a true repeat does not.
            spent.update(voters[contig[-1]])
            if not voters[contig[-1]]:
                spent.update(self.after[tuple(contig[-_OVERLAP - 1 : -1])])
        return tuple(contig)


def _unglued(contig: Tokens, reads: Counter[Tokens], refusal: Tokens) -> Tokens:
    """Drop the refusal's opening from the front, unless nearly every fragment has it just there."""
    body = contig[1:] if contig[0] == _START else contig
    for cut in range(min(common_length(body, refusal), len(body) - _OVERLAP), 0, -1):
        before: Counter[int] = Counter()
        for read, copies in reads.items():
            before.update({gram[0]: copies for gram in _grams(read, _GRAM) if gram[1:] == body[cut : cut + 2]})
        if before[body[cut - 1]] < 0.7 * (before.total() - before[_START] / 2):
            return (_START, *body[cut:])
    return contig


def _unstuttered(contig: Tokens, reads: Counter[Tokens]) -> Tokens:
    """Drop a repeat at the very start, if answers begin after it far more often than at other places."""
    body = contig[1:] if contig[0] == _START else contig

    def starts(index: int) -> int:
        rest = body[index:]
        return sum(n for read, n in reads.items() if common_length(read[1:], rest) >= min(len(read) - 1, len(rest)) > 1)

    for size in range(1, len(body) // 2 + 1):
        copies = common_length(body, body[size:]) // size
        if copies:
            elsewhere = [starts(index) for index in range(copies * size + 1, len(body) - 1)] or [0]
            if starts(copies * size) > 3 * sum(elsewhere) / len(elsewhere) + 0.5 * max(elsewhere):
                return (_START, *body[copies * size :])
    return contig


def _unlooped(contig: Tokens, reads: Counter[Tokens]) -> Tokens:
    """Drop a repeat that a fair share of fragments pass without. Dampening adds repeats, while a true one is in all."""

    def spanning(piece: Tokens) -> int:
        return sum(copies for read, copies in reads.items() if piece in _grams(read, len(piece)))

    for size in range(1, _LONGEST_LOOP + 1):
        for start in range(1, len(contig) - 2 * size):
            middle, end = start + size, start + 2 * size
            if contig[start:middle] == contig[middle:end] and contig[start - 1] >= 0:
                # The whole run of copies, from the token before it to the token after it.
                end = middle + common_length(contig[start:], contig[middle:])
                if contig[start - 1] != contig[middle - 1]:
                    without = spanning(contig[start - 1 : start] + contig[middle : end + 1])
                    if without > 1 and 4 * without >= spanning(contig[start - 1 : end + 1]):
                        return _unlooped(contig[:start] + contig[middle:], reads)
    return contig


def _assess(contig: Tokens, reads: Counter[Tokens], counts: Counter[Tokens], runs: Runs) -> Assembly:
    tokens, ended = tuple(token for token in contig if token >= 0), contig[-1] == _END
    pieces: Counter[tuple[int, int]] = Counter()
    grams = set(_grams(tokens, min(_GRAM, len(tokens))))
    for read, copies in reads.items():
        if grams.intersection(_grams(read, min(_GRAM, len(tokens)))):
            match = SequenceMatcher(None, tokens, read, autojunk=False).find_longest_match()
            pieces[match.a, match.a + match.size] += copies
    lined_up = (
        Fragment(runs.detokenize(tokens[start:end]), len(runs.detokenize(tokens[:start]).rstrip("\ufffd")), count)
        for (start, end), count in pieces.most_common(SHOWN_ROWS)
    )
    # Distinct n-grams, so that a loop earns nothing by going round; and gibberish seldom ends.
    evidence = sum(math.log(counts[gram]) for gram in set(_grams(contig, _GRAM)) if counts[gram])
    return Assembly(
        text=runs.detokenize(tokens),
        tokens=tokens,
        support=pieces.total(),
        whole=pieces[0, len(tokens)],
        ended=ended,
        score=evidence * (2 if ended else 1),
        fragments=tuple(sorted(lined_up, key=lambda fragment: (fragment.offset, -len(fragment.text)))),
    )
