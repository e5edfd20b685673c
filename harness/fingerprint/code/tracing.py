"""Tracing of the files, directory listings and existence tests that a plug-in's code uses.

An audit hook reports what Python opens, imports and lists. `os.stat` and native readers raise no
audit event, so the first argument of each call in the plug-in's own code is monitored as well.
"""

import glob
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from harness.errors import InvalidInputError
from harness.store.record import Inputs
from harness.utils.cache import get_cache_root

from .inputs import compute_input_digest
from .sources import is_library

_TOOL_ID = 4  # sys.monitoring reserves 0, 1, 2 and 5
_EXISTENCE_TESTS = {"exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "stat", "access"}
_SYSTEM_DIRECTORIES = ("/dev/", "/etc/", "/proc/", "/sys/", "/usr/")
_IGNORED_READERS = (
    "linecache",  # reads source for a traceback or a warning
    "importlib.metadata",
    "torch._dynamo",
    "torch._functorch",
    "torch._inductor",
    "triton",
)
_IGNORED_LISTERS = {"glob", "importlib", "_frozen_importlib_external", "shutil", "tempfile"}


class _ThreadState(threading.local):
    is_suspended = False


_thread_state = _ThreadState()
_import_roots: dict[str, Path] = {}
"""The import root of each traced source file."""
_accesses: dict[str, dict[tuple[str, Path], str]] = defaultdict(dict)
"""For each traced source file, the digest of each (kind, path) that it used. Entries outlive a
trial, because a module or a cached function reads its files only once in a process."""
_written_paths: set[Path] = set()
_import_files: dict[Path, set[Path]] = {}


def trace_file(file: Path, root: Path) -> None:
    """Trace `file` from its next execution on, and discard what it used before."""
    if not _import_roots:
        sys.addaudithook(_handle_audit_event)
        sys.monitoring.use_tool_id(_TOOL_ID, "harness")
        sys.monitoring.register_callback(_TOOL_ID, sys.monitoring.events.CALL, _handle_call)
    _import_roots[str(file)] = root
    _accesses.pop(str(file), None)


@contextmanager
def trace_import(file: Path, root: Path) -> Iterator[None]:
    """Trace the first import of the plug-in `file`, for `get_import_files`."""
    trace_file(file, root)
    # Python reuses bytecode if the size and the second are equal, as after a quick edit.
    previous = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous
        # Include its helper modules, which are already imported when the next plug-in needs them.
        for module in [file, *(path for _, path in _get_accesses([file]))]:
            _import_files[module] = {p for kind, p in _get_accesses([module]) if kind == "file"}


@contextmanager
def suspend_tracing() -> Iterator[None]:
    previous = _thread_state.is_suspended
    _thread_state.is_suspended = True
    try:
        yield
    finally:
        _thread_state.is_suspended = previous


def get_import_files(file: Path) -> set[Path]:
    """Return the files that `file` read or imported while it was imported."""
    return _import_files.get(file, set())


def get_input_path(path: Path, root: Path) -> str:
    """Return `path` relative to `root` if it is within root's parent, and absolute otherwise."""
    return os.path.relpath(path, root) if path.is_relative_to(root.parent) else str(path)


def get_traced_inputs(files: list[Path], roots: list[Path], excluded: list[Path]) -> Inputs:
    """Return the inputs that `files` have used, excluding themselves and paths under `excluded`.

    A path is made relative to the first of `roots` whose parent contains it.
    """
    inputs = {}
    for (kind, path), value in _get_accesses(files).items():
        if path not in files and not any(map(path.is_relative_to, excluded)):
            bases = [Path(glob.escape(str(root))) if kind == "glob" else root for root in roots]
            root = next((base for base in bases if path.is_relative_to(base.parent)), bases[0])
            inputs[f"{kind}:{get_input_path(path, root)}"] = value
    return dict(sorted(inputs.items()))


def _get_accesses(files: Iterable[Path]) -> dict[tuple[str, Path], str]:
    """Return the accesses of `files` and of the modules that they import.

    Files that this process wrote are outputs and are excluded, as are listings that contain them.
    """
    accesses: dict[tuple[str, Path], str] = {}
    pending = list(files)
    while pending:
        used = _accesses.get(str(pending.pop()), {})
        pending += [path for kind, path in used if (kind, path) not in accesses]
        accesses |= used
    return {
        (kind, path): value
        for (kind, path), value in accesses.items()
        if path not in _written_paths
        and not (kind == "glob" and any(output.full_match(path) for output in _written_paths))
    }


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    match event:
        case "open" if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _record_access("write", arguments[0])
        case "open":
            _record_access("file", arguments[0])
        case "os.mkdir" | "os.remove":
            _record_access("write", arguments[0])
        case "os.rename":
            _record_access("write", arguments[1])
        case "os.listdir" | "os.scandir":
            _record_access("listing", arguments[0] or ".", "*")
        case "pathlib.Path.glob":
            _record_access("glob", *arguments)
        case "pathlib.Path.rglob":
            _record_access("glob", arguments[0], f"**/{arguments[1]}")
        case "glob.glob/2":
            _record_access("glob", arguments[2] or ".", arguments[0])
        case "exec" if getattr(arguments[0], "co_name", "") == "<module>":
            _record_access("module", arguments[0].co_filename)
            if arguments[0].co_filename in _import_roots:
                _monitor_calls(arguments[0])


def _monitor_calls(code: CodeType) -> None:
    sys.monitoring.set_local_events(_TOOL_ID, code, sys.monitoring.events.CALL)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _monitor_calls(constant)


def _handle_call(code: CodeType, offset: int, function: Any, argument: object) -> object:
    """Record a path argument. A call site without one is disabled, so later calls cost nothing."""
    if issubclass(type(argument), str | PurePath):
        module = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
        if module.partition(".")[0] not in sys.stdlib_module_names:
            if os.path.isfile(str(argument)):  # noqa: PTH113
                _record_access("file", argument)
                return None
        elif getattr(function, "__name__", "") in _EXISTENCE_TESTS:
            _record_access("exists", argument)
            return None
    return sys.monitoring.DISABLE


def _record_access(kind: str, target: Any, pattern: Any = None) -> None:
    if _thread_state.is_suspended or isinstance(target, int):
        return
    # If the path is invalid, the plug-in's own call raises the error.
    with suspend_tracing(), suppress(OSError, ValueError, TypeError, InvalidInputError):
        name = os.fsdecode(target)
        if kind == "file" and name.endswith((".py", ".pyc")):
            return
        reader, callers = _find_reader(sys._getframe(2))
        if reader is None or (kind == "listing" and callers & _IGNORED_LISTERS):
            return
        path = Path(os.path.abspath(name))  # noqa: PTH100 (keeps links)
        root = _import_roots[reader]
        if kind == "write":
            _written_paths.add(path)
            return
        if pattern is not None:
            kind = "glob"
            path = Path(os.path.normpath(Path(glob.escape(str(path)), pattern)))
        is_direct = callers <= sys.stdlib_module_names
        if kind == "module":
            if not (path.is_file() and (path.is_relative_to(root) or _is_importable(path))):
                return
        elif not (is_direct or (kind == "file" and path.is_relative_to(root))):
            return
        if _is_user_path(path, Path(reader), root):
            if kind == "module":
                _import_roots.setdefault(name, root if path.is_relative_to(root) else path.parent)
                kind = "file"
            base = Path(glob.escape(str(root))) if kind == "glob" else root
            _accesses[reader][kind, path] = compute_input_digest(
                kind, get_input_path(path, base), root
            )


def _find_reader(frame: FrameType | None) -> tuple[str | None, set[str]]:
    """Return the innermost traced file on the stack, and the packages that it called through."""
    callers = []
    while frame and (code := frame.f_code).co_filename not in _import_roots:
        if code.co_name == "<module>":
            return None, set()
        callers.append(frame)
        frame = frame.f_back
    if frame is None:  # the common case, so module names are looked up only afterwards
        return None, set()
    modules = {str(caller.f_globals.get("__name__")) for caller in callers}
    if any(module.startswith(_IGNORED_READERS) for module in modules):
        return None, set()
    return frame.f_code.co_filename, {module.partition(".")[0] for module in modules}


def _is_user_path(path: Path, reader: Path, root: Path) -> bool:
    if _is_hidden(Path(get_input_path(path, root))):
        return False
    if reader.parent != root and path.is_relative_to(reader.parent):  # its own installed package
        return True
    is_cached = path.is_relative_to(get_cache_root()) and not path.is_relative_to(
        get_cache_root() / "code"
    )
    is_system = str(path).startswith(_SYSTEM_DIRECTORIES) and not path.is_relative_to(root)
    return not (is_cached or is_system or is_library(path))


def _is_hidden(path: Path) -> bool:
    return any(part != ".." and part.startswith((".", "__pycache__")) for part in path.parts)


def _is_importable(path: Path) -> bool:
    """Return whether `path` is under `sys.path`, unlike code generated in a temporary directory."""
    return any(path.is_relative_to(Path(directory).absolute()) for directory in sys.path)
