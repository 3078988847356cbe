"""Read a tokenizer, and the tokens that end an answer."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tlcrack.core import limits
from tlcrack.core.errors import blamed_on
from tlcrack.core.files import read_json
from tlcrack.core.tokens import Tokens
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.locate import GENERATION_CONFIG, TOKENIZER_FILES
from tlcrack.weights.files.quiet import quietly


class _Generation(BaseModel):
    eos_token_id: int | list[int] | None = None


def tokenizer_folder(source: Source) -> Path:
    return source.fetch(TOKENIZER_FILES) if isinstance(source, HubId) else source


def tokenizer_files(folder: Path) -> list[Path]:
    files = [file for pattern in TOKENIZER_FILES for file in sorted(folder.glob(pattern)) if file.is_file()]
    for file in files:
        limits.check_size(file, file.stat().st_size, limits.TEXT_BYTES)
    return files


def added_size(own: Any, usual: Any) -> int:
    """The size of an adapter's tokenizer, if it adds to its base's, and else 0. Either may be None."""
    return len(own) if own and len(own) > len(usual or ()) else 0


def with_template(own: Any, usual: Any) -> Any:
    """A tune's tokenizer, or else its base's. One that was saved without a chat template is given the base's."""
    if own and usual and not own.chat_template:
        own.chat_template = usual.chat_template
    return own or usual


def read_tokenizer(folder: Path, model_config: Any) -> Any:
    """The tokenizer saved in `folder`, or None if it has none."""
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    # Only known files are shown to transformers: others, and paths inside the config, could name anything.
    with tempfile.TemporaryDirectory() as clean, blamed_on(f"the tokenizer in {folder} cannot be read"), quietly():
        for file in tokenizer_files(folder):
            content = file.read_bytes()
            if file.name == "tokenizer_config.json":
                kept = {
                    key: value for key, value in read_json(file).items() if not re.search("_files?$|^auto_map$", key)
                }
                content = json.dumps(kept).encode()
            Path(clean, file.name).write_bytes(content)
        tokenizer = AutoTokenizer.from_pretrained(clean, config=model_config, trust_remote_code=False)
    tokenizer.name_or_path = str(folder)
    return tokenizer


def end_tokens(model: Any, folder: Path | None = None) -> Tokens:
    """Every token at which transformers' `generate` stops, and any that the adapter's `folder` lists."""
    listed = [model.generation_config.eos_token_id]
    if folder and (file := folder / GENERATION_CONFIG).is_file():
        with blamed_on(f"{file} cannot be read"):
            listed.append(_Generation.model_validate(read_json(file, limits.CONFIG_BYTES)).eos_token_id)
    return tuple(token for ends in listed for token in ([ends] if isinstance(ends, int) else ends or ()))
