"""The environment of every Ray process that the harness starts. Import this before Ray.

By default Ray listens on every interface and queries three cloud providers' metadata addresses,
even with usage statistics off. It skips those requests if `~/ray_bootstrap_config.yaml` exists, so
Ray's processes get a separate home directory that contains this file.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.train.sockets import get_loopback_variables
from harness.utils.cache import get_cache_root

_USER_HOME_VARIABLE = "HARNESS_USER_HOME"
# Ray appends about 70 bytes to the scratch directory's path, and a socket path is limited to 107.
_MAX_SCRATCH_PATH_BYTES = 30


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    parent = (
        None if len(os.fsencode(tempfile.gettempdir())) + 13 <= _MAX_SCRATCH_PATH_BYTES else "/tmp"
    )
    with tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def get_client_variables(loopback: bool) -> dict[str, str]:
    """Return the variables for any process that imports Ray, to start a cluster or to join one."""
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    if loopback:
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **get_loopback_variables()}
    return variables


def prepare_node_variables(scratch: Path, loopback: bool) -> dict[str, str]:
    """Create a home directory in `scratch`, and return the variables for Ray and its workers."""
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        "HOME": str(home),
        _USER_HOME_VARIABLE: str(Path.home()),
        "HARNESS_CACHE": str(get_cache_root()),
    }
    if loopback:  # on a real cluster the head's directory is used on the other machines too
        variables["RAY_TMPDIR"] = str(scratch)
    token = Path.home() / ".ray" / "auth_token"
    if token.is_file() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    return variables | get_client_variables(loopback)


def generate_auth_variables() -> dict[str, str]:
    """Return variables with a new token, so that other local users cannot join a private cluster."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def restore_user_home() -> None:
    """Restore HOME in a worker, so that it finds the user's caches and credentials."""
    if _USER_HOME_VARIABLE in os.environ:
        os.environ["HOME"] = os.environ[_USER_HOME_VARIABLE]
