"""Execution of a plan's missing work: its searches, then its trials as they become ready."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from harness.analysis import apply_adaptive_seeds
from harness.doctor.checklists import Requirements
from harness.errors import format_list
from harness.planning.plan import Plan
from harness.planning.retention import (
    create_restore_jobs,
    finish_restoring,
    get_required_trial_ids,
    update_stored_metadata,
)
from harness.planning.search import PlannedSearch, Range
from harness.store.directory import Directory
from harness.store.journal import Journal
from harness.store.locks import LockHeldError, acquire_lock, is_locked
from harness.store.maintenance import hold_references
from harness.store.store import CHECKPOINT_FILE, SEARCH_COLLECTION
from harness.train.job import Job
from harness.utils.console import format_count, print_message
from harness.worker.attempt import AttemptEndedError
from harness.worker.calls import IsolatedCaller
from harness.worker.fork_client import preload_cpu_workers
from harness.worker.training import Device

from .allocation import allocate_resources, uses_local_gpus
from .debug import DebugRunner, is_debugger_attached
from .dispatch import DeviceHealth, Dispatcher
from .job_graph import JobGraph
from .job_queue import JobQueue
from .preflight import (
    NodeInspection,
    check_data,
    prepare_shared_data,
    require_weights,
    select_representative_jobs,
)
from .progress import ProgressView
from .ray.cluster import ClusterConnection, connect_to_ray
from .ray.environment import create_scratch_directory
from .trackers import require_trackers, sync_trackers

if TYPE_CHECKING:
    from .ray.tuning import TuneRunner

Runner = Callable[[JobQueue, PlannedSearch | None], None]
_POLL_SECONDS = 1.0


def run_plan(
    plan: Plan,
    cluster: ClusterConnection | None,
    debug: bool,
    only: list[str],
    all_weights: bool,
) -> tuple[Plan, dict[str, str]]:
    """Run the missing trials of `plan`. Return the updated plan and the cause of each failure."""
    selected_plan = plan.select_variants(only)
    store = plan.store
    require_trackers(plan.expansion.suite)
    selected_plan.require_data()
    fingerprints = {
        fingerprint
        for planned_trial in selected_plan.get_representative_trials()
        + selected_plan.reserve_trials
        for fingerprint in planned_trial.record.fingerprints
    }
    fingerprints |= {
        fingerprint
        for planned_search in selected_plan.searches
        for job in planned_search.create_placeholder_jobs()
        for fingerprint in job.record.fingerprints
    }
    if plan.factory.pinner.hash_pixels(fingerprints):  # which may reveal leaks
        plan = plan.reload_results()
        selected_plan = plan.select_variants(only)
    if store.exists:
        with suppress(OSError):  # a store that is read-only can still be reported on
            update_stored_metadata(selected_plan)
            plan.factory.pinner.save_commits()
    searches = [
        planned_search
        for planned_search in selected_plan.searches
        if not planned_search.is_finished or planned_search.journal.failures
    ]
    restore_jobs = create_restore_jobs(selected_plan, all_weights)
    jobs = (
        restore_jobs
        + [trial.job for trial in selected_plan.get_pending_trials() if trial.job]
        + [job for search in searches for job in search.create_placeholder_jobs()]
    )
    if not jobs:
        with sync_trackers(lambda: selected_plan):
            return plan, {}
    check_data(plan.factory.pinner.sources.values(), jobs)
    store.create()
    plan.factory.pinner.save_commits()
    require_weights(store, jobs, {job.record.supersedes or "" for job in restore_jobs})
    plan.factory.leak_detector.save_hashes(fingerprints)
    if cluster:
        prepare_shared_data(jobs)
        _probe_side_files(plan, jobs)

    failures: dict[str, str] = {}
    with hold_references(store) as add_references:
        graph = JobGraph(plan, only, lambda plan: add_references(get_required_trial_ids(plan)))
        portable_jobs = [*map(plan.factory.attach_side_files, jobs)]
        with (
            sync_trackers(lambda: graph.selected_plan),
            _open_runner(plan, portable_jobs, cluster, debug) as runner,
        ):
            failures |= _restore_weights(restore_jobs, graph, runner)
            for search in searches:
                _run_search(search, runner)
            if searches or restore_jobs:
                graph.set_plan(apply_adaptive_seeds(graph.plan.reload_results()))
            failures |= _run_graph(graph, runner)
    plan = graph.plan
    for trial in plan.select_variants(only).get_pending_trials():
        if changed_inputs := trial.get_changed_inputs():
            failures.setdefault(
                trial.record.trial, f"inputs changed during the sweep: {changed_inputs}"
            )
    return plan, failures


def _restore_weights(restore_jobs: list[Job], graph: JobGraph, runner: Runner) -> dict[str, str]:
    """Run those of `restore_jobs` that are new, and return the cause of each failure."""
    jobs = graph.take_jobs(restore_jobs)
    if not jobs:
        return {}
    title = f"{graph.plan.expansion.suite.name}, lost weights"
    failures = _run_until_finished(jobs, title, graph, runner, follows_edges=False)
    for message in finish_restoring(graph.plan.store, jobs):
        print_message(message)
    graph.reload_plan()
    return failures


def _run_graph(graph: JobGraph, runner: Runner) -> dict[str, str]:
    """Run the trials of `graph`, and any seeds that verdicts need. Return each failure's cause."""
    failures: dict[str, str] = {}
    title = suite_name = graph.plan.expansion.suite.name
    while graph.count_ready_jobs():
        failures |= _restore_weights(create_restore_jobs(graph.selected_plan), graph, runner)
        failures |= _run_until_finished(graph.take_ready_jobs(), title, graph, runner)
        graph.reload_plan()
        if not graph.count_ready_jobs():
            graph.set_plan(apply_adaptive_seeds(graph.plan))
            title = f"{suite_name}, more seeds for the open verdicts"
            if graph.count_ready_jobs():
                added_trials = format_count(graph.count_waiting_jobs(), "more trial")
                print_message(f"Some verdicts are open: {added_trials}.")
    return failures


def _probe_side_files(plan: Plan, jobs: list[Job]) -> None:
    """Find the files that plug-ins read after import, which other nodes may not have."""
    plugin_jobs = {job.record.settings: job for job in jobs if job.code.user_sources}
    if not plugin_jobs:
        return
    from harness.train.inputs import trace_job_inputs

    with closing(IsolatedCaller(plan.expansion.suite.resources.stall_seconds)) as call:
        for job in plugin_jobs.values():
            with suppress(AttemptEndedError):  # the trial reports the failure
                inputs = call(partial(trace_job_inputs, job, plan.store))
                plan.factory.get_current_code(job).snapshot.get_digests(inputs)


@contextmanager
def _open_runner(
    plan: Plan, jobs: list[Job], cluster: ClusterConnection | None, debug: bool
) -> Iterator[Runner]:
    with (
        _open_debug_runner(plan, jobs)
        if debug
        else _open_tune_runner(plan, jobs, cluster) as runner
    ):
        yield runner


def _create_inspection(
    plan: Plan, jobs: list[Job], uses_gpus: bool, worker_count: int
) -> NodeInspection:
    train_settings = [job.train for job in jobs if job.is_training]
    requirements = Requirements(
        needs_gpus=uses_gpus,
        worker_count=worker_count,
        needs_compiler=any(train.capture for train in train_settings),
        precisions=frozenset(job.train.precision for job in jobs),
    )
    stall_seconds = plan.expansion.suite.resources.stall_seconds
    return NodeInspection(select_representative_jobs(jobs), plan.store, requirements, stall_seconds)


@contextmanager
def _open_debug_runner(plan: Plan, jobs: list[Job]) -> Iterator[Runner]:
    debug_runner = DebugRunner(plan.store, plan.expansion.suite.resources)
    is_training = any(job.is_training for job in jobs)
    has_cpu_workers = not (debug_runner.uses_gpu or is_debugger_attached())
    with (
        create_scratch_directory() as scratch_directory,
        preload_cpu_workers(scratch_directory, is_training) if has_cpu_workers else nullcontext(),
        closing(debug_runner),
    ):
        report = _create_inspection(plan, jobs, debug_runner.uses_gpu, 1).inspect_local_machine(
            debug_runner.caller
        )
        report.print_summary(debug_runner.describe_device(debug_runner.placement.device))
        report.preparation.report_and_check_space(jobs, 1, plan.store)
        yield lambda queue, search: debug_runner.run(queue)


@contextmanager
def _open_tune_runner(
    plan: Plan, jobs: list[Job], cluster: ClusterConnection | None
) -> Iterator[Runner]:
    resources = plan.expansion.suite.resources
    is_cpu_only = not uses_local_gpus(resources)
    with (
        nullcontext(cluster.connect()) if cluster else connect_to_ray(None, is_cpu_only) as scratch
    ):
        from .ray.autoscaler import get_alive_node_resources, wait_for_capacity
        from .ray.autoscaler_status import get_autoscaler_status
        from .ray.nodes import NodePool
        from .ray.tuning import TuneRunner

        is_autoscaling = cluster is not None and get_autoscaler_status().is_managed
        if is_autoscaling:
            wait_for_capacity(resources)
        search_trial_count = sum(search.spec.trials or 1000 for search in plan.searches)
        allocation = allocate_resources(
            resources,
            get_alive_node_resources(),
            len(plan.get_unique_trials()) + search_trial_count,
        )
        allocation.require_capacity(get_alive_node_resources())
        inspection = _create_inspection(plan, jobs, allocation.gpus > 0, allocation.worker_count)
        with NodePool(allocation, inspection, is_autoscaling) as nodes:
            report = nodes.inspect_all_nodes() if cluster else nodes.inspect_embedded_node()
            report.preparation.report_and_check_space(jobs, nodes.compute_capacity(), plan.store)
            health = DeviceHealth(nodes)
            yield partial(
                _run_with_tune, TuneRunner(Dispatcher(plan.store, health), nodes, scratch)
            )
            unhealthy_nodes = [
                f"{nodes.describe_device(Device(node_id))}: {reason}"
                for node_id, reason in nodes.unhealthy.items()
            ]
            if exclusions := unhealthy_nodes + health.describe_unhealthy_devices():
                print_message(f"This sweep left out:{format_list(exclusions)}")


def _run_with_tune(tune_runner: TuneRunner, queue: JobQueue, search: PlannedSearch | None) -> None:
    from .ray.tuning import create_asha_scheduler

    scheduler = None
    if search and search.spec.scheduler == "asha":
        epochs = search.space.get("train.epochs", [search.first_row.config.train.epochs])
        max_epochs = epochs.high if isinstance(epochs, Range) else max(epochs)
        scheduler = create_asha_scheduler(int(max_epochs), search.journal.search_trials)
    tune_runner.run(queue, search is not None, scheduler)


def _wait_for_locks(directories: list[Directory], description: str) -> None:
    if any(map(is_locked, directories)):
        print_message(f"Waiting for {description} that another sweep is running.")
    while any(map(is_locked, directories)):
        time.sleep(_POLL_SECONDS)


def _run_until_finished(
    jobs: list[Job], title: str, graph: JobGraph, runner: Runner, follows_edges: bool = True
) -> dict[str, str]:
    """Run `jobs`, and retry those that another sweep had locked but did not finish.

    With `follows_edges`, the jobs of `graph` that they make ready are run too.
    """
    store = graph.plan.store
    failures: dict[str, str] = {}
    while jobs:
        total = len(jobs) + (graph.count_waiting_jobs() if follows_edges else 0)
        with ProgressView(title, total) as view:
            view.swept = graph.get_swept_values()
            queue = JobQueue(jobs, view, graph if follows_edges else None)
            runner(queue, None)
        failures |= queue.failures
        _wait_for_locks(
            [store.get_directory(job.record) for job in queue.locked_jobs],
            format_count(len(queue.locked_jobs), "trial"),
        )
        records = store.get_records(job.record.trial for job in queue.locked_jobs)
        jobs = [
            locked_job
            for locked_job in queue.locked_jobs
            if locked_job.record.trial not in records
            or records[locked_job.record.trial].state == "partial"
        ]
    return failures


def _run_search(search: PlannedSearch, runner: Runner) -> None:
    from .search_queue import SearchQueue

    spec = search.spec
    store = search.store
    title = f"Search for {search.row.variant} on {search.row.data.label}"
    with suppress(LockHeldError), acquire_lock(search.directory):
        search.journal = Journal.read(search.directory)
        search.journal.reset_failures()
        search.journal.write(search.directory)
    while not search.is_finished:
        _wait_for_locks([search.directory], "the search")
        remaining_seconds = spec.minutes and 60 * spec.minutes - search.journal.seconds
        try:
            with (
                acquire_lock(search.directory) as lock,
                ProgressView(title, spec.trials, remaining_seconds) as view,
            ):
                runner(SearchQueue(search, view, lock), search)
        except LockHeldError:
            continue
    for search_trial in search.journal.search_trials:
        if search_trial.state == "stopped":
            (store.root / SEARCH_COLLECTION / search_trial.trial).remove(CHECKPOINT_FILE)
