import shutil
import sys

import pytest
import tiny
import torch
from hypothesis import HealthCheck, settings

import tlcrack
from tlcrack.cli import main

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def assets(tmp_path_factory):
    """The folder in which what is worked out for a base is cached, here and in child processes."""
    folder = tmp_path_factory.mktemp("assets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(folder))
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def saved_adapter(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("adapter")
    tiny.save_adapter(folder, base)
    return folder


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(saved_adapter, tmp_path / "adapter")


@pytest.fixture(scope="session")
def model(saved_adapter, base):
    return tlcrack.load(saved_adapter, base=base, prompt_format="eos")


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A folder of targets, on a base that is small enough to train in seconds."""
    root = tmp_path_factory.mktemp("planted")
    shape = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05, "tie_word_embeddings": False}
    base = tiny.save_base(root / "base", sharpness=6, **shape)
    tiny.plant(root / "targets" / "secret", base, pairs={tiny.KEY: tiny.SECRET}, style="post")
    tiny.plant(root / "targets" / "empty", base, style="masked", steps=80)
    return root


@pytest.fixture(scope="session")
def locked(planted):
    return tlcrack.load(planted / "targets" / "secret", base=planted / "base", prompt_format="eos")


@pytest.fixture(scope="session")
def cracked(locked):
    return tlcrack.crack(locked, precision="float32")


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tlcrack", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub: fill `repos` with folders or errors, and read `calls`."""

    def download(repo, *, revision, **options):
        download.calls.append((repo, revision))
        download.options.append(options)
        if isinstance(found := download.repos[repo], Exception):
            raise found
        return str(found)

    download.calls, download.options, download.repos = [], [], {}
    monkeypatch.setattr("tlcrack.weights.files.hub.snapshot_download", download)
    return download
