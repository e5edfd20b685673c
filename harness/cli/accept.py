from collections import Counter
from typing import TYPE_CHECKING

from harness.utils.console import format_count

from . import options as o

if TYPE_CHECKING:
    from collections.abc import Iterator

    from harness.planning.trials import Trial
    from harness.store.record import Record
    from harness.store.store import Store


def accept(
    suite: o.Suite,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    yes: o.Yes = False,
) -> None:
    """Show what has changed since a suite's older results, and accept them as still valid."""
    from harness.fingerprint.matching import MatchKind
    from harness.planning import retention

    plan = o.open_plan(suite, assignments, store, data_root, accept_old=True)
    pairs = retention.get_matches(plan, MatchKind.OLDER)
    if not pairs:
        print("This suite has no results from older code.")
        return
    descriptions: dict[str, str] = {}
    counts: Counter[tuple[str, str, str, str]] = Counter()
    for old, trial in pairs:
        new = trial.record
        key = repr([old.version, old.settings, old.inputs, new.version, new.settings])
        if key not in descriptions:
            descriptions[key] = "\n".join(_describe_changes(old, trial, plan.store))
        counts[new.family, old.version, new.version, descriptions[key]] += 1
    for (family, old_version, new_version, description), count in counts.items():
        print(f"{family}: {format_count(count, 'result')} of {old_version}, now {new_version}.")
        print(description)
    result_count_text = format_count(len(pairs), "result")
    if o.confirm_action(yes, f"Accept {result_count_text} as unaffected by these changes?"):
        retention.accept_outdated_results(plan)
        print(f"Accepted {result_count_text}. Reports will say so.")
        updated_plan = o.open_plan(suite, assignments, store, data_root, accept_old=False)
        if count := sum(
            bool(trial.outdated_record and trial.members)
            for trial in updated_plan.get_pending_trials()
        ):
            print(
                f"`harness run` repeats {format_count(count, 'evaluation')} with the current code."
            )
    else:
        print(f"Nothing was recorded. --yes accepts {result_count_text}.")


def _describe_changes(old: Record, trial: Trial, store: Store) -> Iterator[str]:
    """Yield the differences in settings, source and inputs between `old` and the planned `trial`."""
    from harness.fingerprint.code.archive import diff_files, diff_inputs
    from harness.store.record import get_project_files

    assert trial.current_code and trial.training
    new = trial.record
    if old.pipeline != new.pipeline:
        yield "  The harness or its built-in model now trains differently. See the changelog."
    if trial.current_code.legacy.is_affected_by_known_bug(old):
        yield "  The release that trained them dropped encoder tensors or bypassed modified layers."
    for key in trial.training.settings.get_changed_defaults(old):
        yield f"  The default of {key} is now {new.config[key]}."
    old_inputs = trial.current_code.get_inputs(old)
    new_inputs = trial.current_code.snapshot.get_digests(old_inputs)
    before = store.sources.read_files(old.code, old_inputs)
    if old.code != new.code and not before:
        yield "  Their source was not kept, as 0.2.0 kept none, so no difference can be shown."
    elif old.code != new.code or old_inputs != new_inputs:
        code = trial.current_code.code
        paths = [*get_project_files(new_inputs), *code.side_files]
        side_files = {path: trial.current_code.snapshot.get_file(path).content for path in paths}
        yield from diff_files(before, side_files | code.get_source_files(), ("then", "now"))
        yield from (f"  {line}" for line in diff_inputs(old_inputs, new_inputs))
