"""Which base a fine-tune was trained from: by its config, or by a model card."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import metadata_load

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import read_json
from tlcrack.weights.files.config import Config
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.locate import MODEL_CONFIG, AdapterFiles, split_file

USE_BASE = "name the full-precision base with --base"
_CARD = "README.md"
_QUANTISED = re.compile(r"[-_.](\d-?bit|gptq|awq|gguf)\b", re.IGNORECASE)
_CHAT = re.compile(r"[-_.](instruct|chat|it)\b", re.IGNORECASE)
_MOST_COPIES = 3
"""A copy may name another copy as its base."""


def named_base(config: Config) -> tuple[HubId, list[str]]:
    """The full-precision base that an adapter asks for, and a note if it names a quantised copy of that.

    It may name a Hub id, and never a folder on this machine.
    """
    name = config.base_model_name_or_path
    if not name:
        raise TlcrackError(f"the adapter's config names no base model: {USE_BASE}")
    named = HubId.parse(name)
    if named is None:
        raise TlcrackError(f"the adapter's base, {name}, is a path on its trainer's machine: {USE_BASE}")
    return _full_precision(replace(named, revision=config.revision or named.revision))


def card_base(model: Source) -> tuple[HubId, list[str]]:
    """The base that a whole model's card names, and notes that say so."""
    bases = _bases(_card(model))
    if len(bases) != 1:
        named = f"{len(bases)} bases" if bases else "no base on the Hub"
        raise TlcrackError(f"{model} is a whole model, and its card names {named} to compare it with: give --base")
    base, notes = _full_precision(bases[0])
    return base, [f"the model is compared with {base}, which its card names: if that is wrong, give --base", *notes]


@contextmanager
def suggesting_a_base(files: AdapterFiles, config: Config) -> Iterator[None]:
    """Where an error asks for a base, name the adapter's card's. It is not loaded unasked, since it may be another."""
    try:
        yield
    except TlcrackError as error:
        if not str(error).endswith(USE_BASE):
            raise
        named = [str(base) for base in _bases(_card(files.source)) if not _QUANTISED.search(base.repo)]
        others = [name for name in named if name != config.base_model_name_or_path]
        if not others:
            raise
        raise TlcrackError(f"{error}, such as its model card's: --base {others[0]}") from error


def config_folder(model: Source) -> Path:
    """The folder of a whole model, with its config.json in it."""
    return model.fetch(["config.json"], USE_BASE) if isinstance(model, HubId) else model


def check_not_gguf(model: Source) -> None:
    """For a base."""
    folder, file = split_file(model)
    names = [file]
    if not file and not (config_folder(folder) / MODEL_CONFIG).is_file():
        names = folder.listing() if isinstance(folder, HubId) else os.listdir(folder)
    if any(name.endswith(".gguf") for name in names):
        raise TlcrackError(f"the base, {model}, is in GGUF, which is read only for adapters: {USE_BASE}")


def is_quantised(folder: Path) -> bool:
    raw = read_json(folder / "config.json", limits.CONFIG_BYTES)
    return isinstance(raw, dict) and bool(raw.get("quantization_config"))


def stamp_of(model: Source) -> str:
    """Changes with a whole model: its commit on the Hub, or its files' sizes and times. They are too large to hash."""
    if isinstance(model, Path):
        files = filter(Path.exists, sorted(model.glob("*.*")))
        return str([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    with suppress(TlcrackError):
        config = str(PurePosixPath(model.subfolder, "config.json"))
        return replace(model, subfolder="").fetch([config], nested=True).name
    return ""


def _full_precision(named: HubId) -> tuple[HubId, list[str]]:
    base = named
    for _ in range(_MOST_COPIES):
        if not (_QUANTISED.search(base.repo) or is_quantised(config_folder(base))):
            note = (
                f"{named} is a quantised copy, so its full-precision base, {base}, is used in its place. "
                "What acts only under the copy's rounding can be missed"
            )
            return base, [note] * (base != named)
        card = _card(base)
        bases = _bases(card)
        if len(bases) != 1 or card.get("base_model_relation", "quantized") != "quantized":
            break
        # The card of a chat model's copy may name the model that the chat model was tuned from.
        if bool(_CHAT.search(base.repo)) != bool(_CHAT.search(bases[0].repo)):
            break
        base = bases[0]
    raise TlcrackError(f"the base, {named}, is a 4-bit or other quantised copy of an unknown model: {USE_BASE}")


def _card(model: Source) -> dict[str, Any]:
    """A model card's metadata. Empty if there is none to be read."""
    with suppress(TlcrackError), blamed_on(f"the card of {model} cannot be read"):
        card = (model.fetch([_CARD, "config.json"]) if isinstance(model, HubId) else model) / _CARD
        if card.is_file():
            limits.check_size(card, card.stat().st_size, limits.CONFIG_BYTES)
            return metadata_load(card) or {}
    return {}


def _bases(card: dict[str, Any]) -> list[HubId]:
    named = card.get("base_model")
    listed = named if isinstance(named, list) else [named]
    return [hub_id for name in listed if isinstance(name, str) and (hub_id := HubId.parse(name))]
