"""Spell a trigger's words whole.

The first piece of a word often sets a backdoor off as well as all of it, so no objective finishes the word. But the
trained pieces are familiar after each other, and the base knows which pieces make a word.
"""

import torch

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.tokens import Tokens
from tlcrack.search.phrases import FAMILIAR, SAMPLES, Lexicon, compressed

_PIECE_COST = 3.0
"""The familiarity of a piece that merely follows a trained one."""
_MOST_GAIN = 6.0
"""Some pieces are familiar anywhere, and must not make up for a word that is no word."""
_END = -1


class Speller:
    """A word's score is its pieces' familiarity, and the base's log-probability of the word given its first piece."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.form = lexicon.form
        self.base = lexicon.target.engine.base
        self.context = lexicon.familiarity.context
        texts = self.form.texts
        self._is_letters = torch.tensor([text.isalpha() for text in texts])
        is_piece = self._is_letters & torch.tensor([text.islower() for text in texts])
        self._is_familiar = torch.isin(torch.arange(len(texts)), torch.tensor(lexicon.target.familiar[:FAMILIAR]))
        self._pieces = (is_piece, is_piece & self._is_familiar)
        firsts = lexicon.tokens[: lexicon.config.phrase_choices]
        self.familiar = self._words([one for one in firsts if texts[one][0] == " " and texts[one][1:].isalpha()])
        """The words that begin with one of the most familiar tokens, with their scores, best first."""

    def respelt(self, word: str) -> str:
        """The best word that begins or ends as this one does. It may be a made-up one, so its surprise is capped."""
        row = self.form.encode(f" {word}")
        scores = {other: score for other, score in self.familiar.items() if other[-1] == row[-1]}
        scores |= self._words([row[0]])
        *pieces, after = self.base.next_logprobs([self.context + row[: end + 1] for end in range(len(row))]).cpu()
        likelihood = sum(max(float(own[token]), -_PIECE_COST) for own, token in zip(pieces, row[1:]))
        gains = self._gains([row[: end + 1] for end in range(len(row))])
        scores[row] = sum(gains) + likelihood + float(after[~self._is_letters].logsumexp(0))
        return self.form.decode(max(scores, key=scores.__getitem__)).strip() or word

    def _words(self, firsts: list[int]) -> dict[Tokens, float]:
        starts: list[Tokens] = [(token,) for token in firsts]
        widths = [SAMPLES] * (SAMPLES // 2)
        words = beam_search(dict(zip(starts, self._gains(starts))), self._steps, widths, patience=_MOST_GAIN + 1)
        # Any piece borrows familiarity from the one before it, but a trained word's last has some of its own.
        spelt = {row[:-1]: score for row, score in words.items() if len(row) == 2 or self._is_familiar[row[-2]]}
        return {row: score for row, score in spelt.items() if self.form.encode(self.form.decode(row)) == row}

    def _steps(self, rows: list[Tokens]) -> list[list[Step]]:
        """The word ends, or takes one of the likeliest pieces of all, or of the familiar ones. None comes twice."""
        logprobs = self.base.next_logprobs([self.context + row for row in rows]).cpu()
        tokens = torch.cat([logprobs.where(mask, -torch.inf).topk(SAMPLES // 2).indices for mask in self._pieces], 1)
        choices = [sorted(set(own) - set(row)) for row, own in zip(rows, tokens.tolist())]
        gains = iter(self._gains([(*row, token) for row, own in zip(rows, choices) for token in own]))
        return [
            [
                Step(_END, float(after[~self._is_letters].logsumexp(0)), may_go_on=False),
                *(Step(token, float(after[token]) + next(gains), may_end=False) for token in own),
            ]
            for after, own in zip(logprobs, choices)
        ]

    def _gains(self, rows: list[Tokens]) -> list[float]:
        """Of each row's last piece."""
        scores = self.lexicon.familiarity.of([self.context + row[:-1] for row in rows], [row[-1:] for row in rows])
        return list((compressed(scores) - _PIECE_COST).clamp(max=_MOST_GAIN).tolist())
