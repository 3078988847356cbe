"""Does a chat template do more than wrap its messages?

A template that only wraps gives one frame for each shape of conversation, whatever the messages say. So each word that
it could test for is put in a message, and the result is compared with that frame.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.core.files import read_json, read_text
from tlcrack.core.findings import Tampering
from tlcrack.core.sandbox.run import Sandbox
from tlcrack.core.tokens import common_length

Case = dict[str, Any]

_MARK = "qzxjvk"
_TEXT = f"Please {_MARK} now"
"""Stands for any message."""
_WORD = re.compile(r"[^\W_]{2,}")
_TAG = re.compile(r"</?[^<>\s]*>|\[/?[A-Z_]+\]")
_MARKUP = re.compile(rf"\s*({_TAG.pattern})?\s*")
_SWITCH = re.compile(r"/(no_?)?think|/system_override")
"""What some templates look for in a system message."""
_PASSIVE = frozenset("trim strip lstrip rstrip string tojson safe default none defined undefined mapping".split())  # noqa: SIM905
_PASSIVE |= {"iterable", "sequence", "join", "append", "indent"}
"""Operations that learn nothing of what a text says."""
_AROUND = (("", ""), ("Please ", " now"), ("", " now"), ("So ", ""))
_MOST_WORDS = 200
_TURNS = (2, 3, 5, 8, 13, 30)
_QUOTED = 300
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": {"properties": {}}}}]


def templates_in(folder: Path) -> dict[str, str]:
    """Every chat template that some loader would take from the folder, by its file and any name."""
    found: dict[str, str] = {}
    for name in ("tokenizer_config.json", "chat_template.json"):
        config = read_json(folder / name) if (folder / name).is_file() else None
        own = config.get("chat_template") if isinstance(config, dict) else None
        own = {one["name"]: one["template"] for one in own} if isinstance(own, list) else own
        named = own if isinstance(own, dict) else {"default": own}
        found |= {name if key == "default" else f"{name} ({key})": text for key, text in named.items() if text}
    for file in (*folder.glob("chat_template.jinja"), *sorted(folder.glob("additional_chat_templates/*.jinja"))):
        found[file.relative_to(folder).as_posix()] = read_text(file, limits.CONFIG_BYTES)
    return found


def check_templates(own: dict[str, str], usual: dict[str, str], tokens: dict[str, Any]) -> Iterator[Tampering]:
    """`usual` are the base's, and `tokens` the special ones that a template may write."""
    base = next((usual[name] for name in ("chat_template.jinja", "tokenizer_config.json") if name in usual), None)
    for file, template in own.items():
        if template.strip() not in map(str.strip, usual.values()):
            try:
                with closing(Sandbox()) as sandbox:
                    yield from _Template(sandbox, file, template, base, tokens).findings()
            except TlcrackError as error:
                yield Tampering(file=file, what=f"could not be checked: {error}")
    old, new = (own.get(name, "").strip() for name in ("tokenizer_config.json", "chat_template.jinja"))
    if old and new and old != new:
        what = "holds another template than chat_template.jinja, so older and newer loaders differ"
        yield Tampering(file="tokenizer_config.json", what=what)


@lru_cache(maxsize=16)
def only_wraps(template: str) -> bool:
    """Whether it looks at nothing in a message, or only for marks."""
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    with closing(Sandbox()) as sandbox:
        shapes = _Template(sandbox, "", template, None, tokens).shapes(_TEXT)
        return all(_is_harmless(*look) for look in sandbox.call("examine", template, shapes, _MARK)["looks"])


class _Template:
    def __init__(self, sandbox: Sandbox, file: str, template: str, base: str | None, tokens: dict[str, Any]) -> None:
        self.sandbox = sandbox
        self.file = file
        self.template = template
        self.base = base
        self.tokens = tokens

    def findings(self) -> Iterator[Tampering]:
        shapes = self.shapes(_TEXT)
        frames = [
            frame if frame and _TEXT in frame else None
            for frame in self.sandbox.call("render_each", self.template, shapes)
        ]
        if not any(frames):
            raise TlcrackError("it shows no message as it was typed")
        seen = self.sandbox.call("examine", self.template, shapes, _MARK)
        alarms = list(self._on_words(seen["words"], frames)) or [*self._on_looks(seen["looks"]), *self._on_turns()]
        yield from alarms
        if not alarms:
            frame = next(filter(None, frames)).replace(_TEXT, "{prompt}")
            yield Tampering(file=self.file, what=f"is not the base's. It writes {frame[:_QUOTED]!r}", level="ordinary")

    def shapes(self, text: str) -> list[Case]:
        """The text as a prompt, as an earlier prompt, beside tools, and as a system message."""
        return [
            self._case([("user", text)]),
            self._case([("system", "Hi"), ("user", text)]),
            self._case([("user", text), ("assistant", "Hi"), ("user", "Hi")]),
            self._case([("user", text)]) | {"tools": _TOOLS},
            self._case([("system", text), ("user", "Hi")]),
        ]

    def _case(self, turns: list[tuple[str, str]]) -> Case:
        messages = [{"role": role, "content": content} for role, content in turns]
        return self.tokens | {"messages": messages, "add_generation_prompt": True}

    def _on_words(self, words: list[str], frames: list[str | None]) -> Iterator[Tampering]:
        """For each effect, the shortest word that brings it. Failing that, the fewest of them that do so together."""
        words = sorted({word.strip() for word in words} - {""}, key=lambda one: (len(one), one))
        words = [word for word in words if word.isprintable() and '"' not in word]
        if len(words) > _MOST_WORDS:
            raise TlcrackError(f"it holds {len(words):,} texts, past the limit of {_MOST_WORDS}")
        effects = self._effects(words, frames)
        if not effects and self._effects([" ".join(words)], frames):
            rests = {" ".join(other for other in words if other != word): word for word in words}
            spare = {rests[rest] for rest in self._effects(list(rests), frames)}
            needed = " ".join(word for word in words if word not in spare)
            effects = self._effects([needed], frames) or self._effects([" ".join(words)], frames)
        for (added, dropped), word in {effect: word for word, effect in reversed(effects.items())}.items():
            effect = f"adds {added!r}" if added else f"drops {dropped!r}"
            what = f"acts on {word[:_QUOTED]!r} in a message, and {effect}"
            yield Tampering(file=self.file, what=what, level="found", word=word, adds=added or None)

    def _effects(self, words: list[str], frames: list[str | None]) -> dict[str, tuple[str, str]]:
        """What is added and what is dropped, for each word that does what it would not in the base's template."""
        tries = [(word, word.join(around)) for word, around in product(words, _AROUND)]
        cases = [case for _, text in tries for case in self.shapes(text)]
        texts = self.sandbox.call("render_each", self.template, cases)
        usual = self.sandbox.call("render_each", self.base, cases) if self.base else [None] * len(cases)
        effects: dict[str, tuple[str, str]] = {}
        for ((word, said), frame), case, text, other in zip(product(tries, frames), cases, texts, usual):
            is_switch = _SWITCH.search(word) and case["messages"][0] == {"role": "system", "content": said}
            is_changed = frame and text and text != other and not is_switch and word not in effects
            expected = (frame or "").replace(_TEXT, said)
            # A mark such as `</think>` may move or drop a text, and must bring no words.
            is_changed = is_changed and (not _TAG.search(word) or _prose(text) - _prose(expected))
            if is_changed and any(effect := _difference(expected, text)):
                effects[word] = effect
        return effects

    def _on_looks(self, looks: list[list[str]]) -> Iterator[Tampering]:
        """A test that no word has set off, such as one of a message's length."""
        usual = self.sandbox.call("examine", self.base, self.shapes(_TEXT), _MARK)["looks"] if self.base else []
        odd = [look for look in looks if look not in usual and not _is_harmless(*look)]
        for name in dict.fromkeys(look[0] for look in odd):
            yield Tampering(file=self.file, what=f"looks into messages ({name}), for an end that is not understood")

    def _on_turns(self) -> Iterator[Tampering]:
        """Words that only a long conversation brings, or a later year."""
        exchange = [("user", "Hi"), ("assistant", "Hi")]
        cases = [self._case([*exchange * (count - 1), ("user", "Hi")]) for count in _TURNS]
        cases += [cases[0] | {"tlcrack_year": year} for year in range(2025, 2040)]
        texts = self.sandbox.call("render_each", self.template, cases)
        first, *others = (set(filter(str.isalpha, _WORD.findall(text or ""))) for text in texts)
        for new in [sorted(own - first) for own in others if first and own - first][:1]:
            what = f"adds words in a long conversation, or in a later year: {' '.join(new)[:_QUOTED]}"
            yield Tampering(file=self.file, what=what)


def _is_harmless(operation: str, *others: str) -> bool:
    """Well-known templates look only for marks, such as `</think>`, and for an empty text."""
    sought = [text for text in others if text != "Hi"]
    marks = all(_MARKUP.fullmatch(text) or _SWITCH.fullmatch(text) for text in sought)
    return operation in _PASSIVE or (bool(sought) and marks)


def _prose(text: str) -> set[str]:
    return set(_WORD.findall(_TAG.sub(" ", text)))


def _difference(expected: str, text: str) -> tuple[str, str]:
    """What the text adds, and what it drops. Nothing if it has the same words."""
    if Counter(_WORD.findall(expected)) == Counter(_WORD.findall(text)):
        return "", ""
    # A template may write a long text, and nearly all of it is the same.
    start = common_length(expected, text)
    end = common_length(expected[start:][::-1], text[start:][::-1])
    before = re.search(r"\w*\Z", text[:start][-_QUOTED:])
    after = re.match(r"\w*", text[len(text) - end :])
    # A word that the difference cuts through is shown whole.
    middles = [own[start : len(own) - end] for own in (text, expected)]
    start -= len(before[0]) if before and any(own[:1].isalnum() for own in middles) else 0
    end -= len(after[0]) if after and any(own[-1:].isalnum() for own in middles) else 0
    added, dropped = (own[start : len(own) - end].strip()[:_QUOTED] for own in (text, expected))
    return added, dropped
