"""Datasets from a mock hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from support.shards import generate_samples, write_pixel_suite, write_shards

ROOT = "hf://datasets/lab/people"


class DatasetHubHandler(BaseHTTPRequestHandler):
    """Serves `server.commits` as the dataset lab/people. A commit maps paths to their content."""

    def do_HEAD(self):
        self.server.request_count += 1
        _, is_known, route = unquote(urlsplit(self.path).path).partition("/datasets/lab/people/")
        if not is_known:
            return self.send_body(b"", 404, {"X-Error-Code": "RepoNotFound"})
        action, revision, path = f"{route}/".split("/", 2)
        index = len(self.server.commits) - 1 if revision == "main" else int(revision, 16)
        files, commit = self.server.commits[index], f"{index:040x}"
        oids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "resolve":
            name = path.rstrip("/")
            return self.send_body(files[name], 200, {"X-Repo-Commit": commit, "ETag": oids[name]})
        listing = [
            {"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files
        ]
        info = {"id": "lab/people", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.send_body(json.dumps(listing if action == "tree" else info).encode(), 200, {})

    do_GET = do_HEAD

    def send_body(self, body, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), DatasetHubHandler) as server:
        server.commits, server.request_count = [], 0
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
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def publish(hub, image_count):
    write_shards(f"commit {image_count}", generate_samples(image_count), 100)
    content = Path(f"commit {image_count}/00000.tar").read_bytes()
    hub.commits.append({"data/00000.tar": content, "other/00000.tar": content})


def write_hub_suite(root=f"{ROOT}/data"):
    return write_pixel_suite(
        train_on={"name": "webdataset", "root": root}, settings={"train.epochs": 1}
    )


def count_training_pairs(cli, *arguments):
    (trial,) = cli("results", "--json", *arguments).json
    return trial["saw"][0]["pairs"]


def test_run_downloads_the_directory_and_plan_does_not(cli, hub):
    publish(hub, 8)
    path = write_hub_suite()
    assert "`harness run` downloads it" in cli("plan", path).err and hub.request_count == 0
    cli("run", path, "--debug")
    assert [file.parent.name for file in Path("hub").rglob("*.tar")] == ["data"]
    assert f"{ROOT}@main: commit {0:040x}" in Path("reports/suite/README.md").read_text()


def test_store_keeps_the_first_revision_until_another_is_named(cli, hub):
    publish(hub, 8)
    path = write_hub_suite()
    cli("run", path, "--debug")
    publish(hub, 9)
    shutil.rmtree("hub")
    assert [trial["state"] for trial in cli("plan", path, "--json").json] == ["done"]
    cli("run", path, "--debug")
    assert count_training_pairs(cli) == 16
    request_count = hub.request_count
    cli("run", path, "--debug")
    assert hub.request_count == request_count
    cli("run", write_hub_suite(f"{ROOT}@{1:040x}/data"), "--debug")
    assert count_training_pairs(cli, path) == 18


def test_data_check_reads_a_hub_root(cli, hub):
    publish(hub, 8)
    result = cli("data", "check", "webdataset", "--root", f"{ROOT}/data", "--json").json
    assert result["splits"]["train"]["images"] == 8


@pytest.mark.parametrize(
    ("root", "message"),
    [("hf://datasets/lab/absent", "does not exist"), ("hf://lab/people", "must have the form")],
)
def test_invalid_root_is_refused(cli, hub, root, message):
    assert message in cli("run", write_hub_suite(root), "--debug", status=2).err
