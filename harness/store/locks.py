"""Exclusive locks on store directories. A lock is released when its process exits."""

import errno
import fcntl
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from harness.errors import InvalidInputError, format_error

from .directory import Directory

LEASE_SECONDS = 30.0
OUTAGE_TIMEOUT_SECONDS = 300.0  # how long the holder of an expired lease waits for the store
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class LockHeldError(Exception):
    """Another process holds the lock, or may hold it."""


class DirectoryLock:
    """A held lock, as yielded by `acquire_lock`."""

    fence: Callable[[], None] | None = None
    """Raises `LockHeldError` if another process has taken over. It can be sent to other processes."""

    def verify_held(self) -> None:
        """Raise `LockHeldError` unless the lock is still held. Cheap enough for every write.

        A file lock is held as long as its file is open, so only a lease needs a check.
        """


def acquire_lock(directory: Directory) -> AbstractContextManager[DirectoryLock]:
    """Return a context manager that locks `directory`, or raises `LockHeldError`."""
    return _hold_file_lock(directory) if directory.is_local else _hold_lease(directory / "claims")


def is_locked(directory: Directory) -> bool:
    if not directory.is_local:
        _, is_active = _read_newest_lease(directory / "claims")
        return is_active
    try:
        with Path(directory.get_path("claim")).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def require_exclusive_locks(directory: Directory) -> None:
    """Raise `InvalidInputError` unless a lock under `directory` excludes a second one."""
    test_directory = directory / f".claim-check-{secrets.token_hex(8)}"
    try:
        if directory.is_local:
            _require_flock(test_directory)
        else:
            _require_conditional_writes(test_directory)
    except _NotExclusiveError as error:
        raise InvalidInputError(
            f"Two sweeps could train the same trial in {directory.uri}: {error}"
        ) from error
    except Exception as error:  # S3 clients raise many exception types with no common base class
        raise InvalidInputError(
            f"Cannot acquire a lock in {directory.uri} ({format_error(error)}). "
            "Check that the store can be reached and written to."
        ) from error


class _NotExclusiveError(Exception):
    """The storage does not provide exclusive locks. The message gives the cause and the remedy."""


def _require_flock(test_directory: Directory) -> None:
    remedy = "Mount it with locking enabled (Lustre's option is `flock`), or use another --store."
    try:
        with (
            _hold_file_lock(test_directory),
            suppress(LockHeldError),
            _hold_file_lock(test_directory),
        ):
            raise _NotExclusiveError(f"its file system grants one flock twice. {remedy}")
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        raise _NotExclusiveError(
            f"its file system has no flock ({error.strerror}). {remedy}"
        ) from error
    finally:
        test_directory.remove_all()


def _require_conditional_writes(test_directory: Directory) -> None:
    remedy = "Upgrade s3fs and aiobotocore, or use a server that supports If-None-Match."
    try:
        _create_if_absent(test_directory, "lease", b"first")
        if _create_if_absent(test_directory, "lease", b"second") != b"first":
            raise _NotExclusiveError(f"a conditional write replaced an existing object. {remedy}")
    except OSError as error:
        if _get_http_status(error) != HTTPStatus.NOT_IMPLEMENTED:
            raise
        raise _NotExclusiveError(f"its server has no conditional writes. {remedy}") from error
    finally:
        with suppress(Exception):  # a failed cleanup must not hide the result of the check
            test_directory.remove("lease")
            test_directory.remove("")  # some servers keep an empty directory


@contextmanager
def _hold_file_lock(directory: Directory) -> Iterator[DirectoryLock]:
    Path(directory.uri).mkdir(parents=True, exist_ok=True)
    with Path(directory.get_path("claim")).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockHeldError from None
        yield DirectoryLock()


@contextmanager
def _hold_lease(lease_directory: Directory) -> Iterator[DirectoryLock]:
    number, is_active = _read_newest_lease(lease_directory)
    if is_active:
        raise LockHeldError
    lease = _Lease(lease_directory, number)
    lease.acquire_next()
    stop_event = threading.Event()
    renewal_thread = threading.Thread(target=lease.renew_until, args=[stop_event], daemon=True)
    renewal_thread.start()
    try:
        yield lease
    finally:
        stop_event.set()
        renewal_thread.join(LEASE_SECONDS)  # after this timeout the lease has expired anyway


def _read_newest_lease(lease_directory: Directory) -> tuple[int, bool]:
    """Return the number of the newest lease, and whether it is still active."""
    number = max(map(int, lease_directory.list_names()), default=0)
    return number, time.time() < float(lease_directory.read(str(number)) or 0)


def _require_newest_lease(lease_directory: Directory, signature: bytes) -> None:
    number = max(map(int, lease_directory.list_names()), default=0)
    if not (lease_directory.read(str(number)) or b"").endswith(signature):
        raise LockHeldError("Another process has taken a newer lease.")


class _Lease(DirectoryLock):
    """A lock for S3, which has none: numbered objects hold expiry times, and the newest is valid.

    Each lease is created by exactly one conditional write. After it expires, any process may be
    about to create the next one, so its holder must also compete for that number. Extending the
    expired lease would not guarantee exclusivity.
    """

    def __init__(self, lease_directory: Directory, number: int) -> None:
        self._lease_directory = lease_directory
        self._number = number
        self._expiry = 0.0
        self._is_lost = False
        self._signature = f"{secrets.randbelow(10**18):018d}".encode()
        self._write_lock = threading.Lock()
        self.fence = partial(_require_newest_lease, lease_directory, self._signature)

    def verify_held(self) -> None:
        deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
        while not self._is_lost:
            if self._is_active():
                return
            try:
                self._renew()
            except Exception as error:
                if self._is_lost:
                    break
                if time.monotonic() > deadline:
                    raise LockHeldError(
                        f"The lease expired during an outage ({format_error(error)})."
                    ) from error
                time.sleep(LEASE_SECONDS / 30)
        raise LockHeldError("Another process has taken a newer lease.")

    def acquire_next(self) -> None:
        content = _create_if_absent(
            self._lease_directory, str(self._number + 1), self._encode_expiry(LEASE_SECONDS)
        )
        if content is None:
            raise LockHeldError
        if not content.endswith(self._signature):
            self._is_lost = True
            raise LockHeldError
        self._number += 1
        self._expiry = float(content)

    def renew_until(self, stop_event: threading.Event) -> None:
        """Renew the lease until `stop_event` is set, then release it.

        This runs on a separate thread, so that a store outage does not affect the holder.
        """
        while not stop_event.wait(LEASE_SECONDS / 6):
            with suppress(Exception):  # `verify_held` reports a prolonged failure to the holder
                self._renew()
        with self._write_lock, suppress(Exception):
            if not self._is_lost:
                self._expiry = 0.0
                self._overwrite(self._encode_expiry(-LEASE_SECONDS))

    def _is_active(self) -> bool:
        # Use the wall clock: other processes compare with it, and it advances during suspension.
        # The margin allows for a clock that is ahead of ours.
        return time.time() < self._expiry - LEASE_SECONDS / 6

    def _renew(self) -> None:
        with self._write_lock:
            if self._is_lost:
                return
            if not self._is_active():
                self.acquire_next()
            elif self._lease_directory.read(str(self._number + 1)) is not None:
                self._is_lost = True
            else:
                content = self._encode_expiry(LEASE_SECONDS)
                self._overwrite(content)
                if self._is_active():  # otherwise it expired during the write
                    self._expiry = float(content)

    def _encode_expiry(self, seconds: float) -> bytes:
        """Encode the time `seconds` from now. The digits below a millisecond identify the holder."""
        return f"{time.time() + seconds:.3f}".encode() + self._signature

    def _overwrite(self, content: bytes) -> None:
        self._lease_directory.fs.pipe_file(
            self._lease_directory.get_path(str(self._number)), content
        )


def _create_if_absent(directory: Directory, name: str, content: bytes) -> bytes | None:
    """Write the object `name` unless it exists. Return its content, or None during a competing write."""
    try:
        directory.fs.pipe_file(directory.get_path(name), content, mode="create")
    except Exception as error:
        # Servers report a conflict in different ways, and a write whose response was lost is
        # retried and conflicts with itself. Only the object's content identifies the winner.
        stored_content = directory.read(name)
        if stored_content is None and _get_http_status(error) != HTTPStatus.CONFLICT:
            raise
        return stored_content
    return content


def _get_http_status(error: Exception) -> int | None:
    """Return the HTTP status that caused the s3fs `error`, if any."""
    response = getattr(error.__cause__, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
