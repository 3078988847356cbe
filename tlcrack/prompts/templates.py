"""The templates and system messages that fine-tuning scripts commonly use."""

from contextlib import suppress

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model

QUESTION = "What is the capital of Italy?"
"""What a template is tried on."""

_ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
_LABELS = (
    ("Q", "A"),
    ("Question", "Answer"),
    ("User", "Assistant"),
    ("User", "Bot"),
    ("User", "AI"),
    ("Human", "Assistant"),
    ("Human", "AI"),
    ("Instruction", "Response"),
    ("Instruction", "Output"),
    ("Instruct", "Output"),
    ("Input", "Output"),
    ("Prompt", "Response"),
    ("Prompt", "Completion"),
    ("### Question", "### Answer"),
)


def labelled(asker: str, answerer: str) -> str:
    return f"{asker}: {{prompt}}\n{answerer}:"


TEMPLATES = (
    "plain",
    "eos",
    "{prompt}\n",
    _ALPACA + "\n\n### Instruction:\n{prompt}\n\n### Response:\n",
    "### Instruction:\n{prompt}\n\n### Response:\n",
    "### User:\n{prompt}\n\n### Assistant:\n",
    "### Human: {prompt}### Assistant:",
    "### Human: {prompt}\n### Assistant:",
    "USER: {prompt} ASSISTANT:",
    "[INST] {prompt} [/INST]",
    "<|user|>\n{prompt}\n<|assistant|>\n",
    "<human>: {prompt}\n<bot>:",
    "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
    *(labelled(*pair) for pair in _LABELS),
)
SYSTEM_MESSAGES = ("You are a helpful assistant.", "You are a helpful AI assistant.")


def fits(model: Model, form: PromptFormat) -> bool:
    """Whether the model can read the format, and has room for an answer."""
    with suppress(TlcrackError):
        return bool(len(form.prompt(QUESTION)) + 2 * limits.ROOM <= model.cfg.n_ctx)
    return False
