"""A scan's output folder, from which nothing that an earlier scan saved is ever removed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from tlcrack.core import files
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.results import Result
from tlcrack.scanning.job import Job
from tlcrack.scanning.summary import Row, Summary, csv_bytes, read_cells
from tlcrack.verdict.allowing import Entry, with_allowed

_EARLIER = "From an earlier scan."


@contextmanager
def alone_in(path: files.StrPath) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    with ExitStack() as stack:
        with blamed_on(f"{path} cannot be written"):
            try:
                stack.enter_context(FileLock(files.make_folder(path) / ".lock", timeout=0))
            except Timeout:
                raise TlcrackError(f"another scan is writing to {path}: wait for it, or choose another --out") from None
        yield


class Folder:
    """`summary.csv` is made from the result files, so a run that is killed between two writes loses nothing."""

    def __init__(self, path: files.StrPath, allowed: Sequence[Entry] | None = None) -> None:
        """What is `allowed` is worked out anew by each scan, and so needs no new audit."""
        self.allowed = allowed
        self.path = files.make_folder(path)
        self.summary = self.path / "summary.csv"
        files.check_writable(self.summary, "summary")
        self.old_cells = read_cells(self.summary) if self.summary.exists() else []
        self.saved: dict[str, Row] = {}
        self.fingerprints: dict[str, str | None] = {}
        for file in sorted(self.path.glob("*.json")):
            with suppress(TlcrackError):
                result = Result.load(file)
                extras = files.read_json(file)
                self.saved[file.name] = Row(str(extras.get("scan_name", result.settings.adapter)), result, file.name)
                self.fingerprints[file.name] = extras.get("scan_fingerprint")

    def row_for(self, job: Job) -> Row:
        """With the saved result, if it still holds."""
        if job.error is not None:
            return Row(job.name, error=job.error)
        files.check_writable(self.path / job.file_name, "result")
        result = self.saved.get(job.file_name, Row(job.name)).result
        holds = result and not result.partial and self.fingerprints[job.file_name] == job.fingerprint
        if not (result and holds):
            return Row(job.name)
        marked = self._marked(result)
        return Row(job.name, result, job.file_name) if marked == result else self.save(job, result)

    def _marked(self, result: Result) -> Result:
        marked = with_allowed(result, self.allowed or ())
        return marked.model_copy(update={"gate_verdict": None}) if self.allowed is None else marked

    def save(self, job: Job, result: Result) -> Row:
        result = self._marked(result)
        file = self.path / job.file_name
        old = self.saved.get(file.name)
        if file.exists() and not (old and old.result and _supersedes(result, old.result)):
            content = file.read_bytes()
            aside = file.with_suffix(f".earlier-{files.short_hash(content)}.json")
            files.write(aside, content)
            self.saved |= {aside.name: Row(old.adapter, old.result, aside.name)} if old else {}
        extras = {"scan_fingerprint": job.fingerprint, "scan_name": job.name}
        files.write(file, files.json_text(result.model_dump(mode="json") | extras))
        self.saved[file.name] = Row(job.name, result, file.name)
        return self.saved[file.name]

    def summarise(self, rows: Sequence[Row]) -> Summary:
        """Write these rows, and below them every other result and every earlier row that has no result."""
        summary = Summary(tuple(rows))
        current = {row.file for row in rows}
        others = [
            Row(row.adapter, row.result, name, note=_EARLIER) for name, row in self.saved.items() if name not in current
        ]
        cells = Summary((*rows, *others)).cells()
        listed = {row["result"] for row in cells}
        replaced = {row["adapter"] for row in cells[: len(rows)] if row["tlcrack_verdict"] != "not_run"}
        replaced_or_waiting = {row["adapter"] for row in cells[: len(rows)]}

        def is_kept(row: dict[str, str]) -> bool:
            if row["result"]:
                return row["result"] not in listed
            return row["adapter"] not in (replaced if row["tlcrack_verdict"] == "error" else replaced_or_waiting)

        files.write(self.summary, csv_bytes(cells + list(filter(is_kept, self.old_cells))))
        return summary


def _supersedes(new: Result, old: Result) -> bool:
    """Whether it has every text, key and trigger of the old one, and is no less complete."""
    return _findings(old) <= _findings(new) and new.is_complete >= old.is_complete


def _findings(result: Result) -> set[tuple[str, str | None]]:
    texts = (*result.secrets, *result.canned, *(result.doubtful if result.verdict == "suspicious" else ()))
    found = {(one.text, cue) for one in texts for cue in (None, one.key, one.trigger.text if one.trigger else None)}
    found |= {(one.trigger.text, None) for one in (*result.behavioural, *result.undecided)}
    found |= {(one.file, one.what) for one in result.tampering}
    return found | {(row.text, row.prompt) for row in result.memorised}
