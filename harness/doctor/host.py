"""Fast checks of the processor, the directories and the installed software."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from harness.errors import InvalidInputError
from harness.store.directory import Directory
from harness.store.locks import require_exclusive_locks
from harness.utils.cache import get_cache_root
from harness.utils.console import format_count
from harness.utils.machine import get_cpu_count, get_processor

from .check import Check, create_warning

_SHARED_MEMORY_PATH = Path("/dev/shm")
_RECOMMENDED_SHARED_BYTES = 1e9
_MIN_FREE_BYTES = 1e8
_RECOMMENDED_FREE_BYTES = 1e10
_TRAINING_PACKAGES = ("torch", "deepspeed", "open_clip_torch", "transformers")
_SWEEP_PACKAGES = ("ray", "polars", "spacy")


def describe_processor() -> str:
    return f"{get_processor().name}, {format_count(get_cpu_count(), 'core')}"


def check_precision(precisions: Collection[str]) -> Check:
    """Check whether `precisions` suit this CPU. This only warns: precision is part of a trial's id."""
    has_bf16 = get_processor().has_bf16
    if has_bf16 and "fp32" in precisions:
        return create_warning(
            "processor",
            f"{describe_processor()}, with bf16 instructions. Large models train much faster here "
            "with `--set train.precision=bf16`, which gives different trial ids than fp32.",
        )
    if not has_bf16 and "bf16" in precisions:
        return create_warning(
            "processor",
            f"{describe_processor()}, without bf16 instructions. `train.precision: bf16` is "
            "emulated here, so fp32 is faster.",
        )
    preposition = "with" if has_bf16 else "without"
    return Check("processor", True, f"{describe_processor()}, {preposition} bf16 instructions.")


def check_libraries() -> Check:
    installed = []
    missing = []
    for name in _TRAINING_PACKAGES + _SWEEP_PACKAGES:
        try:
            installed.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            missing.append(name)
    if not missing:
        return Check("libraries", True, f"{', '.join(installed)}.")
    detail = (
        f"Not installed: {', '.join(missing)}. `pip install` the harness with its dependencies."
    )
    if set(missing) <= set(_SWEEP_PACKAGES):
        return create_warning(
            "libraries", f"{detail} Without them it can only train prepared trials."
        )
    return Check("libraries", False, detail)


def find_missing_build_tool() -> str | None:
    """Describe the missing tool, if any, that Triton needs to build a C module on its first run."""
    if not shutil.which(os.environ.get("CC") or "gcc") and not shutil.which("clang"):
        return "There is no C compiler. Install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's headers are missing. Install them (Debian's python3-dev)"
    return None


def check_compiler() -> Check:
    if missing := find_missing_build_tool():
        return create_warning(
            "compiler", f"{missing}, or steps on a GPU run uncompiled, which is slower."
        )
    return Check("compiler", True, "A C compiler and Python's headers are installed.")


def check_shared_memory() -> Check:
    free_bytes = shutil.disk_usage(_SHARED_MEMORY_PATH).free if _SHARED_MEMORY_PATH.is_dir() else 0
    detail = f"{_SHARED_MEMORY_PATH} has {free_bytes / 1e9:.2f} GB free."
    if free_bytes < _RECOMMENDED_SHARED_BYTES:
        return create_warning(
            "shared memory",
            f"{detail} Trials on several GPUs can fail with less than 1 GB. In Docker, pass "
            "--shm-size=8g.",
        )
    return Check("shared memory", True, detail)


def _find_existing_ancestor(path: Path) -> Path:
    """Return `path` or its nearest existing ancestor, so that a check creates no directory."""
    return next(directory for directory in (path, *path.parents) if directory.exists())


def check_disk_space(store: Directory) -> Check:
    directories = {"the cache": get_cache_root(), "temporary files": Path(tempfile.gettempdir())}
    if store.is_local:
        directories = {"the store": Path(store.uri)} | directories
    free_bytes = {
        purpose: shutil.disk_usage(_find_existing_ancestor(path)).free
        for purpose, path in directories.items()
    }
    detail = "Free: " + ", ".join(
        f"{size / 1e9:.1f} GB for {purpose}" for purpose, size in free_bytes.items()
    )
    fullest = min(free_bytes, key=free_bytes.__getitem__)
    remedy = (
        f"Free some in {directories[fullest]}, or move it with --store, HARNESS_CACHE or TMPDIR."
    )
    if free_bytes[fullest] < _MIN_FREE_BYTES:
        return Check("space", False, f"{detail}. {remedy}")
    if free_bytes[fullest] < _RECOMMENDED_FREE_BYTES:
        return create_warning("space", f"{detail}. A full-size trial needs up to 7 GB. {remedy}")
    return Check("space", True, f"{detail}.")


def check_locking(store: Directory) -> Check:
    try:
        require_exclusive_locks(
            Directory.from_location(_find_existing_ancestor(Path(store.uri)))
            if store.is_local
            else store
        )
    except InvalidInputError as error:
        return Check("locking", False, str(error))
    return Check("locking", True, f"Locks in {store.uri} are exclusive.")


def check_caches() -> Check:
    """Check that the caches are writable. A filled model hub cache may be shared and read-only."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache_directory = get_cache_root()
    try:
        require_exclusive_locks(Directory.from_location(_find_existing_ancestor(cache_directory)))
    except InvalidInputError as error:
        reason = error.__cause__
        detail = f"The cache {cache_directory} cannot be written and locked ({reason}). Set HARNESS_CACHE."
        return Check("caches", False, detail)
    if not os.access(_find_existing_ancestor(Path(HF_HUB_CACHE)), os.W_OK):
        detail = f"No pretrained model can be downloaded into {HF_HUB_CACHE}. Set HF_HOME."
        return create_warning("caches", detail)
    return Check(
        "caches", True, f"Prepared data goes to {cache_directory}, and models to {HF_HUB_CACHE}."
    )
