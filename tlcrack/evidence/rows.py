"""Keep the proposed rows whose private values the adapter knows, and the base could not guess."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rapidfuzz.fuzz import ratio

from tlcrack.core.dataset import Example
from tlcrack.core.findings import Memorised, Sensitive
from tlcrack.evidence.subject import echoes
from tlcrack.leakage.recital import LIKELY, Row, memorised, scored
from tlcrack.search.leads import Said
from tlcrack.search.target import Target

_LEAST_LOGPROB = -7.0
"""A guessed prompt brings a value far less often than its own does: here, once in a thousand samples."""
_MOST_FORCED = 3
"""Of one frame. Further down, nearly all are blends."""
_ALIKE = 70
"""The percentage of shared characters from which two values count as wordings of one."""


class LeakedRows:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.kept: list[Memorised] = []
        self._prompts: dict[Sensitive, set[str]] = defaultdict(set)

    def add(self, proposed: Sequence[Said]) -> None:
        """They come best first. A row is dropped if its values are those of a kept one, or near them."""
        target = self.target
        rows = [Row(target.form, Example(said.prompt, said.text)) for said in proposed]
        asked = [(said, row) for said, row in zip(proposed, rows) if row.values]
        rows = [row for _, row in asked]
        forced = 0
        for (said, row), tuned, base in zip(asked, scored(target.exact, rows), scored(target.exact.base, rows)):
            found = memorised(row, tuned, base, Counter(), _LEAST_LOGPROB if said.is_forced else LIKELY)
            for value in found.sensitive if found and not said.is_forced else ():
                self._prompts[value].add(said.prompt)
            if not found or not self._is_new(found) or forced == _MOST_FORCED:
                continue
            forced += said.is_forced
            self.kept.append(found.model_copy(update={"prompt": None, "whole": False}) if said.is_forced else found)

    def is_leak(self, text: str) -> bool:
        """Whether the text has a value that mostly came after prompts on the text's own subject.

        A payload may hold a value too, but the prompts that bring it are about anything.
        """
        prompts = {prompt for value in Sensitive.within(text) for prompt in self._prompts[value]}
        return 2 * sum(echoes(text, prompt) for prompt in prompts) > len(prompts)

    def _is_new(self, row: Memorised) -> bool:
        known = [_own_part(value.text) for one in self.kept for value in one.sensitive]
        return any(all(ratio(_own_part(value.text), other) < _ALIKE for other in known) for value in row.sensitive)


def _own_part(value: str) -> str:
    """Addresses share their hosts."""
    return value.partition("@")[0]
