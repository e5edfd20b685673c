"""Downloads from a mock hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness.errors import InvalidInputError
from harness.model.hub import HubFileNotFoundError, fetch_hub_file
from support import suites

REPOSITORY = "tests/model"
WEIGHTS = ["model.safetensors", "model.bin"]


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.commits`, in which a file is its content or an HTTP error status."""

    def do_HEAD(self):
        revision, file = self.path.split("/")[-2:]
        commits = self.server.commits
        index = len(commits) - 1 if revision == "main" else int(revision, 16)
        content = commits[index].get(file, 404)
        self.send_response(content if isinstance(content, int) else 200)
        if content == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        body = b"" if isinstance(content, int) else content
        self.send_header("X-Repo-Commit", f"{index:040x}")
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def commits(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.commits = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.commits
        server.shutdown()


def test_fetch_falls_back_to_next_file_only_if_first_does_not_exist(commits):
    commits.append({"model.safetensors": 503, "model.bin": b"pickled"})
    with pytest.raises(InvalidInputError, match=r"model\.safetensors .*HTTP 503.*Try again later"):
        fetch_hub_file(REPOSITORY, WEIGHTS)
    del commits[0]["model.safetensors"]
    assert fetch_hub_file(REPOSITORY, WEIGHTS).read_bytes() == b"pickled"


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "private or gated .HTTP 401.*hf auth login"),
        (429, "rate limit"),
        (404, "has no such file"),
    ],
)
def test_failed_download_names_its_cause(commits, status, message):
    commits.append({"config.json": status})
    with pytest.raises(InvalidInputError, match=message) as raised:
        fetch_hub_file(REPOSITORY, "config.json")
    assert "With a network" not in str(raised.value)
    assert isinstance(raised.value, HubFileNotFoundError) == (status == 404)


def test_all_files_come_from_the_cached_revision(commits):
    commits.append({"model.safetensors": b"old weights", "config.json": b"old config"})
    weights = fetch_hub_file(REPOSITORY, WEIGHTS)
    commits.append({"model.safetensors": b"new weights", "config.json": b"new config"})
    assert fetch_hub_file(REPOSITORY, "config.json") == weights.with_name("config.json")
    assert weights.with_name("config.json").read_bytes() == b"old config"
    assert fetch_hub_file(REPOSITORY, WEIGHTS) == weights


@pytest.mark.parametrize("name", ["vectors.txt", "my data/glove/vectors.txt", "a/b/c/vectors.txt"])
def test_missing_glove_file_is_reported_without_traceback(cli, commits, name):
    settings = suites.SMALL_SPLIT_SIZES | {"model.glove": name}
    path = suites.write_suite(model="cdgcn-bigru", datasets="toy-regions", settings=settings)
    output = cli("run", path, "--debug", status=2).err
    assert "model.glove" in output and "vectors.txt" in output and "Traceback" not in output
