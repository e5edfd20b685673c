"""The archive of each trial's source code, by version. Archived code is read but never executed."""

import json
import posixpath

from .directory import Directory
from .legacy import read_loaded_files
from .record import Inputs, get_project_files

_MANIFEST_FILE = "manifest.json"


class SourceArchive:
    def __init__(self, store_root: Directory) -> None:
        self.directory = store_root / "sources"
        self.input_files = store_root / "inputs"
        """The content of small side files, named by digest."""

    def save_version(self, version: str, files: dict[str, bytes], main_path: str) -> None:
        """Store `files`, by path relative to the import root. `main_path` defines the model."""
        directory = self.directory / version
        if directory.get_size(_MANIFEST_FILE):
            return
        for path, content in files.items():
            (directory / "files").write(path, content)
        manifest = {"root": ".", "main": main_path, "files": [*files]}
        directory.write(_MANIFEST_FILE, json.dumps(manifest, indent=1))

    def remove_version(self, version: str) -> None:
        """Remove the files of `version`. Its list of loaded files stays: later versions derive from it."""
        (self.directory / version / "files").remove_all()
        (self.directory / version).remove(_MANIFEST_FILE)

    def _read_manifest(self, version: str) -> dict:
        try:
            return json.loads((self.directory / version).read(_MANIFEST_FILE) or "{}")
        except ValueError:
            return {}

    def get_main_path(self, version: str) -> str | None:
        """Return the file that defines the model, relative to its import root, or None if not archived."""
        manifest = self._read_manifest(version)
        return posixpath.relpath(manifest["main"], manifest["root"]) if manifest else None

    def get_paths(self, version: str) -> list[str]:
        """Return the paths of the files of `version`, relative to its import root."""
        manifest = self._read_manifest(version)
        paths = manifest.get("files", []) + manifest.get("large", [])
        return [posixpath.relpath(f"/{path}", f"/{manifest['root']}") for path in paths]

    def save_input(self, file_digest: str, content: bytes) -> None:
        if self.input_files.get_size(file_digest) is None:
            self.input_files.write(file_digest, content)

    def read_files(self, version: str, inputs: Inputs) -> dict[str, bytes | None]:
        """Return the files of `version` and of `inputs`, by path relative to the import root.

        The value is None for a file that was too large to be archived.
        """
        directory = self.directory / version
        root = self._read_manifest(version).get("root", ".")
        paths = self.get_paths(version)
        archived_paths = [posixpath.normpath(f"{root}/{path}") for path in paths]
        files = dict(zip(paths, (directory / "files").read_all(archived_paths), strict=True))
        files = read_loaded_files(self.directory, version) | files
        digests = get_project_files(inputs)
        contents = self.input_files.read_all([*digests.values()])
        for path, content in zip(digests, contents, strict=True):
            files[path] = files.get(path) if content is None else content
        return files
