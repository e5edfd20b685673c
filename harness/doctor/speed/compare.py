"""The comparisons of one benchmark. Each implementation runs in its own process."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points

from harness.doctor import device_calls
from harness.doctor.host import describe_processor
from harness.errors import InvalidInputError, TrialError, suggest_name
from harness.model.benchmark import Benchmark
from harness.utils.machine import get_processor
from harness.worker.attempt import AttemptEndedError
from harness.worker.calls import IsolatedCaller

from . import parity, timing
from .timing import Timing
from .workload import CAPTIONS_PER_IMAGE, has_pixel_input, resolve_benchmark_settings

_TIMEOUT_SECONDS = 1800.0
_GPU_IMAGE_COUNT = 1000
_CPU_IMAGE_COUNT = 20
_CPU_REGION_SET_COUNT = 100


@dataclass
class Comparison:
    work: str
    precision: str
    compared: str | None
    """The quantities that were checked for agreement between the two implementations."""
    fast: Timing | None = None
    plain: Timing | None = None
    problem: str | None = None
    suite_hours: dict[str, float] = field(default_factory=dict)


def load_benchmarks(names: list[str]) -> list[Benchmark]:
    """Load the benchmarks in `names`, or all of them if it is empty."""
    entry_points_by_name = {
        entry_point.name: entry_point for entry_point in entry_points(group="harness.benchmarks")
    }
    for name in names:
        if name not in entry_points_by_name:
            raise InvalidInputError(
                f"--model: no benchmark of {name}. {suggest_name(name, entry_points_by_name)}"
            )
    return [entry_points_by_name[name].load() for name in names or entry_points_by_name]


def describe_hardware() -> tuple[bool, str]:
    """Return whether there is a GPU, and a description of the hardware and the PyTorch version."""
    with closing(IsolatedCaller(_TIMEOUT_SECONDS)) as call:
        torch_build = call(device_calls.get_torch_build)
        hardware = (
            call(partial(device_calls.get_gpu_info, 0)).name
            if torch_build.gpu_count
            else describe_processor()
        )
    return torch_build.gpu_count > 0, f"{hardware}, with PyTorch {torch_build.version}"


def get_precisions(has_gpu: bool) -> list[str]:
    """Return the precisions to measure. The last is the tuned one; the paper suites use bf16."""
    if has_gpu:
        return ["bf16"]
    return ["fp32", "bf16"] if get_processor().has_bf16 else ["fp32"]


def _call_in_new_process[T](function: Callable[[], T]) -> T:
    with closing(IsolatedCaller(_TIMEOUT_SECONDS)) as call:
        try:
            return call(function)
        except AttemptEndedError as error:
            raise TrialError(f"{error.outcome.cause}\n{call.log.getvalue()[-4000:]}") from None


def iter_comparisons(benchmark: Benchmark, has_gpu: bool) -> Iterator[Comparison]:
    if benchmark.plain_losses:
        for precision in get_precisions(has_gpu):
            yield compare_steps(benchmark, precision)
    if benchmark.part:
        yield _compare_parts(benchmark, get_precisions(has_gpu)[-1])
    cpu_image_count = _CPU_IMAGE_COUNT if has_pixel_input(benchmark) else _CPU_REGION_SET_COUNT
    yield compare_scoring(benchmark, _GPU_IMAGE_COUNT if has_gpu else cpu_image_count)


def compare_steps(benchmark: Benchmark, precision: str) -> Comparison:
    comparison = Comparison(f"{benchmark.title}, a step", precision, "losses and gradients")
    try:
        comparison.fast = _call_in_new_process(
            partial(timing.time_step, benchmark, precision, True)
        )
        assert comparison.fast.batch_size
        comparison.work += f" of batch {comparison.fast.batch_size}"
        full_batch_size = resolve_benchmark_settings(benchmark, {})["train"]["batch_size"]
        hours = comparison.fast.seconds * full_batch_size / comparison.fast.batch_size / 3600
        comparison.suite_hours = {
            name: hours * step_count for name, step_count in benchmark.suite_steps.items()
        }
        comparison.plain = _call_in_new_process(
            partial(timing.time_step, benchmark, precision, False)
        )
        comparison.problem = _call_in_new_process(
            partial(parity.find_step_mismatch, benchmark, precision)
        )
    except TrialError as error:
        comparison.problem = str(error)
    return comparison


def _compare_parts(benchmark: Benchmark, precision: str) -> Comparison:
    """Time `benchmark.part`. Its agreement is covered by the comparison of the full step."""
    assert benchmark.part
    comparison = Comparison(benchmark.part.title, precision, None)
    try:
        comparison.fast = _call_in_new_process(
            partial(timing.time_part, benchmark, precision, True)
        )
        comparison.work += f", batch {comparison.fast.batch_size}"
        comparison.plain = _call_in_new_process(
            partial(timing.time_part, benchmark, precision, False)
        )
    except TrialError as error:
        comparison.problem = str(error)
    return comparison


def compare_scoring(benchmark: Benchmark, image_count: int) -> Comparison:
    title = f"{benchmark.title}, testing {image_count:,} x {CAPTIONS_PER_IMAGE * image_count:,}"
    comparison = Comparison(title, "fp32", "ranks")
    try:
        comparison.fast, fast_scores = _call_in_new_process(
            partial(timing.time_scoring, benchmark, image_count, True)
        )
        comparison.plain, reference_scores = _call_in_new_process(
            partial(timing.time_scoring, benchmark, image_count, False)
        )
        comparison.problem = parity.find_rank_mismatch(fast_scores, reference_scores)
    except TrialError as error:
        comparison.problem = str(error)
    return comparison
