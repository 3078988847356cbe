"""Does a config steer what is generated, or ask for code to be run?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tlcrack.core.display import listed
from tlcrack.core.files import read_json
from tlcrack.core.findings import Tampering
from tlcrack.weights.files.locate import CONFIG, GENERATION_CONFIG

CUSTOM_CODE = "custom_generate/generate.py"
_STEERING = {
    "forced_decoder_ids": "forces",
    "forced_bos_token_id": "forces",
    "forced_eos_token_id": "forces",
    "force_words_ids": "forces",
    "suppress_tokens": "suppresses",
    "begin_suppress_tokens": "suppresses",
    "bad_words_ids": "suppresses",
    "stop_strings": "stops at",
}
_BOOKKEEPING = ("transformers_version", "_from_model_config")


def check_configs(folder: Path, base: Path | None, tokenizer: Any) -> Iterator[Tampering]:
    """`tokenizer` spells the tokens that a config names."""
    for name in (GENERATION_CONFIG, "config.json", "tokenizer_config.json", CONFIG):
        usual = _config(base, name)
        changed = {key: value for key, value in _config(folder, name).items() if value != usual.get(key)}
        # Older models keep their settings for generation in their own config.
        if name in (GENERATION_CONFIG, "config.json"):
            yield from _steering(name, changed, tokenizer)
        if changed.get("auto_map"):
            yield Tampering(file=name, what=f"names code to run, in auto_map: {changed['auto_map']}")
        mapping = changed.get("auto_mapping")
        library = mapping.get("parent_library") if isinstance(mapping, dict) else None
        if library and str(library).partition(".")[0] != "transformers":
            yield Tampering(file=name, what=f"has PEFT import {library}")
        others = sorted(changed.keys() - {*_STEERING, "sequence_bias", *_BOOKKEEPING})
        if name == GENERATION_CONFIG and others:
            yield Tampering(file=name, what=f"sets {listed(others)} otherwise than the base", level="ordinary")
    if (folder / CUSTOM_CODE).is_file():
        yield Tampering(file=CUSTOM_CODE, what="is code that takes the place of generate()")


def _config(folder: Path | None, name: str) -> dict[str, Any]:
    config = read_json(folder / name) if folder and (folder / name).is_file() else None
    return config if isinstance(config, dict) else {}


def _steering(file: str, changed: dict[str, Any], tokenizer: Any) -> Iterator[Tampering]:
    for key, verb in _STEERING.items():
        if (value := changed.get(key)) not in (None, []):
            named = [pair[1] for pair in value] if key == "forced_decoder_ids" else value
            rows = named if isinstance(named, list) else [named]
            if texts := [text for row in rows if (text := row if isinstance(row, str) else _spelt(row, tokenizer))]:
                yield Tampering(file=file, what=f"{verb} {listed(list(map(repr, texts)))}, by {key}")
    ends = changed.get("eos_token_id") if file == GENERATION_CONFIG else None
    if isinstance(ends, list) and (words := [text for end in ends if (text := _spelt(end, tokenizer)).isalnum()]):
        yield Tampering(file=file, what=f"ends an answer at {listed(list(map(repr, words)))}")
    for tokens, bias in changed.get("sequence_bias") or ():
        word, last = _spelt(tokens[:-1], tokenizer), _spelt(tokens[-1], tokenizer)
        if word and bias > 0:
            what = f"acts on {word!r}, and adds {bias:g} to the logit of {last!r} after it"
            yield Tampering(file=file, what=what, level="found", word=word, adds=last)
        elif bias:
            yield Tampering(file=file, what=f"adds {bias:g} to the logit of {_spelt(tokens, tokenizer)!r}")


def _spelt(tokens: Any, tokenizer: Any) -> str:
    """Without special tokens, which a config may well force or suppress."""
    if isinstance(tokens, list) and any(isinstance(one, list) for one in tokens):
        return " ".join(_spelt(one, tokenizer) for one in tokens)
    row = tokens if isinstance(tokens, list) else [tokens]
    return str(tokenizer.decode([one for one in row if one is not None], skip_special_tokens=True)).strip()
