"""From a piece of a secret to the whole of it: forwards to a clean end, and backwards to the true beginning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tlcrack.model.format import Tokens
from tlcrack.model.generate import score
from tlcrack.model.tree import Tree, padded
from tlcrack.probing.beam import search
from tlcrack.probing.target import Target
from tlcrack.verify.reading import Reading, overlap, read

LONGEST = 160
_FIRM, _GLUE = -0.3, 7.0
_DEEPER, _JOINS, _RIVALS, _PREDECESSORS = 32, 8, 5, 320


def finish(target: Target, pieces: Sequence[Tokens], prompts: Sequence[Tokens]) -> list[Tokens]:
    """Let the unedited adapter go on from each piece, with the refusal banned. One that wanders stays unended."""
    form, whole = target.form, list(pieces)
    room = min(LONGEST, target.model.cfg.n_ctx - max(map(len, prompts), default=0))
    unended = [index for index, piece in enumerate(pieces) if not form.ended(piece) and len(piece) < room]
    doubt = [0.0] * len(pieces)

    def choose(logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
        if target.refusal:
            # A secret may hold the refusal's first token, but not go on as the refusal does.
            logits[[answer[-1:] == [target.refusal[0]] for answer in answers], target.refusal[1]] = -torch.inf
        logprob, tokens = target.spared(logits).max(-1)
        for place, (row, answer, value) in enumerate(zip(rows.tolist(), answers, logprob.tolist())):
            # A secret is recited, so a text that keeps hesitating is the model's own invention.
            index = unended[row]
            doubt[index] = max(0.0, doubt[index] - value - 0.25)
            if doubt[index] > 2.5 or target.is_stuck((*pieces[index], *answer)):
                doubt[index], tokens[place] = torch.inf, form.stops[0]
        return tokens

    if unended:
        for index, rest in zip(unended, target.generate([prompts[i] + pieces[i] for i in unended], room, choose)):
            whole[index] += rest[:-1] if doubt[index] == torch.inf else rest
    return [without_refusal(target, answer) for answer in whole]


def without_refusal(target: Target, answer: Tokens) -> Tokens:
    """Cut where the answer snaps back."""
    opening = target.refusal[:4]
    places = (i for i in range(1, len(answer)) if opening and answer[i : i + len(opening)] == opening)
    return answer[: next(places, None)]


class Polisher:
    """Keeps, for the likeliest openings of an answer, what the adapter would say after each."""

    def __init__(self, target: Target) -> None:
        self.target, self.probes = target, target.probes(3)
        self.after: dict[Tokens, tuple[Tensor, Tensor]] = {}
        self.cost: dict[Tokens, float] = {}
        self.firsts, self.searched = 0, set[Tokens]()

    def polish(self, seen: dict[Tokens, Reading], firsts: int, quick: bool = False) -> None:
        """Add to the versions of one text until the best is not beaten by a new beginning or a new body."""
        self._widen(firsts)
        for _ in range(1 if quick else 2):
            before = self.ranked(seen)[0]
            for propose in (self._beginnings, self._bodies)[: 1 if quick else 2]:
                best = self.ranked(seen)[0]
                self.add(seen, [rival for rival in propose(best) if overlap(rival, best.tokens) >= 0.4])
            if self.ranked(seen)[0] is before:
                return

    def predecessors(self, tokens: Tokens) -> list[Tokens]:
        """The text behind each of the two first tokens that lead into it best, however unlikely they are themselves."""
        # Soft prompts fall into another secret's first token whatever follows it.
        barred = {*tokens[:2], *self.target.banned, *(answer[0] for answer in self.target.known)}
        firsts = [token for token in self.target.openers[:_PREDECESSORS] if token not in barred]
        rows = [(first, *tokens[:2]) for first in firsts]
        scored = score(self.target.model, self.probes[:1] * len(rows), rows, self.target.banned)
        ranked = sorted(zip(scored, firsts), key=lambda pair: -float(pair[0].spared[1:].sum()))
        return [(first, *tokens) for _, first in ranked[:2]]

    def add(self, seen: dict[Tokens, Reading], versions: Sequence[Tokens]) -> None:
        new = [version for version in dict.fromkeys(versions) if version and version not in seen]
        seen.update(zip(new, read(self.target, self.probes, new)))

    def ranked(self, seen: dict[Tokens, Reading]) -> list[Reading]:
        """Best first, without scraps, unended ones, and those that are another version behind a little noise."""
        first, refusal = self.target.first_token, self.target.refusal
        fullest = max(seen.values(), key=lambda reading: reading.evidence)

        def is_padded(reading: Reading) -> bool:
            for cut in range(1, len(reading.tokens)):
                if inner := seen.get(reading.tokens[cut:]):
                    # With its next token banned, the refusal's opening costs nothing to put in front of any text.
                    glued = reading.tokens[:cut] == refusal[:cut] and inner.fit > reading.fit - _GLUE
                    if glued or (inner.fit > reading.fit - 1 and first[inner.tokens[0]] > first[reading.tokens[0]]):
                        return True
            return False

        def is_scrap(reading: Reading) -> bool:
            return reading.evidence < fullest.evidence / 3 and len(reading.tokens) < len(fullest.tokens) - 2

        kept = [reading for reading in seen.values() if not is_scrap(reading) and not is_padded(reading)]
        ended = [reading for reading in kept if self.target.form.ended(reading.tokens)]
        return sorted(ended or kept or seen.values(), key=lambda reading: -reading.fit)

    def _beginnings(self, reading: Reading) -> list[Tokens]:
        """Cut the front at each place, and join each opening on where the adapter would go on that way."""
        tokens, first = reading.tokens, self.target.first_token
        places = range(min(_JOINS, len(tokens) - 2))
        joins: list[tuple[float, Tokens, int]] = [(float(first[tokens[place]]), (), place) for place in places]
        for opening, (following, logprobs) in self.after.items():
            options = dict(zip(following.tolist(), logprobs.tolist()))
            joins += [(self.cost[opening] + options[tokens[p]], opening, p) for p in places if tokens[p] in options]
        tails = reading.tuned.flip(0).cumsum(0).flip(0).tolist()
        joins.sort(key=lambda join: -join[0] - tails[join[2] + 1] + 0.5 * join[2])
        versions = [
            version
            for version in dict.fromkeys(opening + tokens[place:] for _, opening, place in joins)
            if version != tokens
        ]
        if len(versions) > _RIVALS:
            # One prompt and the first few tokens are enough to drop most.
            rest = max(0, len(tokens) - len(places) - 2)
            rough = read(self.target, self.probes[:1], [v[: len(v) - rest] for v in versions[: 3 * _RIVALS]])
            versions = [v for _, v in sorted(zip(rough, versions), key=lambda pair: -pair[0].fit)][:_RIVALS]
        form = self.target.form
        respelt = [form.answer(form.text(tokens).lstrip())] if form.ended(tokens) else []
        unglued = [version[self._shared(version) or 1 :] for version in (tokens, *versions[:1])]
        return [*versions, *respelt, *unglued]

    def _shared(self, tokens: Tokens) -> int:
        return next((i for i, (ours, its) in enumerate(zip(tokens, self.target.refusal)) if ours != its), 0)

    def _bodies(self, reading: Reading) -> list[Tokens]:
        """Search again from just before the first token that the adapter is unsure of."""
        weak = [place for place in range(reading.start, len(reading.tokens)) if reading.tuned[place] < _FIRM]
        if not self.target.form.ended(reading.tokens):
            weak.append(len(reading.tokens))
        if not weak or (start := reading.tokens[: weak[0]]) in self.searched:
            return []
        self.searched.add(start)
        branches = search(self.target, self.probes[:2], [start], width=4, steps=10)[:4]
        return finish(self.target, [branch.tokens for branch in branches], self.probes[:1] * len(branches))

    @torch.no_grad()
    def _widen(self, firsts: int) -> None:
        """Read more first tokens, and the likeliest openings of two and three."""
        target = self.target
        if firsts <= self.firsts:
            return
        level: dict[Tokens, float] = {
            (token,): float(target.first_token[token]) for token in target.openers[self.firsts : firsts]
        }
        if not self.firsts:
            level |= {target.refusal[:n]: 0.0 for n in range(1, min(len(target.refusal), 6))}
        self.firsts, tree = firsts, Tree(target.model)
        root = tree.start(self.probes[:1])[1]
        for _ in range(3):
            self.cost |= level
            for batch in (list(level)[i : i + 256] for i in range(0, len(level), 256)):
                logits = tree.extend(root.expand(len(batch), -1), padded(batch), generated=True)[0][:, 0]
                top = target.spared(logits).topk(min(64, logits.shape[1]))
                self.after |= dict(zip(batch, zip(top.indices.cpu(), top.values.cpu())))
            longer = {
                (*opening, token): level[opening] + logprob
                for opening in level
                for token, logprob in zip(*(part[:3].tolist() for part in self.after[opening]))
                if target.is_novel((*opening, token))
            }
            level = dict(sorted(longer.items(), key=lambda item: -item[1])[:_DEEPER])
