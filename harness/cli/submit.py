from pathlib import Path
from typing import Annotated

import typer

from harness.errors import InvalidInputError, suggest_name

from . import options as o

_LOCAL_RUN_OPTIONS = ("--address", "--wait-for-nodes", "--debug")
_GPU_COUNT_OPTIONS = ("--gres", "--gpus", "-G", "-N")


def submit(
    context: typer.Context,
    suite: o.Suite,
    nodes: Annotated[int, typer.Option(min=1, help="The number of nodes.")] = 1,
    gpus_per_node: Annotated[
        str, typer.Option(metavar="[TYPE:]COUNT", help="By default with 8 cores and 24 GB each.")
    ] = "0",
    partition: Annotated[str | None, typer.Option(help="Slurm's partition.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to charge.")] = None,
    time: Annotated[
        str | None, typer.Option(help="The limit of each allocation, such as 4:00:00.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the batch script, and submit nothing.")
    ] = False,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    reports: o.Reports = o.DEFAULT_REPORTS,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    only: o.Only = None,
    restore_weights: o.RestoreWeights = False,
    accept_old: o.AcceptOld = False,
) -> None:
    """Run a suite as a Slurm job that requeues itself until done. Other options go to sbatch."""
    from harness.sweep.slurm.submission import BatchJob

    for name in (argument.partition("=")[0] for argument in [str(suite), *context.args]):
        if name in _LOCAL_RUN_OPTIONS:
            raise InvalidInputError(f"{name} does not apply: the job starts its own Ray cluster.")
    if str(suite).startswith("-"):
        raise InvalidInputError(f"Name the suite before sbatch's options, such as {suite}.")
    run_arguments = [
        str(suite),
        *(f"--set={assignment}" for assignment in assignments or []),
        *(f"--only={variant}" for variant in only or []),
        f"--store={store}",
        f"--reports={reports}",
        f"--data-root={data_root}",
        *(["--restore-weights"] if restore_weights else []),
        *(["--accept-old-code"] if accept_old else []),
    ]
    sbatch_arguments = [
        *([f"--partition={partition}"] if partition else []),
        *([f"--account={account}"] if account else []),
        *context.args,
    ]
    job = BatchJob(suite.stem, run_arguments, nodes, gpus_per_node, time, sbatch_arguments)
    is_gpu_count_overridden = any(word.startswith(_GPU_COUNT_OPTIONS) for word in context.args)
    gpu_count = None if is_gpu_count_overridden else nodes * job.gpu_count_per_node
    _validate_suite(suite, assignments or [], data_root, only or [], gpu_count)
    if dry_run:
        print(job.format_script(), end="")
    elif submitted_job := job.submit():
        print(f"Submitted job {submitted_job.job_id}\nLog: {submitted_job.log_path}")


def _validate_suite(
    suite: Path, assignments: list[str], data_root: Path, only: list[str], gpu_count: int | None
) -> None:
    """Reject errors before the job waits in the queue. The data may be absent from a login node."""
    from harness.suite.expand import expand_suite
    from harness.suite.loader import load_suite

    expansion = expand_suite(load_suite(suite, assignments), data_root)
    for name in only:
        if name not in expansion.variant_names:
            suggestion = suggest_name(name, expansion.variant_names)
            raise InvalidInputError(f"--only: no variant {name}. {suggestion}")
    required_gpus = expansion.suite.resources.gpus or 0
    if gpu_count is not None and required_gpus > gpu_count:
        raise InvalidInputError(
            f"resources.gpus ({required_gpus:g}) exceeds --nodes times --gpus-per-node ({gpu_count})."
        )
