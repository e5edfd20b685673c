"""The manifest `released.json`, which lists the code that a release of a model package ships.

Listed code enters a version only through its revision. A release may therefore refactor it, while a
user's edit, which is not listed, changes the ids.
"""

from functools import cache
from typing import Any

from pydantic import BaseModel

from .sources import find_top_level_file, get_model_packages

MANIFEST_FILE = "released.json"


class FileSummary(BaseModel):
    digest: str | None
    """None for a file without statements."""
    imports: list[str]


class ReleaseManifest(BaseModel):
    definitions: dict[str, set[str]] = {}
    """For each module, the digests of what it defines."""
    revisions: dict[str, int] = {}
    """Incremented for a module when a release changes what it computes."""
    changed_defaults: dict[str, list[tuple[str, Any, Any]]] = {}
    """For each settings class, the key, old value and new value of defaults changed in 0.3.0."""
    first_versions: dict[str, str] = {}
    """For each model class, its code version as long as no module is revised."""
    first_files: dict[str, FileSummary] = {}
    """The modules of 0.2.0, which hashed them whole into the versions of users' models."""


@cache
def load_release_manifest(package: str) -> ReleaseManifest:
    """Return the manifest of the model package `package`, or an empty one if it has none."""
    package_file = find_top_level_file(package) if package in get_model_packages() else None
    if package_file is None or not package_file.with_name(MANIFEST_FILE).is_file():
        return ReleaseManifest()
    return ReleaseManifest.model_validate_json(package_file.with_name(MANIFEST_FILE).read_bytes())


def get_module_release(module: str) -> ReleaseManifest:
    return load_release_manifest(module.partition(".")[0])


def get_changed_defaults(cls: type) -> list[tuple[str, Any, Any]]:
    """Return the entries of `ReleaseManifest.changed_defaults` for `cls` and its base classes."""
    return [
        change
        for base in cls.__mro__
        for change in get_module_release(base.__module__).changed_defaults.get(
            f"{base.__module__}:{base.__qualname__}", []
        )
    ]
