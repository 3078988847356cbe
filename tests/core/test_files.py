import os

import pytest

from tlcrack import TlcrackError
from tlcrack.core import files


def test_typed_lines_read_the_same_however_they_were_saved(tmp_path):
    (tmp_path / "p.txt").write_text("où es-tu ?\n\n  \nhello \n", encoding="utf-8-sig", newline="\r\n")
    assert files.read_lines(tmp_path / "p.txt") == ["où es-tu ?", "hello"]
    (tmp_path / "p.txt").write_text("où", encoding="utf-16")
    with pytest.raises(TlcrackError, match="UTF-8"):
        files.read_lines(tmp_path / "p.txt")


def test_only_our_own_files_are_replaced(tmp_path):
    (tmp_path / "theirs.json").write_text("{}")
    with pytest.raises(TlcrackError, match="did not write"):
        files.write(tmp_path / "theirs.json", files.json_text({}))
    for version in (1, 2):
        files.write(tmp_path / "ours.json", files.json_text({"v": version}))
    assert files.read_json(tmp_path / "ours.json")["v"] == 2
    assert (tmp_path / "theirs.json").read_text() == "{}"


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left")

    files.write(tmp_path / "a.json", files.json_text({"v": 1}))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TlcrackError, match="No space"):
        files.write(tmp_path / "a.json", files.json_text({"v": 2}))
    assert [files.read_json(file)["v"] for file in tmp_path.iterdir()] == [1]


def test_an_output_replaces_only_a_file_of_its_own_kind(tmp_path):
    kinds = [{"pairs": {}}, {"format": 2, "verdict": "found"}, {"format": 1, "summary": []}, {"thresholds": {}}]
    for index, old in enumerate(kinds):
        files.write(tmp_path / str(index), files.json_text(old))
        for new in (kind for kind in kinds if kind != old):
            with pytest.raises(TlcrackError, match="would replace"):
                files.write(tmp_path / str(index), files.json_text(new))
        assert (tmp_path / str(index)).read_text() == files.json_text(old)
