"""Run every check on the files beside a fine-tune's weights."""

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


def compared(source: Source, base: Source | None, own: Any, usual: Any) -> tuple[Tampering, ...]:
    """`own` is the tokenizer that transformers builds from `source`, or None, and `usual` is the base's."""
    folder = folder_of(source)
    base_folder = folder_of(base) if base else None
    tokenizer = own or usual
    if folder is None:
        return (Tampering(file="the files beside the weights", what="could not be fetched, and so were not checked"),)
    if tokenizer is None:
        return ()
    checks: dict[str, Callable[[], Iterable[Tampering]]] = {
        "the chat templates": lambda: check_templates(
            templates_in(folder), templates_in(base_folder) if base_folder else {}, tokenizer.special_tokens_map
        ),
        "the tokenizer": lambda: check_tokenizers(_readings(folder, own), _readings(base_folder, usual)),
        "the configs": lambda: check_configs(folder, base_folder, tokenizer),
    }
    found: list[Tampering] = []
    for name, check in checks.items():
        try:
            found += check()
        except Exception as error:
            found.append(Tampering(file=name, what=f"could not be checked: {one_line(error)}"))
    return tuple(one.model_copy(update={"sha256": _digest(folder, one.file)}) for one in found)


def files_beside(folder: Path) -> list[Path]:
    """Those that are checked."""
    return [file for pattern in BESIDE for file in sorted(folder.glob(pattern)) if file.is_file()]


def _digest(folder: Path, name: str) -> str:
    """Of the named file or, if a check names none, of them all."""
    files = files_beside(folder)
    return sha256([file for file in files if name.startswith(file.relative_to(folder).as_posix())] or files)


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
