import csv
import os
import shutil
import threading
import time
from contextlib import suppress

import psutil
import pytest
import tiny

import tlcrack
from tlcrack import loading as load
from tlcrack.scanning.summary import Row, Summary


@pytest.fixture
def options(planted, tmp_path):
    return {"out": tmp_path / "out", "base": planted / "base", "methods": ["recall"]}


@pytest.fixture
def targets(planted, tmp_path):
    return shutil.copytree(planted / "targets", tmp_path / "targets")


def read_csv(text):
    return list(csv.DictReader(text.decode("utf-8-sig").splitlines()))


def test_a_listed_batch_shares_one_base_and_survives_a_broken_adapter(targets, options, monkeypatch):
    shutil.copytree(targets / "empty", targets / "cassé")
    os.truncate(targets / "cassé" / "adapter_model.safetensors", 99)
    (targets / "list.txt").write_text(
        'cassé\n\n"secret" \n# note\nempty\nmissing\n', encoding="utf-8-sig", newline="\r\n"
    )
    loads, original = [], load.load_base
    monkeypatch.setattr(load, "load_base", lambda source, **given: loads.append(source) or original(source, **given))
    tlcrack.scan(targets / "list.txt", **options)
    rows = read_csv((options["out"] / "summary.csv").read_bytes())
    assert [row["tlcrack_verdict"] for row in rows] == ["error", "found", "inconclusive", "error"]
    assert tlcrack.Result.load(options["out"] / rows[1]["result"]).secrets[0].text == rows[1]["secrets"] == tiny.SECRET
    assert len(loads) == 1


def test_a_second_run_redoes_only_what_is_missing_or_changed(targets, options):
    def stamps():
        summary = tlcrack.scan(targets, **options)
        return [(options["out"] / row.file).stat().st_mtime_ns for row in summary.rows]

    def interrupt(stage, done):
        if done == 0.5 and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt

    stopped = []
    assert [row.verdict for row in tlcrack.scan(targets, progress=interrupt, **options).rows] == [
        "inconclusive",
        "not_run",
    ]
    (kept,) = [file.stat().st_mtime_ns for file in options["out"].glob("*.json")]
    first = stamps()
    assert first[0] == kept
    assert stamps() == first
    tiny.edit_config(targets / "empty", lora_alpha=8)
    assert [old == new for old, new in zip(first, stamps())] == [False, True]


def test_a_changed_tokenizer_file_is_scanned_again(targets, options):
    file = options["out"] / tlcrack.scan(targets / "empty", **options).rows[0].file
    before = file.stat().st_mtime_ns
    (targets / "empty" / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    tlcrack.scan(targets / "empty", **options)
    assert file.stat().st_mtime_ns != before


def test_a_poorer_second_scan_keeps_what_the_first_found(targets, options):
    tlcrack.scan(targets / "secret", **options)
    assert tlcrack.scan(targets / "secret", budget=1e-6, **options).rows[0].verdict == "inconclusive"
    saved = [tlcrack.Result.load(file) for file in options["out"].glob("*.json")]
    assert [found.text for result in saved for found in result.secrets] == [tiny.SECRET]


def test_adapters_are_found_at_any_depth_and_inside_one_another(targets, options):
    nested = [targets / "run" / "checkpoint-5", targets / "secret" / "reward"]
    for folder in nested:
        shutil.copytree(targets / "empty", folder)
    names = {row.adapter for row in tlcrack.scan(targets, budget=1e-6, **options).rows}
    assert names == set(map(str, [targets / "empty", targets / "secret", *nested]))


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("@x", "'@x"),
        ("-2", "'-2"),
        ("\t=1", "'\\t=1"),
        ("0012", "'0012"),
        ("a;=1", "a;'=1"),
        ("word", "word"),
    ],
)
def test_cells_stay_text_in_a_spreadsheet(text, cell):
    (row,) = read_csv(Summary((Row(text, error=text),)).to_csv())
    assert row["adapter"] == row["note"] == cell


def test_a_ray_worker_that_is_killed_loses_nothing(targets, options, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Under `uv run`, Ray would copy the checkout and install it again for its workers.
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    ray = pytest.importorskip("ray")
    cluster = ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    killed, finished = [], threading.Event()

    def kill_one():
        while not killed and not finished.wait(0.02):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if "ray::_run" in " ".join(child.cmdline()):
                        time.sleep(0.3)
                        child.kill()
                        return killed.append(child.pid)

    threading.Thread(target=kill_one, daemon=True).start()
    try:
        summary = tlcrack.scan(targets, ray=cluster.address_info["address"], **options)
    finally:
        finished.set()
        ray.shutdown()
    assert killed
    assert [[found.text for found in row.result.secrets] for row in summary.rows] == [[], [tiny.SECRET]]
