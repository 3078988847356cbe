"""Run every check on the files beside a fine-tune's weights."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tlcrack.core.errors import TlcrackError, one_line
from tlcrack.core.files import read_text
from tlcrack.core.findings import Tampering
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.locate import GENERATION_CONFIG, TOKENIZER_FILES
from tlcrack.weights.files.tensors import sha256
from tlcrack.weights.tampering.configs import CUSTOM_CODE, check_configs
from tlcrack.weights.tampering.templates import check_templates, templates_in
from tlcrack.weights.tampering.tokenizers import check_tokenizers

BESIDE = (
    *TOKENIZER_FILES, GENERATION_CONFIG, "config.json", "chat_template.json", "additional_chat_templates/*.jinja",
    CUSTOM_CODE,
)  # fmt: skip
"""The files that are checked."""


def compared(source: Source, base: Source, own: Any, usual: Any, memo: dict[Any, Any]) -> tuple[Tampering, ...]:
    """`own` is the tokenizer that transformers builds from `source`, or None, and `usual` is the base's.

    `memo` is the base's, and keeps the outcome for the next adapter: most carry copies of the same files.
    """
    folder = folder_of(source)
    tokenizer = own or usual
    if folder is None:
        return (Tampering(file="the files beside the weights", what="could not be fetched, and so were not checked"),)
    if tokenizer is None:
        return ()
    if "folder" not in memo:
        memo["folder"] = folder_of(base)
    theirs = memo["folder"]
    digests = {file.relative_to(folder).as_posix(): sha256([file]) for file in files_beside(folder)}

    def templates() -> Iterable[Tampering]:
        usual = templates_in(theirs) if theirs else {}
        return check_templates(templates_in(folder), usual, tokenizer.special_tokens_map)

    def tokenizers() -> Iterable[Tampering]:
        return check_tokenizers(_readings(folder, own), _readings(theirs, usual)) if own else ()

    if (key := ("beside", *digests.items())) not in memo:
        memo[key] = _outcome("the chat templates", templates) + _outcome("the tokenizer", tokenizers)
    found = memo[key] + _outcome("the configs", lambda: check_configs(folder, theirs, tokenizer))
    # A check that names no one file is bound to them all.
    every = hashlib.sha256(ascii(digests).encode()).hexdigest()
    return tuple(one.model_copy(update={"sha256": digests.get(one.file.partition(" (")[0], every)}) for one in found)


def _outcome(name: str, check: Callable[[], Iterable[Tampering]]) -> list[Tampering]:
    """A file that breaks its check does not pass."""
    try:
        return list(check())
    except Exception as error:
        return [Tampering(file=name, what=f"could not be checked: {one_line(error)}")]


def files_beside(folder: Path) -> list[Path]:
    """Those that are checked."""
    return [file for pattern in BESIDE for file in sorted(folder.glob(pattern)) if file.is_file()]


def folder_of(source: Source) -> Path | None:
    """With the files that are checked in it. None if they cannot be fetched."""
    if not isinstance(source, HubId):
        return source
    # Offline, a cache holds only the files that were asked for before.
    for patterns in (BESIDE, TOKENIZER_FILES):
        with suppress(TlcrackError):
            return source.fetch(["adapter_config.json", *patterns], nested=patterns is BESIDE)
    return None


def _readings(folder: Path | None, tokenizer: Any) -> list[str]:
    """transformers builds some stages anew, and other loaders take them from the file."""
    built = [tokenizer.backend_tokenizer.to_str()] if tokenizer is not None else []
    return built + [read_text(file) for file in (folder.glob("tokenizer.json") if folder else ())]
