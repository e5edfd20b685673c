"""Tests of the store on a real S3 server: SeaweedFS from conda-forge, on loopback."""

import json
import os
import pkgutil
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import rattler
import s3fs
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

import harness
from harness.errors import InvalidInputError
from harness.store import locks
from harness.store.directory import Directory
from harness.store.store import CURVE_FILE, Store
from harness.train.execute import execute_job
from harness.utils.cache import get_or_build_entry
from harness.utils.conda import fetch_package
from harness.worker.attempt import AttemptStatus, run_attempt
from harness.worker.calls import exhaust_generator
from support import suites
from support.processes import Command, find_free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = get_or_build_entry(
        "programs",
        "seaweedfs",
        lambda destination: fetch_package("seaweedfs", str(rattler.Subdir.current()), destination),
        is_download=True,
    )
    directory = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{role}.port{kind}": find_free_port()
        for role in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [
        program / "bin/weed",
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={directory}",
    ]
    command += [
        f"-s3.config={directory}/s3.json",
        "-master.volumeSizeLimitMB=64",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        pytest.MonkeyPatch.context() as patch,
        (directory / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=directory) as server,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        patch.setenv("AWS_ACCESS_KEY_ID", "key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")

        def is_ready():
            assert server.poll() is None, (directory / "log").read_text()
            with suppress(Exception):
                filesystem = Directory.from_location("s3://bucket").fs
                filesystem.makedirs("bucket", exist_ok=True)
                # A fresh server takes one write at a time before it can take many at once.
                filesystem.pipe({f"bucket/ready/{number}": b"yes" for number in range(16)})
                return True

        try:
            wait_until(is_ready)
            yield server
        finally:
            server.kill()


@pytest.fixture
def bucket(server):
    return "s3://bucket"


@pytest.fixture
def remote_directory(bucket, request):
    return Directory.from_location(bucket) / request.node.name


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)


@contextmanager
def suspend_process(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def advance_lock_clock(monkeypatch, seconds):
    """Advance only the lock module's clock by `seconds`. Request signing needs the real clock."""
    previous_time = locks.time.time
    clock = SimpleNamespace(
        time=lambda: previous_time() + seconds, monotonic=time.monotonic, sleep=time.sleep
    )
    monkeypatch.setattr(locks, "time", clock)


def make_failing_request(code, status):
    """Return a request function that raises the s3fs error for `code` and HTTP `status`."""

    def raise_error(*_, **__):
        response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        raise translate_boto_error(ClientError(response, "PutObject"))

    return raise_error


@pytest.mark.usefixtures("fork_server")
def test_s3_sweep_can_be_stopped_resumed_reported_and_loaded(cli, bucket):
    path, uri = (
        suites.write_tiny_suite(seeds=[0, 1], settings={"train.epochs": 10, "model.pause": 0.4}),
        f"{bucket}/my runs",
    )
    directory = Store(uri).get_directory(suites.plan_suite(path).trials[0].record)
    with Command("run", path, "--store", uri) as sweep:
        sweep.wait_until(lambda: directory.get_size(CURVE_FILE))
        sweep.process.send_signal(signal.SIGTERM)
        sweep.finish(130)
    cli("run", path, "--store", uri, "--debug")
    assert b"Resuming" in directory.read("log.txt") and not Path("runs").exists()
    s3_results = cli("results", "--json", "--store", uri).json
    cli("run", path, "--debug", "--set", "model.pause=0")
    assert suites.index_test_metrics(s3_results) == suites.index_test_metrics(
        cli("results", "--json").json
    )
    assert harness.load(s3_results[0]["trial"], uri, [suites.TINY]).encode_texts(["a coat"])[
        "global"
    ].shape == (1, 32)
    assert "tiny" in cli("report", "--store", uri).out
    assert "Removed" in cli("prune", path, "--set", "seeds=0", "--store", uri, "--yes").out


def test_exactly_one_concurrent_caller_acquires_lock(bucket):
    directory = Store(bucket).root / "contested"
    with ExitStack() as stack:

        def try_acquire(_):
            with suppress(locks.LockHeldError):
                stack.enter_context(locks.acquire_lock(directory))
                return True

        assert list(ThreadPoolExecutor(8).map(try_acquire, range(8))).count(True) == 1
    assert not locks.is_locked(directory)


def test_lease_is_renewed_while_held_and_expires_otherwise(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)
    directory = Store(bucket).root / "leased"
    with locks.acquire_lock(directory):
        time.sleep(4)
        assert locks.is_locked(directory)
    (directory / "claims").write("2", str(time.time() + 2))
    with pytest.raises(locks.LockHeldError), locks.acquire_lock(directory):
        pass
    wait_until(lambda: not locks.is_locked(directory))
    with locks.acquire_lock(directory):
        assert (directory / "claims").list_names() == ["1", "2", "3"]


def test_verifying_active_lease_makes_no_request(remote_directory, monkeypatch):
    requests = []
    with locks.acquire_lock(remote_directory) as lock, monkeypatch.context() as patch:
        patch.setattr(
            remote_directory.fs, "_call_s3", lambda *request, **_: requests.append(request)
        )
        lock.verify_held()
    assert requests == []


def test_expired_uncontested_lease_is_reacquired(remote_directory, monkeypatch):
    with locks.acquire_lock(remote_directory) as lock:
        advance_lock_clock(monkeypatch, 60)
        assert not locks.is_locked(remote_directory)
        lock.verify_held()
        with pytest.raises(locks.LockHeldError), locks.acquire_lock(remote_directory):
            pass
    assert not locks.is_locked(remote_directory)


def test_contender_with_stale_read_loses_to_reacquiring_holder(remote_directory, monkeypatch):
    with locks.acquire_lock(remote_directory) as lock:
        advance_lock_clock(monkeypatch, 60)
        stale_lease = locks._read_newest_lease(remote_directory / "claims")
        lock.verify_held()
        monkeypatch.setattr(locks, "_read_newest_lease", lambda _: stale_lease)
        with pytest.raises(locks.LockHeldError), locks.acquire_lock(remote_directory):
            pass
        lock.verify_held()


def test_lost_lease_is_never_reacquired_or_rewritten(remote_directory, monkeypatch):
    leases = remote_directory / "claims"
    with locks.acquire_lock(remote_directory) as first:
        advance_lock_clock(monkeypatch, 60)
        with locks.acquire_lock(remote_directory) as second:
            with pytest.raises(locks.LockHeldError, match="newer lease"):
                first.verify_held()
            second.verify_held()
        before = leases.read_all(["1", "2", "3"])
        with pytest.raises(locks.LockHeldError):
            first.verify_held()
    assert leases.read_all(["1", "2", "3"]) == before


def test_renewal_after_lease_expiry_is_invalid(remote_directory, monkeypatch):
    write = remote_directory.fs.pipe_file

    def write_after_expiry(path, content, **options):
        monkeypatch.setattr(remote_directory.fs, "pipe_file", write)
        advance_lock_clock(monkeypatch, 15)
        with locks.acquire_lock(remote_directory):
            write(path, content, **options)

    with locks.acquire_lock(remote_directory) as lock:
        advance_lock_clock(monkeypatch, 16)
        monkeypatch.setattr(remote_directory.fs, "pipe_file", write_after_expiry)
        lock._renew()
        with pytest.raises(locks.LockHeldError):
            lock.verify_held()


def test_lease_takeover_due_to_clock_skew_is_detected(remote_directory, short_leases):
    def is_lost():
        try:
            lock.verify_held()
        except locks.LockHeldError:
            return True
        return False

    with locks.acquire_lock(remote_directory) as lock:
        (remote_directory / "claims").write("2", str(time.time() + 3600))
        wait_until(is_lost)
    assert locks.is_locked(remote_directory)


LOCK_HOLDER_SCRIPT = """
import sys
from harness.store import locks
from harness.store.directory import Directory

locks.LEASE_SECONDS = 3
with locks.acquire_lock(Directory.from_location(sys.argv[1])) as held:
    print("holding", flush=True)
    input()
    try:
        held.verify_held()
    except locks.LockHeldError:
        print("lost")
"""


def test_suspended_holder_detects_lease_takeover(remote_directory):
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, remote_directory.uri]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        ExitStack() as stack,
    ):
        assert holder.stdout.readline() == b"holding\n"
        with suspend_process(holder):
            wait_until(lambda: not locks.is_locked(remote_directory))
            stack.enter_context(locks.acquire_lock(remote_directory))
        output, _ = holder.communicate(b"\n")
        assert output == b"lost\n"
        assert locks.is_locked(remote_directory)


def test_holder_keeps_lock_through_outage_longer_than_lease(remote_directory, server, short_leases):
    with locks.acquire_lock(remote_directory) as lock, ThreadPoolExecutor(1) as pool:
        with suspend_process(server):
            time.sleep(locks.LEASE_SECONDS)
            verification = pool.submit(lock.verify_held)
        verification.result()
        assert locks.is_locked(remote_directory)


def test_expired_lease_fails_verification_during_outage(remote_directory, monkeypatch):
    monkeypatch.setattr(locks, "OUTAGE_TIMEOUT_SECONDS", 0)
    with locks.acquire_lock(remote_directory) as lock:
        advance_lock_clock(monkeypatch, 60)
        with monkeypatch.context() as patch:
            patch.setattr(
                remote_directory.fs, "_call_s3", make_failing_request("ServiceUnavailable", 503)
            )
            with pytest.raises(locks.LockHeldError, match="outage"):
                lock.verify_held()
        lock.verify_held()
        assert locks.is_locked(remote_directory)


def test_failed_release_preserves_original_exception(remote_directory, monkeypatch):
    with pytest.raises(ZeroDivisionError), locks.acquire_lock(remote_directory):
        monkeypatch.setattr(
            remote_directory.fs, "pipe_file", make_failing_request("ServiceUnavailable", 503)
        )
        raise ZeroDivisionError


def test_hanging_release_preserves_return_value(remote_directory, server, short_leases):
    def run_locked(outage):
        with locks.acquire_lock(remote_directory):
            outage.enter_context(suspend_process(server))
            return "done"

    with ExitStack() as outage:
        assert run_locked(outage) == "done"


def test_conditional_write_conflict_raises_lock_held_error(remote_directory, monkeypatch):
    monkeypatch.setattr(
        remote_directory.fs, "pipe_file", make_failing_request("ConditionalRequestConflict", 409)
    )
    with pytest.raises(locks.LockHeldError), locks.acquire_lock(remote_directory):
        pass


def test_forbidden_write_raises_permission_error(remote_directory, monkeypatch):
    monkeypatch.setattr(remote_directory.fs, "pipe_file", make_failing_request("AccessDenied", 403))
    with pytest.raises(PermissionError), locks.acquire_lock(remote_directory):
        pass


def test_duplicated_write_still_acquires_lease(remote_directory, monkeypatch):
    write = remote_directory.fs.pipe_file

    def write_twice(*arguments, **options):
        write(*arguments, **options)
        write(*arguments, **options)

    monkeypatch.setattr(remote_directory.fs, "pipe_file", write_twice)
    with locks.acquire_lock(remote_directory) as lock:
        lock.verify_held()
        assert (remote_directory / "claims").list_names() == ["1"]


def test_conditional_write_check_passes_and_leaves_no_files(remote_directory):
    locks.require_exclusive_locks(remote_directory)
    assert remote_directory.list_names() == []


def test_client_without_conditional_writes_is_rejected(remote_directory, monkeypatch):
    write = remote_directory.fs.pipe_file
    monkeypatch.setattr(
        remote_directory.fs, "pipe_file", lambda path, content, **_: write(path, content)
    )
    with pytest.raises(InvalidInputError, match=r"replaced an existing object\. Upgrade s3fs"):
        locks.require_exclusive_locks(remote_directory)
    assert remote_directory.list_names() == []


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [("NotImplemented", 501, "no conditional writes"), ("AccessDenied", 403, "written to")],
)
def test_conditional_write_check_reports_server_error(
    remote_directory, monkeypatch, code, status, message
):
    monkeypatch.setattr(remote_directory.fs, "pipe_file", make_failing_request(code, status))
    with pytest.raises(InvalidInputError, match=message):
        locks.require_exclusive_locks(remote_directory)


def test_missing_bucket_is_reported(cli, bucket):
    output = cli("report", "--store", "s3://elsewhere/runs", status=2).err
    assert "s3://elsewhere/runs" in output


def test_merge_and_delete_work_on_s3(cli, bucket):
    path, uri = suites.write_tiny_suite(seeds=[0, 1]), f"{bucket}/shared"
    cli("run", path, "--debug")
    trials = cli("results", "--json").json
    assert "Added 2 trials" in cli("merge", "runs", "--store", uri).out
    cli("delete", trials[0]["trial"], "--store", uri, "--yes")
    assert not any(trials[0]["trial"] in name for name in Store(uri).root.list_files())
    cli("merge", uri, "--store", "back")
    assert suites.index_test_metrics(
        cli("results", "--json", "--store", "back").json
    ) == suites.index_test_metrics(trials[1:])
    assert (Store("back").sources.get_main_path(trials[1]["code"]) or "").endswith("tiny.py")


@pytest.mark.parametrize("suspended_in", ["Trainer.evaluate", "_store_weights", "_run_test"])
def test_worker_stops_writing_after_losing_lease(remote_directory, monkeypatch, suspended_in):
    store = Store(remote_directory.uri)
    job = (
        suites.plan_suite(
            suites.write_tiny_suite(settings={"train.epochs": 1}), store=remote_directory.uri
        )
        .trials[0]
        .job
    )
    trial_directory = store.get_directory(job.record)
    target = f"harness.train.execute.{suspended_in}"
    original = pkgutil.resolve_name(target)
    snapshots = []

    def read_files():
        names = [name for name in trial_directory.list_files() if not name.startswith("claims/")]
        return dict(zip(names, trial_directory.read_all(names), strict=True))

    def run_job():
        return exhaust_generator(
            run_attempt(job, store, lambda job, store, _: execute_job(job, store))
        )

    def run_competing_worker(*arguments):
        monkeypatch.setattr(target, original)
        advance_lock_clock(monkeypatch, 60)
        assert run_job().status is AttemptStatus.DONE
        snapshots.append(read_files())
        return original(*arguments)

    monkeypatch.setattr(locks._Lease, "renew_until", lambda *_: None)  # suspended with its process
    monkeypatch.setattr(target, run_competing_worker)
    assert run_job().status is AttemptStatus.LOCKED
    assert snapshots == [read_files()] and store.reload_record(job.record).state == "done"


def test_large_download_recovers_from_truncated_response(remote_directory, monkeypatch):
    content = os.urandom(60 << 20)
    remote_directory.write("large", content)
    upstream = ("127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))
    truncations = []

    class TruncatingProxy(socketserver.BaseRequestHandler):
        def handle(self):
            byte_count = 0
            with socket.create_connection(upstream) as server, suppress(OSError):
                while True:
                    source = select.select([self.request, server], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (self.request if source is server else server).sendall(data)
                    byte_count += len(data)
                    if byte_count > 20 << 20 and not truncations:
                        truncations.append(byte_count)
                        return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), TruncatingProxy) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        client = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setattr("harness.store.directory._get_filesystem", lambda _: client)
        try:
            with remote_directory.open_for_reading("large") as path:
                assert path.read_bytes() == content and truncations
        finally:
            proxy.shutdown()
