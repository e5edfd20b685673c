"""Reading third-party checkpoints without executing any code in them."""

import json
import pickle
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import InvalidInputError, format_error, format_list
from harness.utils.cache import get_or_build_entry
from harness.utils.hashing import compute_content_digest

if TYPE_CHECKING:
    from torch import Tensor

EXPORT_FILES_DIRECTORY = "files"
BASE_DIGESTS_KEY = "base:digests"
"""In stored weights that omit frozen tensors: the entry with those tensors' hashes, as JSON."""

_WEIGHTS_FILE_PATTERNS = (
    "model*.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model*.bin",
    "open_clip_pytorch_model.bin",
    "weights.safetensors",  # of a trial or an export
)
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # of DistributedDataParallel and torch.compile
_MERGE_ADAPTERS_ADVICE = (
    "Merge LoRA adapters into the weights (in PEFT, `merge_and_unload()`) and save again"
)


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a state dict from a safetensors file, a PyTorch file, or a Hugging Face directory."""
    state = {}
    for file in find_weights_files(path):
        for name, tensor in _read_weights_file(file).items():
            while name.startswith(_WRAPPER_PREFIXES):
                name = name.partition(".")[2]
            state[name] = tensor
    return state


def read_shapes(path: Path) -> dict[str, list[int]]:
    """Return the shape of each tensor at `path`. Only a cache miss imports PyTorch."""

    def write_shapes(directory: Path) -> None:
        shapes = {name: list(tensor.shape) for name, tensor in read_state_dict(path).items()}
        (directory / "shapes.json").write_text(json.dumps(shapes))

    find_weights_files(path)  # raises before a large directory without weights is hashed
    return json.loads(
        (
            get_or_build_entry("shapes", compute_content_digest(path), write_shapes) / "shapes.json"
        ).read_text()
    )


def read_saved_settings(path: Path) -> dict[str, Any] | None:
    """Return the `model.*` settings in the header of a weights file that the harness wrote."""
    import safetensors

    path = find_weights_files(path)[0]
    if path.suffix != ".safetensors":
        return None
    with safetensors.safe_open(path, "numpy") as file:
        settings = json.loads((file.metadata() or {}).get("harness", "{}")).get("settings")
    return settings and resolve_export_paths(settings, path.parent)


def resolve_export_paths(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `settings` with absolute paths for the files that the export `directory` holds."""
    return {
        name: str(directory.absolute() / value)
        if str(value).startswith(f"{EXPORT_FILES_DIRECTORY}/")
        else value
        for name, value in settings.items()
    }


def exclude_matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the tensor `names` that match no pattern, and lie in no module that matches one."""
    globs = [glob for pattern in patterns for glob in (pattern, f"{pattern}.*")]
    return [name for name in names if not any(fnmatchcase(name, glob) for glob in globs)]


def describe_unexpected_tensors(names: list[str]) -> str:
    """Return the cause and the remedy for encoder tensors that have no layer in the model."""
    return (
        f"encoder tensors that the model has no layer for, such as {names[0]}. Without them the "
        "encoder would compute something else. Check that the settings name the checkpoint's "
        f"architecture. {_MERGE_ADAPTERS_ADVICE}; add other layers in a subclass of the model. If the "
        "tensors do not affect the output, list them in model.ignored_tensors:"
        f"{format_list(names, 8)}"
    )


def find_weights_files(path: Path) -> list[Path]:
    """Return the weights files at `path`, which is a file or a directory."""
    if not path.is_dir():
        return [path]
    if (path / "adapter_config.json").is_file():
        raise InvalidInputError(
            f"{path} holds a PEFT adapter, which is not applied. {_MERGE_ADAPTERS_ADVICE}."
        )
    for pattern in _WEIGHTS_FILE_PATTERNS:
        if files := sorted(path.glob(pattern)):
            return files
    raise InvalidInputError(
        f"The directory {path} has none of {', '.join(_WEIGHTS_FILE_PATTERNS)}. "
        "Give the path of the checkpoint file."
    )


def _read_weights_file(path: Path) -> dict[str, Tensor]:
    import safetensors.torch
    import torch

    if path.suffix == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except (safetensors.SafetensorError, OSError) as error:
            raise InvalidInputError(f"{path} is not a valid safetensors file ({error}).") from error
    checkpoint = _load_pytorch_file(path)
    for key in ("state_dict", "model"):
        if isinstance(checkpoint, dict) and isinstance(checkpoint.get(key), dict):
            checkpoint = checkpoint[key]
    entries = checkpoint.items() if isinstance(checkpoint, dict) else ()
    state = {str(name): value for name, value in entries if isinstance(value, torch.Tensor)}
    if not state:
        raise InvalidInputError(
            f"{path} has no named tensors at the top level or under `model` or `state_dict`."
        )
    return state


def _load_pytorch_file(path: Path) -> Any:
    """Load a PyTorch file with `weights_only`. Raise `InvalidInputError` if it is corrupt or unsafe."""
    import numpy as np
    import torch

    # Training scripts save their options, and the NumPy scalars of schedules and scores.
    scalar = np.float64(0).__reduce__()[0]
    safe_globals: list[Any] = [
        Namespace,
        (OrderedDict, "easydict.EasyDict"),
        scalar,
        (scalar, "numpy.core.multiarray.scalar"),
        np.dtype,
        *(type(np.dtype(dtype_name)) for dtype_name in ("float64", "float32", "int64")),
    ]
    if not zipfile.is_zipfile(path):
        raise InvalidInputError(
            f"{path} is not a valid PyTorch file, or has the format used before PyTorch 1.6, which "
            "cannot be read safely. If you trust the file, load it and save it again."
        )
    if _is_torchscript(path):
        raise InvalidInputError(
            f"{path} is a TorchScript program, which is not supported. "
            "For OpenAI's weights, set model.clip_weights to `openai`."
        )
    try:
        with torch.serialization.safe_globals(safe_globals):
            try:
                return torch.load(path, "cpu", weights_only=True, mmap=True)
            except pickle.UnpicklingError as error:
                unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                if not unsafe_globals:
                    raise
                raise InvalidInputError(
                    f"{path} holds Python objects ({', '.join(sorted(unsafe_globals))}), and loading them "
                    "could run code. If you trust the file, load it and save only its state_dict."
                ) from error
    except InvalidInputError:
        raise
    except Exception as error:
        raise InvalidInputError(
            f"{path} is not a valid PyTorch file ({format_error(error)[:80]})."
        ) from error


def _is_torchscript(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
