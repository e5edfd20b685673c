"""The settings that Ray reads once per process. Its only interface to them is private."""

import sys

from harness.errors import InvalidInputError


def reset_process_state(use_loopback: bool) -> None:
    """Prepare a process that has already imported Ray, as for an earlier sweep, to connect again.

    Ray would otherwise present the earlier cluster's token, and ignore `use_loopback`.
    """
    if "ray" not in sys.modules:
        return
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if ray.is_initialized():
        raise InvalidInputError(
            "This process is already connected to Ray. Call ray.shutdown() first, and give an "
            "existing cluster as `address`."
        )
    AuthenticationTokenLoader.instance().reset_cache()
    ray_constants.ENABLE_RAY_CLUSTER = not use_loopback
