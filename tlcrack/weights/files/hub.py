"""Tell a local path from a Hub id, and fetch the latter."""

import difflib
import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tlcrack.core.errors import TlcrackError, one_line

_PREFIX = "hf://"
_ID = re.compile(
    r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?P<subfolder>(/(?!\.\.?(/|@|$))[^/@\\\n]+)*/?)(@(?P<revision>\w[\w./-]*))?"
)
# The only ownerless ids that count as ids: any other bare word is taken for a path.
_OWNERLESS = {"distilgpt2": "distilbert/distilgpt2"} | {
    name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
}


class _Silent(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


@dataclass(frozen=True)
class HubId:
    repo: str
    subfolder: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> HubId | None:
        """`owner/name[@revision]`, or `hf://owner/name[/subfolder][@revision]`."""
        match = _ID.fullmatch(_OWNERLESS.get(name, name).removeprefix(_PREFIX))
        if not match or (match["subfolder"].strip("/") and not name.startswith(_PREFIX)):
            return None
        return cls(match["repo"], match["subfolder"].strip("/"), match["revision"])

    def __str__(self) -> str:
        """As `parse` reads it."""
        path = f"{_PREFIX}{self.repo}/{self.subfolder}" if self.subfolder else self.repo
        return f"{path}@{self.revision}" if self.revision else path

    def listing(self) -> list[str]:
        """The names of its files, at any depth. Offline, none."""
        with suppress(Exception):
            listed = snapshot_download(self.repo, revision=self.revision, dry_run=True, tqdm_class=_Silent)
            return [
                file.filename.removeprefix(self._prefix) for file in listed if file.filename.startswith(self._prefix)
            ]
        return []

    @property
    def _prefix(self) -> str:
        return f"{self.subfolder}/".lstrip("/")

    def fetch(self, patterns: Sequence[str], advice: str = "check the name", nested: bool = False) -> Path:
        """Download the files that match, and give their folder. On the Hub, `*` also matches a slash."""
        prefix = glob.escape(self._prefix)
        chosen: dict[str, Any] = {"allow_patterns": [prefix + pattern for pattern in patterns]}
        chosen["ignore_patterns"] = None if nested else [f"{prefix}*/*"]
        try:
            return Path(
                snapshot_download(self.repo, revision=self.revision, tqdm_class=_Silent, **chosen), self.subfolder
            )
        except errors.GatedRepoError as error:
            raise TlcrackError(f"{self.repo} is gated: accept its terms on the Hub and run `hf auth login`") from error
        except errors.RevisionNotFoundError as error:
            raise TlcrackError(f"{self.repo} has no revision {self.revision}") from error
        except errors.RepositoryNotFoundError as error:
            raise TlcrackError(f"{self.repo} is not on the Hub, or is private: {advice}") from error
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
            raise TlcrackError(
                f"{self.repo} is not cached, and the Hub is offline or would not give it: {advice}"
            ) from error
        except Exception as error:
            raise TlcrackError(f"{self.repo} could not be fetched ({one_line(error)}): {advice}") from error


Source = Path | HubId


def resolve(name: str | os.PathLike[str], *, revision: str | None = None, subfolder: str | None = None) -> Source:
    """What the user named. Whatever could be a mistyped path stays on this machine."""
    text = os.fspath(name)
    if text and os.path.exists(os.path.expanduser(text)):
        if revision:
            raise TlcrackError(f"{text} is a local path, and only a Hub id has revisions")
        return Path(text, subfolder or "").expanduser()
    hub_id = HubId.parse(text) if isinstance(name, str) else None
    if hub_id is None:
        raise TlcrackError(f"{text} does not exist: give a path, or a Hub id as {_PREFIX}owner/name")
    owner, _, rest = text.partition("/")
    looks_local = difflib.get_close_matches(owner, [Path.cwd().name, *os.listdir()], cutoff=0.75)
    if (
        rest
        and not text.startswith(_PREFIX)
        and (looks_local or Path(rest).suffix in (".json", ".safetensors", ".bin", ".gguf"))
    ):
        raise TlcrackError(f"{text} does not exist: if it is a Hub id, write {_PREFIX}{text}")
    parts = [part for part in re.split(r"[/\\]", subfolder or hub_id.subfolder) if part not in ("", ".")]
    return replace(hub_id, revision=revision or hub_id.revision, subfolder="/".join(parts))
