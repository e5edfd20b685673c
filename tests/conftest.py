import json
import os
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from harness.cli import main
from harness.utils.cache import get_cache_root

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test processes share two cores
os.environ.setdefault("RAY_worker_niceness", "0")  # prevents starvation of Ray's workers


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="Run the tests that need a GPU, and no other."
    )


def pytest_configure(config):
    """Hide the GPUs unless `--gpu` is set, since DeepSpeed supports one device type per process."""
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    """Select tests by `--gpu`, and run slow tests first to balance the xdist workers."""
    on_gpu = config.getoption("--gpu")
    items[:] = [item for item in items if bool(item.get_closest_marker("gpu")) == on_gpu]
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Use an empty cache for this test run, and share only the downloads."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    cache.mkdir(exist_ok=True)
    for kind in ("parsers", "programs", "tokenizers"):
        (get_cache_root() / kind).mkdir(parents=True, exist_ok=True)
        try:
            (cache / kind).symlink_to(get_cache_root() / kind)
        except FileExistsError:
            continue
    os.environ["HARNESS_CACHE"] = str(cache)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Run in `tmp_path`, then unload the test's plug-ins, since other tests reuse their names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("harness.fingerprint.code.snapshot_importer._IMPORTER.sources", {})
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    """Do not wait for the disk in this process. Only a power failure would show a difference."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Return a function that runs the CLI in this process and asserts its exit `status`.

    `--debug` also trains in this process, as under a debugger, to avoid subprocess import time.
    """
    monkeypatch.setattr("harness.sweep.debug.is_debugger_attached", lambda: True)

    def run_cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["harness", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            main()
        outcome = Outcome(raised.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.out + outcome.err
        assert "--debug" in arguments or "Traceback" not in outcome.err
        return outcome

    return run_cli


@pytest.fixture(scope="session")
def fork_server_variables(private_cache):
    from support.fork_server import run_shared_fork_server

    with run_shared_fork_server() as variables:
        yield variables


@pytest.fixture
def fork_server(fork_server_variables, monkeypatch):
    """Fork the test's sweeps and workers from one process that has imported their libraries.

    Omit this fixture to test start-up or exit, or a variable that a library reads on import.
    """
    for name, value in fork_server_variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def empty_figures(monkeypatch):
    """Build figures in this process as usual, but skip their slow rendering: the files are empty."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def workspace(cli):
    from support.workspace import Workspace

    instance = Workspace(cli)
    yield instance
    instance.unload_modules()
