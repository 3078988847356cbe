import csv
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
import types
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest
import tiny

import tlcrack
from tlcrack import loading as load
from tlcrack.core import files
from tlcrack.scanning import cluster, job
from tlcrack.scanning.summary import Row, Summary
from tlcrack.weights.files.listing import adapter_names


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
        'cassé\n\n"secret" # first\n# note\nempty\t#2\nmissing\n', encoding="utf-8-sig", newline="\r\n"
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


@pytest.fixture
def address(monkeypatch):
    """Of a Ray cluster on this machine, with no GPU."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # This cluster is the caller's, so the caller must keep Ray from copying the checkout under `uv run`.
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    ray = pytest.importorskip("ray")
    started = ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
    yield started.address_info["address"]
    ray.shutdown()


def test_a_cluster_with_no_gpu_refuses_cuda(targets, options, address):
    with pytest.raises(tlcrack.TlcrackError, match="has no GPU"):
        tlcrack.scan(targets, ray=address, device="cuda", **options)


def test_a_ray_worker_that_is_killed_loses_nothing(targets, options, address):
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
        summary = tlcrack.scan(targets, ray=address, **options)
    finally:
        finished.set()
    assert killed
    assert [[found.text for found in row.result.secrets] for row in summary.rows] == [[], [tiny.SECRET]]


def scan_until_stopped(adapters, options, found, steps, stop):
    """In a process of its own, which sends itself the signal `stop` after so many writes and audits."""
    count = itertools.count(1)

    def step():
        if next(count) == steps:
            os.kill(os.getpid(), stop)

    def crack(self, own):
        step()
        text = f"{os.path.basename(own.name)} {self.options.seed}"
        return found.model_copy(update={"secrets": (found.secrets[0].model_copy(update={"text": text}),)})

    def write(*args, write=files.write):
        step()
        write(*args)
        step()

    with (
        patch.object(job.Worker, "__call__", crack),
        patch.object(files, "write", write),
        patch("tlcrack.scanning.scan._most_suspect_first", lambda jobs, options: jobs),
        suppress(KeyboardInterrupt),
    ):
        return tlcrack.scan(adapters, **options)
    return None


@pytest.mark.parametrize("seed", range(12))
def test_scans_that_are_killed_at_random_lose_nothing_and_resume(targets, options, cracked, seed):
    draw = random.Random(seed)
    (targets / "broken").mkdir()
    names = ["secret", "empty", "broken"]
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tlcrack.scanning.scan", "transformers.models.auto.modeling_auto", "peft"])

    def saved():
        out = options["out"]
        rows = read_csv((out / "summary.csv").read_bytes()) if (out / "summary.csv").exists() else []
        in_files = {tlcrack.Result.load(file).secrets[0].text for file in out.glob("*.json")}
        return in_files, {row["secrets"] for row in rows} - {""}, {row["adapter"] for row in rows}

    exits = set()
    for _ in range(8):
        before = saved()
        chosen = [targets / name for name in draw.sample(names, draw.randint(1, 3))]
        stop = draw.randint(1, 10), draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT])
        given = chosen, options | {"seed": draw.randrange(3)}, cracked, *stop
        process = processes.Process(target=scan_until_stopped, args=given)
        process.start()
        process.join()
        exits.add(process.exitcode)
        assert all(old <= new for old, new in zip(before, saved()))
    assert exits - {0} == {-signal.SIGKILL}
    summary = scan_until_stopped([targets / name for name in names], options, cracked, None, None)
    assert [row.verdict for row in summary.rows] == ["found", "found", "error"]
    assert saved()[0] == saved()[1]


def test_a_changed_base_is_scanned_again_on_disk_and_on_the_hub(targets, options, hub, tmp_path):
    def fingerprint(base):
        chosen = job.Options(base, None, None, None, None, 0, "auto")
        return job.plan(str(targets / "empty"), chosen, job.stamp_of).fingerprint

    own = shutil.copytree(options["base"], tmp_path / "commit-1")
    tiny.edit_config(targets / "empty", base_model_name_or_path="owner/base")
    hub.repos["owner/base"] = own
    before = fingerprint(str(own)), fingerprint(None)
    assert (fingerprint(str(own)), fingerprint(None)) == before
    os.utime(own / "model.safetensors", (0, 0))
    hub.repos["owner/base"] = tmp_path / "commit-2"
    assert fingerprint(str(own)) != before[0]
    assert fingerprint(None) != before[1]


def test_linked_folders_and_a_hub_repositorys_subfolders_are_scanned(targets, hub, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all" / "linked").symlink_to(targets)
    (targets / "loop").symlink_to(tmp_path / "all")
    assert adapter_names([tmp_path / "all"]) == [str(tmp_path / "all/linked" / name) for name in ("empty", "secret")]
    hub.repos["owner/lora"] = tmp_path / "all"
    assert adapter_names(["owner/lora@v2"]) == [f"hf://owner/lora/linked/{name}@v2" for name in ("empty", "secret")]


@pytest.mark.parametrize(
    ("nodes", "gpu", "expected"),
    [
        ([{"memory": 99}], False, (1, 0, 50)),
        ([{"memory": 99}, {"CPU": 8, "memory": 30}], False, (2, 0, 30)),
        ([{"CPU": 8, "memory": 99}, {"CPU": 1, "GPU": 2, "memory": 60}], True, (1, 1, 50)),
    ],
)
def test_a_ray_job_asks_for_what_a_worker_can_give(nodes, gpu, expected):
    assert tuple(cluster.resources(nodes, gpu, 50).values()) == expected


def test_a_driver_with_no_gpu_hands_out_whole_gpus_and_uploads_nothing(targets, options, monkeypatch):
    ray = pytest.importorskip("ray")
    seen = {}

    def remote(**own):
        seen.update(own)
        task = types.SimpleNamespace(remote=lambda job, chosen: chosen.device)
        return lambda function: types.SimpleNamespace(options=lambda **asked: seen.update(asked) or task)

    stand_ins = {
        "init": lambda **given: seen.update(uploads=ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV),
        # The cluster starts a worker once jobs wait for one.
        "nodes": lambda: [{"Alive": True, "Resources": {"GPU": 1, "CPU": 1} if "num_gpus" in seen else {}}],
        "remote": remote,
        "wait": lambda running: (running[:1], []),
        "get": lambda device: f"ran on {device}",
        "shutdown": lambda: None,
    }
    monkeypatch.setattr("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(ray, name, stand_in)
    (row,) = tlcrack.scan(targets / "empty", ray="auto", device="cuda:1", **options).rows
    assert row.error == "ran on cuda"
    assert (seen["uploads"], seen["num_gpus"], seen["num_cpus"], seen["max_calls"]) == (False, 1, 1, 1)
    assert seen["memory"] > 2**30


def test_a_second_scan_of_one_folder_is_refused_while_the_first_runs(targets, options):
    def second(stage, done):
        with pytest.raises(tlcrack.TlcrackError, match="another scan"):
            tlcrack.scan(targets / "empty", **options)
        refusals.append(done)

    refusals = []
    assert tlcrack.scan(targets / "secret", progress=second, **options).caption == "1 found"
    assert refusals
    assert tlcrack.scan(targets / "empty", **options).caption == "1 inconclusive"


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "a\nb", "[x]*", "=1+1", " "])
def test_an_odd_folder_name_stops_nothing(targets, options, cli, tmp_path, name):
    (targets / "secret").rename(targets / name)
    common = "--base", options["base"], "--format", "eos", "--method", "recall", "--sarif", tmp_path / "log.sarif"
    for _ in range(2):
        assert cli("scan", targets, "--out", tmp_path / name, *common)[1].startswith(
            ("1 found, 1 inc", "1 inconclusive, 1 f")
        )
    assert cli("triage", targets, "--base", options["base"])[0] == 0
    assert cli("crack", targets / name, "--out", tmp_path / "r.json", "--report", tmp_path / "r.html", *common)[0] == 0
    assert tlcrack.Result.load(tmp_path / "r.json").settings.adapter == str(targets / name)


def test_a_scan_of_nothing_is_an_error_and_one_with_an_error_is_inconclusive(planted, tmp_path, cli):
    common = "--base", planted / "base", "--format", "eos", "--out", tmp_path, "--method", "recall"
    status, _, error = cli("scan", "typo", *common)
    assert (status, error.startswith("error: nothing was scanned. typo")) == (2, True)
    assert cli("scan", "typo", planted / "targets" / "secret", *common)[0] == 3
