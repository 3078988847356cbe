"""The templates and system messages that fine-tuning scripts commonly use."""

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
