"""Rows whose results no seed affects, and imported scores that repeat one run."""

from collections.abc import Iterable

from harness.evaluation.metrics import is_same_run
from harness.model.spec import ModelSettings
from harness.store.record import Record
from harness.store.store import Store
from harness.suite.config import Config
from harness.train.job import InitialWeights


def has_fixed_weights(config: Config, code_version: str, start: InitialWeights | None) -> bool:
    """Return whether a trial of `config` is known to give the same scores under every seed.

    It must not train. Then either `start` is a stored trial of the same model, with the same
    settings and `code_version`, or the model declares that it scores with loaded weights alone.
    """
    if config.train.epochs:
        return False
    if start and isinstance(start.source, Record):
        stored = start.source
        model_settings = {k: v for k, v in config.flat_values.items() if k.startswith("model.")}
        if stored.code == code_version and model_settings.items() <= stored.config.items():
            return True
    return _declares_fixed_weights(config.model)


def _declares_fixed_weights(settings: ModelSettings) -> bool:
    """Return `settings.has_fixed_weights()`, or False if a subclass overrides only `build`."""
    owner = next(cls for cls in type(settings).__mro__ if "has_fixed_weights" in vars(cls))
    builder = next(cls for cls in type(settings).__mro__ if "build" in vars(cls))
    return issubclass(owner, builder) and settings.has_fixed_weights()


def drop_repeated_imports(records: Iterable[Record], store: Store) -> list[Record]:
    """Return `records` without the imported scores that repeat a lower seed of the same row.

    `harness score` refuses such a repeat, but a store may hold one from an earlier release.
    """
    records = list(records)
    imports = (r for r in records if r.kind == "imported" and r.state == "done")
    runs_by_row: dict[tuple[str, str], list[Record]] = {}
    repeats = set()
    for record in sorted(imports, key=lambda record: record.seed):
        runs = runs_by_row.setdefault((record.settings, record.data), [])
        if any(is_same_run(store.load_queries(run), store.load_queries(record)) for run in runs):
            repeats.add(record.trial)
        else:
            runs.append(record)
    return [record for record in records if record.trial not in repeats]
