from harness import api

from . import options as o


def plan(
    suite: o.Suite,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    accept_old: o.AcceptOld = False,
    as_json: o.Json = False,
) -> None:
    """Check a suite and list its trials as new, partial, failed or done."""
    result = api.plan(
        suite, set=assignments, store=store, data_root=data_root, accept_old_code=accept_old
    )
    if as_json:
        o.print_json(result.trials)
    else:
        result.show()
