"""Failure handling by the dispatcher, on simulated devices."""

from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

import pytest

from harness.store.store import Store
from harness.sweep.dispatch import MAX_RETRIES, DeviceHealth, Dispatcher
from harness.sweep.job_queue import JobQueue
from harness.sweep.progress import ProgressView
from harness.worker.attempt import AttemptStatus, Outcome
from harness.worker.training import Device
from support import suites

DONE = Outcome(AttemptStatus.DONE)
FAULTS = {
    "crash": Outcome(AttemptStatus.LOST, "SIGSEGV", "in epoch 1, step 1"),
    "exception": Outcome(AttemptStatus.FAILED, "OSError: I/O error", is_unexplained=True),
    "stall": Outcome(
        AttemptStatus.FAILED, "No progress", "in epoch 1, step 1", is_unexplained=True
    ),
}


@dataclass
class SimulatedGpus:
    count: int
    attempts: Counter = field(default_factory=Counter)

    def describe_device(self, device):
        return f"GPU {device.gpu_id}"

    def has_capacity(self, without):
        return len(without) < self.count

    def run_sweep(self, trial_count, get_outcome, random):
        """Run `trial_count` jobs and return the failed seeds and the unhealthy GPU ids.

        Failed attempts finish first, so a faulty GPU would drain the queue unless excluded.
        """
        jobs = [
            trial.job
            for trial in suites.plan_suite(
                suites.write_tiny_suite(seeds=list(range(trial_count)))
            ).trials
        ]
        dispatcher, queue = (
            Dispatcher(Store("runs"), DeviceHealth(self)),
            JobQueue(jobs, ProgressView("", trial_count)),
        )
        dispatcher.start_queue(queue)
        devices, running = [Device("node", str(n)) for n in range(self.count)], {}
        while queue.waiting or queue.started:
            for device in random.sample(devices, len(devices)):
                is_available = (
                    device not in running and device not in dispatcher.health.get_excluded_devices()
                )
                if is_available and (assignment := dispatcher.assign_next_job()):
                    if device in dispatcher.health.get_excluded_devices(assignment.trial_id):
                        dispatcher.handle_outcome(
                            assignment, Outcome(AttemptStatus.DECLINED), [device]
                        )
                        continue
                    self.attempts[assignment.job.record.seed] += 1
                    running[device] = assignment, get_outcome(assignment.job, device.gpu_id)
            failing = [device for device, (_, outcome) in running.items() if outcome != DONE]
            if running:
                device = random.choice(failing or list(running))
                dispatcher.handle_outcome(*running.pop(device), [device])
        failed = {job.record.seed for job in jobs if job.record.trial in queue.failures}
        return failed, {device.gpu_id for device in dispatcher.health.unhealthy}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_gpu_is_excluded_after_two_retried_trials(fault, seed, capsys):
    gpus = SimulatedGpus(2 + seed)
    result = gpus.run_sweep(
        20, lambda job, gpu_id: FAULTS[fault] if gpu_id == "1" else DONE, Random(seed)
    )
    assert result == (set(), {"1"}) and sorted(gpus.attempts.values()) == [1] * 18 + [2, 2]
    assert "Leaving out GPU 1" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_trials_fail_within_two_attempts_without_excluding_gpus(fault, seed):
    gpus, faulty_seeds = SimulatedGpus(1 + seed), set(Random(seed).sample(range(20), 12))

    def get_outcome(job, gpu_id):
        return FAULTS[fault] if job.record.seed in faulty_seeds else DONE

    assert gpus.run_sweep(20, get_outcome, Random(seed)) == (faulty_seeds, set())
    assert all(
        count <= (2 if trial in faulty_seeds else 1) for trial, count in gpus.attempts.items()
    )


def test_trial_lost_at_different_steps_fails_after_max_retries():
    gpus = SimulatedGpus(1)

    def get_outcome(job, gpu_id):
        return replace(FAULTS["crash"], step=f"in epoch {gpus.attempts[0]}")

    assert gpus.run_sweep(1, get_outcome, Random(0)) == ({0}, set())
    assert gpus.attempts[0] == MAX_RETRIES + 1
    assert f"lost {MAX_RETRIES + 1} times. Last: SIGSEGV" in Store("runs").list_records()[0].error


def test_crashing_fast_path_level_is_excluded_without_failing_trial_or_gpu():
    excluded_levels = []

    def get_outcome(job, gpu_id):
        excluded_levels.append(job.excluded_levels)
        level = ("compiled graph", "graph", None)[len(job.excluded_levels)]
        return Outcome(AttemptStatus.LOST, "SIGABRT", "while checking", level) if level else DONE

    assert SimulatedGpus(2).run_sweep(1, get_outcome, Random(0)) == (set(), set())
    assert excluded_levels == [(), ("compiled graph",), ("compiled graph", "graph")]
