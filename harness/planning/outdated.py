"""Detection of stored results whose code has changed, when no suite defines the current code."""

from harness.fingerprint.code.version import get_class_code
from harness.fingerprint.matching import CurrentCode
from harness.fingerprint.settings import get_pipeline_version
from harness.registry import Registry
from harness.settings import AugmentSettings
from harness.store.legacy import has_version_of_member
from harness.store.record import Inputs, Record, have_conflict
from harness.store.store import Store
from harness.versions import PIPELINE_VERSION

_PIPELINE_SECTIONS = ("model.", "augment.")
"""The settings that decide which pipeline version a training needs."""


def find_outdated_trials(records: list[Record], store: Store) -> set[str]:
    """Return the ids of those `records` whose code, inputs or pipeline version have changed.

    For a model that is not installed, the code that last ran or was accepted counts as current.
    """
    records_by_id = {record.trial: record for record in records if record.code}
    events = [
        (r.finished, r, r.code, r.inputs) for r in records_by_id.values() if r.state == "done"
    ]
    events += [
        (a.when, r, a.code, a.inputs or {}) for r in records_by_id.values() for a in r.accepted
    ]
    latest_versions: dict[str, str] = {}
    latest_inputs: dict[str, Inputs] = {}
    for _, record, version, inputs in sorted(events, key=lambda event: event[0]):
        latest_versions[record.family] = version
        latest_inputs.setdefault(record.family, {}).update(inputs)
    models = Registry().models
    families = {name: models[name].family() for name in latest_versions if name in models}
    installed = {
        name: CurrentCode(get_class_code(family), store) for name, family in families.items()
    }

    def get_current_runs(record: Record) -> list[tuple[int, bool]]:
        """Return the pipeline version and `by_user` of its current run and acceptances."""
        if current_code := installed.get(record.family):
            return [
                (pipeline, by_user)
                for _, pipeline, by_user, _ in current_code.iter_current_runs(record)
            ]
        runs = [(record.code, record.inputs, record.pipeline, False)]
        runs += [(a.code, a.inputs or {}, a.pipeline, a.by_user) for a in record.accepted]
        return [
            (pipeline, by_user)
            for version, inputs, pipeline, by_user in runs
            if version == latest_versions.get(record.family, record.code)
            and not have_conflict(inputs, latest_inputs.get(record.family, {}))
        ]

    pipeline_versions: dict[tuple[str, str], int] = {}

    def get_expected_pipeline(record: Record) -> int:
        """Return the pipeline version for the settings of `record`, which are slow to validate."""
        settings = [
            item for item in record.config.items() if item[0].startswith(_PIPELINE_SECTIONS)
        ]
        key = record.family, repr(settings)
        if key not in pipeline_versions:
            family = families.get(record.family)
            model = family.from_stored(record.get_section("model")) if family else None
            augment = AugmentSettings.from_stored(record.get_section("augment"))
            pipeline_versions[key] = get_pipeline_version(model, augment)
        return pipeline_versions[key]

    def is_current(record: Record) -> bool:
        runs = get_current_runs(record)
        expected = PIPELINE_VERSION
        if record.members:
            members = [
                records_by_id[member] for member in record.members if member in records_by_id
            ]
            if not all(map(is_current, members)):
                return False
            if members and has_version_of_member(record, members[0]):
                runs += [run for run in get_current_runs(members[0]) if not run[1]]
        elif runs and record.config.get("train.epochs"):
            expected = get_expected_pipeline(record)
        return any(pipeline >= expected for pipeline, _ in runs)

    return {trial_id for trial_id, record in records_by_id.items() if not is_current(record)}
