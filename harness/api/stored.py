"""Access to a store's contents: `harness.load` and `harness.results`."""

from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import InvalidInputError

from .inputs import DEFAULT_STORE, PathLike, Plugins, open_registry

if TYPE_CHECKING:
    import polars as pl

    from harness.inference.retriever import Retriever


# The return types are quoted, since `inspect.signature` would evaluate them.
def load(trial: PathLike, store: PathLike = DEFAULT_STORE, plugins: Plugins = ()) -> "Retriever":  # noqa: UP037
    """Load a trained model.

    `trial` is a trial id, a unique prefix of one, or an export directory. `plugins` are the Python
    files that define a custom model. No plug-in code runs unless it is listed there.
    """
    from harness.inference.export import find_export_plugin, is_export, read_export
    from harness.inference.retriever import Retriever
    from harness.store.store import Store

    registry = open_registry(plugins)
    if is_export(trial):
        record, weights = read_export(Path(trial))
        if record.family not in registry.models and (plugin := find_export_plugin(Path(trial))):
            raise InvalidInputError(
                f"{record.model} is defined by Python code, which is run only when you name it. "
                f"Read {plugin}, then name it as a plugin (--plugin, or `plugins=`)."
            )
        return Retriever(record, weights, registry, Store(trial))
    result_store = Store(store)
    record = result_store.find_finished_record(str(trial))
    return Retriever.from_store(record, registry, result_store)


def results(store: PathLike = DEFAULT_STORE) -> "pl.DataFrame":  # noqa: UP037
    """Return one row per trial in `store`, with its test metrics, cost and settings."""
    from harness.reporting.frame import build_results_frame
    from harness.store.store import Store

    return build_results_frame(Store(store).list_records())
