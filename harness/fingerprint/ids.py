"""Model ids and trial ids. Labels, paths, hardware and presentation affect neither.

A trained model is identified by its settings, code, seed, and training and validation data. A trial
is an evaluation of one or more such models on a test split, under a protocol and the `test.*`
settings.
"""

from collections.abc import Mapping, Sequence

from harness.store.record import Record
from harness.utils.hashing import compute_digest

SplitFingerprints = Mapping[str, tuple[str, str]]
"""For each split that is used, the fingerprints of its annotations and of its images."""


def compute_data_key(splits: SplitFingerprints) -> str:
    return compute_digest(dict(splits))


def compute_model_id(record: Record, splits: SplitFingerprints) -> str:
    """Return the id of the trained model. The test split is included only if every epoch is tested."""
    tests_each_epoch = record.config.get("train.best_test_epoch")
    used_splits = {
        name: fingerprints
        for name, fingerprints in splits.items()
        if name != "test" or tests_each_epoch
    }
    parts = (
        record.settings,
        compute_data_key(used_splits),
        record.code,
        record.pipeline,
        record.seed,
    )
    return "m" + compute_digest(*parts)[:15]


def shares_training_data(stored: Record, splits: SplitFingerprints) -> bool:
    """Return whether the data of `stored` equals `splits`, apart from the test split."""
    stored_test = (stored.target.annotations, stored.target.images or "")
    return stored.data == compute_data_key({**splits, "test": stored_test})


def assign_trial_id(record: Record) -> Record:
    """Return `record` with its trial id. The prefix "t" stops YAML from parsing the id as a number."""
    parts = (
        record.settings,
        record.data,
        record.code,
        record.pipeline,
        record.seed,
        record.member_seeds,
    )
    return record.copy_with(trial="t" + compute_digest(*parts)[:15])


def compute_evaluation_keys(
    members: Sequence[Record], data: Sequence[str], protocol: str, test: Mapping[str, object]
) -> dict[str, str]:
    """Return the `settings` and `data` keys of a trial that evaluates the stored models `members`.

    `data` has the key of each dataset that it reads, and `test` the effective `test.*` settings.
    """
    first_member = members[0]
    parts: list[object] = [first_member.settings, len(members), protocol]
    if test:
        parts.append(dict(test))
    if len({(m.settings, m.data, m.code, m.pipeline) for m in members}) > 1:
        parts.append([member.trial for member in members])  # the first does not identify the rest
    return {"settings": compute_digest(*parts), "data": compute_digest(first_member.data, *data)}


def compute_import_keys(
    name: str, split: str, protocol: str, test: tuple[str, str | None]
) -> dict[str, str]:
    """Return the `settings` and `data` keys of imported scores. `test` is the split's fingerprints."""
    return {"settings": compute_digest(name, split, protocol), "data": compute_digest(*test)}
