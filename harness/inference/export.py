"""Export of a trained model to a self-contained directory that needs no store."""

import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

from harness.errors import InvalidInputError
from harness.fingerprint.code.released import get_module_release
from harness.fingerprint.code.version import get_class_code
from harness.fingerprint.matching import CurrentCode
from harness.model.tensor_files import EXPORT_FILES_DIRECTORY, resolve_export_paths
from harness.registry import Registry
from harness.store.integrity import deserialize_record, serialize_record
from harness.store.record import Record, get_project_files
from harness.store.store import RECORD_FILE, WEIGHTS_FILE, Store
from harness.train.weights import Weights, copy_state
from harness.utils.hashing import compute_content_digest, compute_file_digest

from .export_files import FileSelector, get_path_settings
from .retriever import get_model_family, require_model

SOURCE_DIRECTORY = "source"
_PLUGIN_POINTER_FILE = "plugin.txt"


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, which becomes `output_directory` unless an error is raised."""
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise InvalidInputError(f"{output_directory} is not empty. Name a new directory.")
    parent = output_directory.absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".draft", ".", parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "export")
        staging_directory.mkdir()
        yield staging_directory
        for file in staging_directory.glob("*.safetensors"):  # written for their owner only
            file.chmod(staging_directory.stat().st_mode & 0o666)
        staging_directory.replace(output_directory)


def export_trial(
    record: Record, store: Store, registry: Registry, output_directory: Path
) -> dict[str, str]:
    """Write the export to `output_directory`. Return the reason for each path that was excluded."""
    from harness.reporting.model_card import (
        render_model_card,  # imports SciPy, which loading a model does not need
    )

    require_model(record)
    with stage_directory(output_directory) as staging_directory:
        weights = Weights.read(record, store)
        if not (weights.is_complete or weights.untrained):  # the export includes the frozen base
            model_settings = get_model_family(record, registry).from_stored(weights.settings or {})
            weights = replace(weights, state=copy_state(weights.rebuild_model(model_settings)))
        selector = FileSelector(record, store, registry)
        source_files, plugin_file = _collect_source_files(record, store, registry, selector)
        config = _copy_setting_files(record, selector, staging_directory, bool(weights.untrained))
        assert weights.settings is not None and weights.info is not None
        settings = {
            name: config.get(f"model.{name}", stored_value)
            for name, stored_value in weights.settings.items()
        }
        replace(weights, settings=settings).write(staging_directory / WEIGHTS_FILE)
        target = record.target.model_copy(update={"root": Path(record.target.root).name})
        files = get_project_files(record.inputs).items()
        inputs = {f"file:{path}": value for path, value in files if path not in selector.excluded}
        exported_record = record.copy_with(
            config=config,
            train_on=[s.model_copy(update={"root": Path(s.root).name}) for s in record.train_on],
            test_settings=record.test_settings and _remove_directories(record.test_settings),
            target=target,
            inputs=inputs,
            weights=compute_file_digest(staging_directory / WEIGHTS_FILE),
        )
        (staging_directory / RECORD_FILE).write_bytes(serialize_record(exported_record))
        (staging_directory / "settings.json").write_text(json.dumps(config, indent=1) + "\n")
        (staging_directory / "vocabulary.json").write_text(
            json.dumps(asdict(weights.info.vocabulary)) + "\n"
        )
        for relative_path, content in source_files.items():
            (staging_directory / SOURCE_DIRECTORY / relative_path).parent.mkdir(
                parents=True, exist_ok=True
            )
            (staging_directory / SOURCE_DIRECTORY / relative_path).write_bytes(content)
        for name in (store.root / "seen").list_names():
            if name.split("-")[0].split(".")[0] in {
                provenance.images for provenance in record.saw or []
            }:
                (Store(staging_directory).root / "seen").copy_from(store.root / "seen", name)
        evaluations = [
            stored
            for stored in store.list_records()
            if stored.members == [record.trial] and stored.state == "done"
        ]
        plugin = plugin_file and f"{SOURCE_DIRECTORY}/{plugin_file}"
        if plugin:
            (staging_directory / _PLUGIN_POINTER_FILE).write_text(f"{plugin}\n")
        (staging_directory / "README.md").write_text(
            render_model_card(exported_record, evaluations, output_directory.name, plugin), "utf-8"
        )
    return selector.excluded


def _remove_directories(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with only the last component of each absolute path."""
    return {
        name: Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
        for name, value in settings.items()
    }


def _collect_source_files(
    record: Record, store: Store, registry: Registry, selector: FileSelector
) -> tuple[dict[str, bytes], str | None]:
    """Return the source files by export path, and the path of the plug-in file, if any.

    Built-in code is exported for reference only, so it has no plug-in file.
    """
    archived = store.sources.read_files(record.code, record.inputs)
    main_file = store.sources.get_main_path(record.code)
    if main_file is None:  # release 0.2.0 archived no source, so use the current code
        if record.family not in registry.models:
            raise InvalidInputError(
                f"The source of {record.model} was not kept. Name its file as a plugin."
            )
        current = CurrentCode(get_class_code(registry.models[record.family].family()), store)
        if current.code.user_sources and not any(current.iter_current_runs(record)):
            raise InvalidInputError(
                f"The source of {record.trial} was not kept, and its code has changed since. "
                "If its results are still valid, record that with `harness accept`."
            )
        code = current.get_portable_code()
        archived = {path: file.content for path, file in code.side_files.items() if file.content}
        archived |= code.get_source_files()
        main_file = code.main_path
    files = {path: content for path, content in archived.items() if content is not None}
    for path in archived.keys() - files.keys():
        if not path.startswith(".."):
            raise InvalidInputError(
                f"{record.model} reads {path}, which was too large to be kept. "
                "Name it in a setting that is marked MayBeFile."
            )
        selector.excluded[path] = "the model's code reads it, but it was too large to be kept"
    for key in record.inputs:
        if key.startswith("file:/"):
            selector.excluded[key.removeprefix("file:")] = (
                "read by the model's code, outside its project"
            )

    def is_built_in(relative_path: str) -> bool:
        return any(
            get_module_release(part).definitions for part in PurePosixPath(relative_path).parts
        )

    parent_depth = max(PurePosixPath(relative_path).parts.count("..") for relative_path in files)

    def get_export_path(relative_path: str) -> str:
        prefix = ["built-in"] if is_built_in(relative_path) else []
        return posixpath.normpath(
            "/".join([*prefix, *["code"] * parent_depth, relative_path])
        ).lstrip("/")

    selected = selector.select_source_files(files)
    exported = {
        get_export_path(relative_path): content for relative_path, content in selected.items()
    }
    return exported, None if is_built_in(main_file) else get_export_path(main_file)


def _copy_setting_files(
    record: Record, selector: FileSelector, directory: Path, needs_weights: bool
) -> dict[str, Any]:
    """Copy the files that settings name into `directory`. Return the config with relative paths."""
    config = dict(record.config)
    for key, path in get_path_settings(record).items():
        config[key] = f"{EXPORT_FILES_DIRECTORY}/{key}/{path.name}"
        for file in selector.select_setting_files(key, path, needs_weights):
            destination = directory / config[key] / file.relative_to(path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)
    return config


def is_export(name: str | Path) -> bool:
    return Path(name, RECORD_FILE).is_file()


def find_export_plugin(directory: Path) -> Path | None:
    """Return the plug-in file of the export in `directory`, or None if it has none."""
    pointer_file = directory / _PLUGIN_POINTER_FILE
    return directory / pointer_file.read_text().strip() if pointer_file.is_file() else None


def read_export(directory: Path) -> tuple[Record, Weights]:
    """Read the record and weights in `directory`: an export, or a trial's directory in a store."""
    record = deserialize_record(
        directory.name, (directory / RECORD_FILE).read_bytes(), str(directory)
    )
    require_model(record)
    weights_path = directory / WEIGHTS_FILE
    if (
        record.damaged
        or not weights_path.is_file()
        or compute_content_digest(weights_path) != record.weights
    ):
        raise InvalidInputError(f"{directory} is damaged: its weights do not match its record.")
    config = resolve_export_paths(record.config, directory)
    return record.copy_with(config=config), Weights.read_file(weights_path)
