from harness import api

from . import options as o


def report(
    suite: o.OptionalSuite = None,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    reports: o.Reports = o.DEFAULT_REPORTS,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    accept_old: o.AcceptOld = False,
) -> None:
    """Write a suite's reports from stored results. Without a suite, write the leaderboard."""
    api.report(
        suite,
        set=assignments,
        store=store,
        reports=reports,
        data_root=data_root,
        accept_old_code=accept_old,
    ).show()
