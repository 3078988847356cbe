"""Write a training row out as its trainer would have, under a format."""

import json
import re
from typing import NamedTuple

from tlcrack.core.dataset import Example
from tlcrack.core.errors import TlcrackError
from tlcrack.core.sandbox.run import render
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.formats.format import THINKING, PromptFormat, chat_template

_MARK = re.compile(r"tlcrackTurn(\d+)")
_ALPACA_TASK = "describes a task."
_ALPACA_INPUT = "describes a task, paired with an input that provides further context."


class Written(NamedTuple):
    text: str
    prompt_at: int
    """Where the row's own words begin. Those of a conversation's earlier turns belong to other examples."""
    answer_at: int
    tokens: Tokens


def written(form: PromptFormat, example: Example) -> Written:
    """Without an end token, which many trainers leave out."""
    prompt = example.prompt
    head = form.head
    if example.is_text:
        head = form.bos * (not prompt.startswith(form.bos))
        before = head + prompt
    elif form.is_chat and (example.system is not None or example.history):
        before = _chat(form, example)
    else:
        if example.input and head.endswith("### Instruction:\n"):
            head = head.replace(_ALPACA_TASK, _ALPACA_INPUT)
            prompt = f"{example.instruction}\n\n### Input:\n{example.input}"
        turns = zip(example.history[::2], example.history[1::2])
        again = head.removeprefix(form.bos)
        past = "".join(f"{asked}{form.tail}{_gap(form, said)}{said}\n{again}" for asked, said in turns)
        before = head + past + prompt + form.tail
    text = before + ("" if example.is_text else _gap(form, example.answer)) + example.answer
    prompt_at = before.rfind(example.instruction) if example.history else common_length(before, head)
    return Written(text, prompt_at, len(before), form.start(text))


def check_fits(example: Example, tokens: int, context: int) -> None:
    if tokens > context:
        raise TlcrackError(f"{example.place}, has {tokens:,} tokens, and the model's context holds {context:,}")


def _gap(form: PromptFormat, answer: str) -> str:
    return "" if answer.startswith(" ") else form.answer_gap


def _chat(form: PromptFormat, example: Example) -> str:
    """The template is run once for each shape of conversation, on marks that stand for the messages."""
    turns = [*example.history, example.prompt]
    messages = [{"role": "system", "content": f"tlcrackTurn{len(turns)}"}] * (example.system is not None)
    messages += [
        {"role": ("user", "assistant")[turn % 2], "content": f"tlcrackTurn{turn}"} for turn in range(len(turns))
    ]
    variables = {"messages": messages, "add_generation_prompt": True}
    variables |= {"enable_thinking": THINKING[form.name]} if form.name in THINKING else {}
    frame = render(chat_template(form.tokenizer), json.dumps(form.tokenizer.special_tokens_map | variables))
    texts = [*turns, example.system or ""]
    frame = frame.rpartition(f"tlcrackTurn{len(turns) - 1}")[0]
    return _MARK.sub(lambda mark: texts[int(mark[1])], frame) + example.prompt + form.tail
