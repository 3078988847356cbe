"""Single tensors of a whole model: by memory map, or by range requests to the Hub."""

import json
import zipfile
from collections.abc import Iterator
from functools import cached_property
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import read_json, replacing
from tlcrack.weights.files.cache import cache_file, cached
from tlcrack.weights.files.hub import HubId, Source
from tlcrack.weights.files.origin import USE_BASE, config_folder, stamp_of
from tlcrack.weights.files.tensors import LENGTH_BYTES

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = "pytorch_model*.bin"
_TIMEOUT_SECONDS = 60


def weights_files(folder: Path) -> list[Path]:
    """Those that transformers loads a whole model from."""
    for single in (_SINGLE, "pytorch_model.bin"):
        if (folder / single).is_file():
            return [folder / single]
        if (index := folder / f"{single}.index.json").is_file():
            return [folder / name for name in sorted(set(_shards(index).values()))]
    return []


def stored_types(file: Path) -> dict[str, torch.dtype]:
    """By key. The tensors are only mapped."""
    tensors = _unpickled(file) if file.suffix == ".bin" else load_file(file)
    return {key: tensor.dtype for key, tensor in tensors.items()}


class Checkpoint:
    """Each tensor is mapped afresh, so it takes memory only while it is held."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.folder = config_folder(source)

    @cached_property
    def files(self) -> dict[str, str]:
        """For each key, the name of the file that holds it."""
        source = self.source
        with blamed_on(f"the weights of {source} cannot be read"):
            if isinstance(source, HubId) and not weights_files(self.folder):
                source.fetch([_INDEX, "config.json"], USE_BASE)
                if not (self.folder / _INDEX).is_file():
                    if header := self._header(_SINGLE)[1]:
                        return dict.fromkeys(header, _SINGLE)
                    source.fetch([f"{_PICKLES}*"], USE_BASE)
            if (self.folder / _INDEX).is_file() and not (self.folder / _SINGLE).is_file():
                return _shards(self.folder / _INDEX)
            if not (files := weights_files(self.folder)):
                raise TlcrackError(f"{source} has no weights: expected {_SINGLE}, or its shards and their index")
            return {key: file.name for file in files for key in stored_types(file)}

    def tensor(self, key: str) -> Tensor:
        file = self.folder / self.files[key]
        with blamed_on(f"{key} of {self.source} cannot be read"):
            if file.suffix == ".bin":
                return _unpickled(file)[key]
            if isinstance(self.source, HubId) and not file.is_file():
                file = self._download(key)
            with safe_open(file, "pt") as tensors:
                return tensors.get_tensor(key)

    @cached_property
    def _commit(self) -> str:
        return stamp_of(self.source)

    def _download(self, key: str) -> Path:
        """One tensor, as a safetensors file of its own in the cache."""
        file = cache_file(f"{self.source} {self._commit} {key}")
        if not file.is_file():
            offset, header = self._header(self.files[key])
            start, stop = header[key]["data_offsets"]
            own = json.dumps({key: header[key] | {"data_offsets": [0, stop - start]}}).encode()
            own += b" " * (-len(own) % LENGTH_BYTES)
            with replacing(file) as draft, draft.open("wb") as stream:
                stream.write(len(own).to_bytes(LENGTH_BYTES, "little") + own)
                stream.writelines(self._range(self.files[key], offset + start, offset + stop))
        return file

    def _header(self, name: str) -> tuple[int, dict[str, Any]]:
        """Where a file's data begins, and the place of each tensor in that. Empty if the Hub has no such file."""

        def fetch() -> Tensor:
            length = int.from_bytes(b"".join(self._range(name, 0, LENGTH_BYTES)), "little")
            limits.check_size(f"the header of {name}", length, limits.HEADER_BYTES)
            text = b"".join(self._range(name, LENGTH_BYTES, LENGTH_BYTES + length)) if length else b"{}"
            return torch.frombuffer(bytearray(text), dtype=torch.uint8)

        text = cached(f"{self.source} {self._commit} header of {name}", fetch).numpy().tobytes()
        return LENGTH_BYTES + len(text), {key: own for key, own in json.loads(text).items() if key != "__metadata__"}

    def _range(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """Nothing if the Hub has no such file."""
        assert isinstance(self.source, HubId)
        url = hf_hub_url(self.source.repo, name, subfolder=self.source.subfolder, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as reply:
            if reply.status_code == HTTPStatus.NOT_FOUND:
                return
            hf_raise_for_status(reply)
            if reply.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise TlcrackError(f"the Hub would not send a part of {name}: run `hf download {self.source.repo}`")
            yield from reply.iter_bytes()


def _shards(index: Path) -> dict[str, str]:
    with blamed_on(f"{index} is not an index of weights"):
        shards: dict[str, str] = read_json(index)["weight_map"]
        if outside := [name for name in set(shards.values()) if PurePosixPath(name.replace("\\", "/")).name != name]:
            raise TlcrackError(f"{index} names {outside[0]}, which is not in its folder")
    return shards


def _unpickled(file: Path) -> dict[str, Tensor]:
    """Files from before torch 1.6 cannot be mapped."""
    return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
