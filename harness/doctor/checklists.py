"""The checks of `harness doctor`, and the quick ones that `harness run` makes on every node."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from harness.store.directory import Directory
from harness.store.store import Store
from harness.worker.attempt import AttemptEndedError
from harness.worker.calls import IsolatedCaller

from . import device_calls, host
from .check import Check, create_warning
from .gpus import CHECK_TIMEOUT_SECONDS, check_collectives, check_gpus, get_usable_devices

_TIMEOUT_SECONDS = 120.0


@dataclass(frozen=True)
class Requirements:
    needs_gpus: bool
    worker_count: int
    needs_compiler: bool
    precisions: frozenset[str]


def run_quick_checks(store: Store, requirements: Requirements) -> tuple[str, list[Check]]:
    """Return a description of the devices that trials will use, and the checks for `requirements`."""
    checks = [
        host.check_disk_space(store.root),
        host.check_locking(store.root),
        host.check_caches(),
    ]
    if not requirements.needs_gpus:
        return f"the CPU ({host.describe_processor()})", [
            *checks,
            host.check_precision(requirements.precisions),
        ]
    with closing(IsolatedCaller(_TIMEOUT_SECONDS)) as call:
        gpus = check_gpus(call, is_required=True)
    for check in gpus.checks:
        # If other GPUs are usable, a faulty one is only a warning: it is excluded when a worker fails on it.
        checks.append(
            create_warning(check.name, check.detail) if gpus.usable and not check.ok else check
        )
    if requirements.needs_compiler:
        checks.append(host.check_compiler())
    if requirements.worker_count > 1:
        checks.append(host.check_shared_memory())
    gpu_counts = Counter(
        f"{gpu.name} ({gpu.total_bytes / 2**30:.0f} GiB)" for gpu in gpus.usable.values()
    )
    return ", ".join(
        f"{count} x {description}" for description, count in gpu_counts.items()
    ), checks


def run_all_checks(store: Directory) -> Iterator[Check]:
    yield host.check_libraries()
    with closing(IsolatedCaller(CHECK_TIMEOUT_SECONDS)) as call:
        gpus = check_gpus(call, is_required=False)
        yield host.check_precision(() if gpus.usable else ("fp32", "bf16"))
        yield from gpus.checks
        yield _check_training(call)
        if gpus.usable:
            yield _check_compilation(call)
        else:
            yield Check("compiler", True, "Not needed: only a GPU's steps are compiled.")
    if len(gpus.usable) > 1:
        yield check_collectives(get_usable_devices(gpus))
    else:
        yield Check("nccl", True, "Not needed: there are fewer than two GPUs.")
    yield host.check_shared_memory()
    yield host.check_disk_space(store)
    yield host.check_locking(store)
    yield host.check_caches()


def _check_training(call: IsolatedCaller) -> Check:
    try:
        device = call(device_calls.run_training_step)
    except AttemptEndedError as error:
        detail = (
            f"DeepSpeed cannot train a step: {error.outcome.cause}. Fix the failed checks above, or "
            "install the versions in constraints.txt."
        )
        return Check("training", False, detail)
    return Check("training", True, f"DeepSpeed trains a step on {device}.")


def _check_compilation(call: IsolatedCaller) -> Check:
    if host.find_missing_build_tool():
        return host.check_compiler()
    try:
        call(device_calls.compile_test_kernel)
    except AttemptEndedError as error:
        detail = f"torch.compile fails, so steps run uncompiled and slower: {error.outcome.cause}."
        return create_warning("compiler", detail)
    return Check("compiler", True, "torch.compile builds a kernel that gives the right result.")
