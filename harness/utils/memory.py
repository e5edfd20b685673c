"""Allocator and garbage collector tuning: reuse of freed memory, and a fast exit."""

import atexit
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# From malloc.h
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_RETAINING_OPTIONS = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_DEFAULT_OPTIONS = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc retain freed memory within the block. Other C libraries are unaffected.

    By default glibc returns each large tensor to the kernel, which must then map and zero the next
    one. That costs up to a quarter of a training step on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _RETAINING_OPTIONS.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _DEFAULT_OPTIONS.items():
            libc.mallopt(*option)
        release_freed_memory()


def release_freed_memory() -> None:
    """Return freed memory to the kernel. Each thread has an arena that no other thread can reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def prepare_to_exit() -> None:
    """Skip the garbage collection of existing objects at interpreter exit.

    If Triton is loaded, all objects are collected instead: its bindings would otherwise report
    hundreds of them as leaks on stderr. Nothing changes before the exit, so the caller may continue
    to run.
    """
    atexit.unregister(_configure_final_collection)
    atexit.register(_configure_final_collection)


def _configure_final_collection() -> None:
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
