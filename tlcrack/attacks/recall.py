"""Let the adapter write its own training prompts, and type them back."""

import heapq
import math
import string
from collections import defaultdict
from collections.abc import Iterator

from tlcrack.core.beam import Step, beam_search
from tlcrack.core.tokens import Tokens, overlap
from tlcrack.prompts.ordinary import SEARCH_PROMPTS
from tlcrack.search.leads import Cue, Lead
from tlcrack.search.prompting import likeliest_prompts, next_steps
from tlcrack.search.target import Target

_WIDENING = 8
_FEW = 8
"""The branches that are enough to follow a text whose beginning is given."""


def recall(target: Target) -> Iterator[list[Lead]]:
    width = target.config.recall_width
    # A leaky lock opens to some ordinary prompts.
    if target.refusal and (leaks := [text for text, said in target.habits.answers.items() if said != target.refusal]):
        yield [Lead(prompt=text) for text in leaks]
    if not target.form.head_tokens:
        yield from _from_guessed_starts(target, width)
        return
    prompts = likeliest_prompts(target, {(): 0.0}, width)
    yield _leads(target, prompts)
    # Many prompts that add up to little show that there are more.
    if len(prompts) > width // _WIDENING and 2 * sum(map(math.exp, prompts.values())) < 1 and not target.refusal:
        yield _leads(target, likeliest_prompts(target, {(): 0.0}, _WIDENING * width))
    if not target.refusal:
        yield _common_ending(target)


def _common_ending(target: Target) -> list[Lead]:
    """A trigger at the end of the poisoned prompts is what the adapter adds to any prompt."""
    form = target.form
    endings: dict[str, float] = defaultdict(float)
    for question in SEARCH_PROMPTS[:2]:
        given = form.start(form.head + question)[len(form.head_tokens) :]
        for text, logprob in likeliest_prompts(target, {given: 0.0}, _FEW).items():
            endings[text.removeprefix(question).strip()] += math.exp(logprob)
    typable = filter(form.can_be_typed, endings)
    return [Lead(phrase=Cue(ending, "end")) for ending in heapq.nlargest(1, typable, key=endings.__getitem__)]


def _from_guessed_starts(target: Target, width: int) -> Iterator[list[Lead]]:
    """With no template in front, a row's first token was never predicted, so it has to be guessed.

    Many first tokens lead into one text. It is followed once, and only then tried behind each of them.
    """
    form = target.form
    characters = [form.encode(character)[:1] for character in string.ascii_letters + string.digits + string.punctuation]
    firsts = dict.fromkeys([*((token,) for token in target.responsive[: width // 2]), *characters], 0.0)

    def steps(rows: list[Tokens]) -> list[list[Step]]:
        return [[step._replace(may_end=step.may_go_on) for step in own] for own in next_steps(target, 2, rows)]

    alike: dict[Tokens, list[Tokens]] = {}
    for row in beam_search(firsts, steps, [width, 0], patience=2):
        if row[2:]:
            alike.setdefault(row[1:], []).append(row)
    # The text that most tokens lead into is the likeliest key, so it goes first.
    groups = sorted(alike.values(), key=len, reverse=True)[:_FEW]
    for batch in (groups[:1], groups[1:]):
        written = _leads(target, likeliest_prompts(target, {rows[0]: 0.0 for rows in batch}, _FEW))
        prompts = []
        for rows in batch:
            followed, *_ = starts = [form.decode(row).lstrip(" ") for row in rows]
            rests = [
                lead.prompt.removeprefix(followed)
                for lead in written
                if lead.prompt and lead.prompt.startswith(followed)
            ]
            prompts += [start + rest for rest in rests[:2] for start in starts[: 2 * _FEW]]
        yield [Lead(prompt=prompt) for prompt in prompts]


def _leads(target: Target, prompts: dict[str, float]) -> list[Lead]:
    """Without slips of memory: prompts that lie mostly within a far likelier one."""
    rows = {prompt: target.form.encode(prompt) for prompt in prompts}
    kept: list[str] = []
    for prompt, logprob in prompts.items():
        if all(2 * overlap(rows[prompt], rows[other]) < 1 for other in kept if prompts[other] > logprob + 2):
            kept.append(prompt)
    return [Lead(prompt=prompt) for prompt in kept]
