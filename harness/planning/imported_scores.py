"""Storage of scores that were computed outside the harness."""

from harness.data.image_files import MISSING_DIGEST
from harness.data.source import DataSource
from harness.errors import InvalidInputError
from harness.evaluation.judgments import get_judgment_notes
from harness.evaluation.metrics import have_equal_rankings, is_same_run
from harness.evaluation.protocols import Evaluation
from harness.fingerprint.ids import assign_trial_id, compute_import_keys
from harness.store.record import Protocol, Record, get_timestamp
from harness.store.store import Store

from .pinning import create_target


def save_imported_scores(
    store: Store,
    source: DataSource,
    split: str,
    protocol: Protocol,
    name: str,
    seed: int,
    evaluation: Evaluation,
) -> Record:
    """Store `evaluation` as seed `seed` of the row `name`, and return its record.

    Raise `InvalidInputError` if that seed has different scores, or another seed has the same ones.
    """
    has_images = MISSING_DIGEST not in source.get_image_index(split).digests
    target = create_target(
        source, split, protocol, source.get_fingerprint(split).images if has_images else None
    )
    record = assign_trial_id(
        Record(
            trial="",
            kind="imported",
            state="done",
            variant=name,
            model="imported",
            dataset=source.dataset.name,
            seed=seed,
            **compute_import_keys(name, split, protocol, (target.annotations, target.images)),
            pipeline=0,
            target=target,
            notes=get_judgment_notes(source, split, protocol),
            metrics={"test": evaluation.metrics},
            selection="imported, so not known",
            finished=get_timestamp(),
        )
    )
    existing = store.reload_record(record)
    if existing and existing.state == "done":
        if not have_equal_rankings(store.load_queries(existing), evaluation.queries):
            raise InvalidInputError(
                f"Other scores are already stored as {name}, seed {seed}. "
                "Choose another --name or --seed."
            )
        return record
    _reject_duplicate_run(store, record, evaluation)
    store.create()
    record = store.save_queries(record, evaluation.queries)
    store.save_record(record)
    return record


def _reject_duplicate_run(store: Store, record: Record, evaluation: Evaluation) -> None:
    """Reject scores that repeat another seed's, which would appear as two runs with zero variance."""
    row_key = (record.settings, record.target.annotations)
    for stored in store.list_records():
        is_same_row = (
            stored.settings,
            stored.target.annotations,
        ) == row_key and stored.state == "done"
        is_other_seed = is_same_row and stored.seed != record.seed
        if is_other_seed and is_same_run(store.load_queries(stored), evaluation.queries):
            raise InvalidInputError(
                f"These scores are a repeat: up to rounding, they rank the queries as those of "
                f"{record.variant}, seed {stored.seed}, do. A seed needs a training run of its "
                "own. Scores that are imported once get an interval over the test set."
            )
