"""Computation of a full batch's gradient in the memory of one micro-batch.

A model sees the other micro-batches as it sees other ranks. In the first pass they run in lockstep
with gradients disabled for the parameters, so that an autograd graph is kept only from
`batch.gather` onwards. That gives the loss and its gradient with respect to every gathered tensor.
In the second pass each runs alone, and that gradient is backpropagated through its rows.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.data.loader import RawBatch
from harness.errors import TrialError
from harness.model import distributed
from harness.model.batch_norm import apply_batch_norm
from harness.utils import devices, heartbeat
from harness.utils.memory import release_freed_memory

from .snapshot import RandomState, Snapshot
from .step import Step, sum_losses


class GatherRequest(NamedTuple):
    """The arguments of a `gather` call in which a micro-batch is suspended."""

    rows: Tensor
    is_across_ranks: bool
    has_gradients: bool


class _CancelledError(BaseException):
    """Terminates a thread whose step has failed in another thread."""


class MicroBatchCoroutine:
    """The pass of one micro-batch, in a thread that runs only while the caller is in `advance`.

    A thread is needed because PyTorch's autocast and gradient modes are thread-local.
    """

    def __init__(self, function: Callable[[], Any], index: int, count: int) -> None:
        self.index = index
        self.count = count
        self.result: Any = None
        self._responses: SimpleQueue[Tensor | _CancelledError | None] = SimpleQueue()
        self._requests: SimpleQueue[GatherRequest | BaseException | None] = SimpleQueue()
        threading.Thread(target=self._run, args=[function], daemon=True).start()

    def advance(self, gathered: Tensor | None) -> GatherRequest | None:
        """Resume with `gathered` and return the next request, or None when `result` is set."""
        self._responses.put(gathered)
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        return request

    def cancel(self) -> None:
        self._responses.put(_CancelledError())

    def gather(self, rows: Tensor, across_ranks: bool) -> Tensor:
        self._requests.put(GatherRequest(rows, across_ranks, torch.is_grad_enabled()))
        return self._wait_for_response().clone()  # the model may write to it

    def _wait_for_response(self) -> Any:
        response = self._responses.get()
        if isinstance(response, _CancelledError):
            raise response
        return response

    def _run(self, function: Callable[[], Any]) -> None:
        distributed.current_micro_batch.set(self)
        try:
            self._wait_for_response()
            self.result = function()
        except BaseException as error:
            self._requests.put(error)
        else:
            self._requests.put(None)


BatchPass = Callable[[RawBatch, int | None], Any]
"""A pass over a raw batch and its `Texts.capacity`."""
_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class _GatheredRows:
    local_rows: Tensor
    """The rows of this rank's micro-batches."""
    sizes: list[int]
    all_rows: Tensor
    gradient: Tensor | None = None
    """The gradient of the loss with respect to `local_rows`."""


class _Replay:
    """The second pass of a micro-batch, which receives the tensors gathered in the first pass."""

    def __init__(self, gathered: list[_GatheredRows], index: int, count: int) -> None:
        self.index = index
        self.count = count
        self.remaining = iter(gathered)
        self.surrogate_losses: list[Tensor] = []
        """Scalars with the same gradient as the loss with respect to this micro-batch's rows."""

    def gather(self, rows: Tensor, across_ranks: bool) -> Tensor:
        gathered = next(self.remaining)
        if rows.requires_grad and gathered.gradient is not None:
            gradient = gathered.gradient.split(gathered.sizes)[self.index]
            self.surrogate_losses.append((rows.float() * gradient.float()).sum())
        return gathered.all_rows.detach().clone()


class MicroBatches(nn.Module):
    def __init__(
        self, step: Step, count: int, device: torch.device, fixed_parameters: list[Tensor]
    ) -> None:
        """`fixed_parameters` are those that no forward pass modifies: trainable or frozen."""
        super().__init__()
        self.step = step
        self.run_step: BatchPass = step.forward
        """The pass over one micro-batch. The fast path replaces it."""
        self.count = count
        self.device = device
        self.fixed_ids = set(map(id, fixed_parameters))
        self.modified_names: set[str] = set()
        """Model state that a pass modifies, such as a queue. Each micro-batch has its own copy."""
        self.inputs: list[tuple[RawBatch, int | None]] = []
        self.initial_states: list[Snapshot | RandomState] = []
        self.gathered: list[_GatheredRows] = []

    def run_first_pass(self, raw: RawBatch, capacity: int | None = None) -> dict[str, Tensor]:
        """Run the first pass and return the losses of the full batch.

        `capacity` is the token capacity of every micro-batch, if their shape is fixed.
        """
        self._release_memory()
        with _disable_gradients(self.step):
            results = self.run_in_lockstep(self.run_step, raw, capacity)
            losses = {name: torch.stack([r[name] for r in results]).mean() for name in results[0]}
            sources = [gathered for gathered in self.gathered if gathered.local_rows.requires_grad]
            if sum_losses(losses).requires_grad:
                rows = [gathered.local_rows for gathered in sources]
                gradients = torch.autograd.grad(sum_losses(losses), rows, allow_unused=True)
                for gathered, gradient in zip(sources, gradients, strict=True):
                    gathered.gradient = gradient
        # In this pass even a teacher's gathered rows require a gradient. A queue that stores them
        # would otherwise keep every step's autograd graph.
        for buffer in self.buffers():
            if buffer.grad_fn:
                buffer.detach_()
        self._release_memory()
        return losses

    def _release_memory(self) -> None:
        """Release freed host memory: the passes use different threads, so their peaks would add up."""
        if not devices.is_gpu(self.device):
            release_freed_memory()

    def forward(self, index: int) -> Tensor:
        """Run the second pass of micro-batch `index`.

        The mean of the results over all micro-batches has the same gradient as the loss.
        """
        heartbeat.send_heartbeat()
        self.initial_states[index].restore()
        replay = _Replay(self.gathered, index, self.count)
        token = distributed.current_micro_batch.set(replay)
        try:
            losses = self.run_step(*self.inputs[index])
        finally:
            distributed.current_micro_batch.reset(token)
        return sum_losses(losses) + self.count * sum(replay.surrogate_losses)

    @property
    def second_pass_order(self) -> range:
        """Micro-batch 0 is last, so that the model keeps its state, as the store keeps rank 0's."""
        return range(self.count - 1, -1, -1)

    def run_both_passes(self, raw: RawBatch, capacity: int | None) -> dict[str, Tensor]:
        """Return the losses of `raw`, whose sum has the gradient that the second passes accumulate.

        No `grad` is modified, so the fast path's check can treat the result as one forward pass.
        """
        losses = self.run_first_pass(raw, capacity)
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        totals: Sequence[Tensor] = ()
        for index in self.second_pass_order:
            loss = self.forward(index) / self.count
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            totals = list(map(torch.add, totals, gradients, strict=True)) if totals else gradients
        zero = sum(((p - p.detach()) * g).sum() for p, g in zip(parameters, totals, strict=True))
        return {name: loss.detach() + zero / len(losses) for name, loss in losses.items()}

    def has_gather_in_encoders(self, raw: RawBatch) -> bool:
        """Return whether `Step.encode` reads other micro-batches, as batch norm does."""

        def encode(part: RawBatch, capacity: int | None) -> None:
            self.step.encode(part, capacity)

        with torch.no_grad():
            self.run_in_lockstep(encode, raw)
        return bool(self.gathered)

    def run_in_lockstep(
        self, function: BatchPass, raw: RawBatch, capacity: int | None = None
    ) -> list[Any]:
        """Return the result of `function` for each micro-batch of `raw`.

        The model is left in the state that micro-batch 0 produced.
        """
        self.inputs = _split_batch(raw, self.count, self.device, capacity)
        snapshot = Snapshot(
            self.step, self.device, lambda _, tensor: id(tensor) not in self.fixed_ids
        )
        while True:
            results = self._run_coroutines(function)
            new_names = (
                set().union(*distributed.all_gather_object(set(snapshot.find_changed_names())))
                - self.modified_names
            )
            if not new_names:
                return results
            self.modified_names |= new_names
            snapshot.restore()

    def _capture_state(self) -> Snapshot | RandomState:
        if not self.modified_names:
            return RandomState(self.device)
        return Snapshot(self.step, self.device, lambda name, _: name in self.modified_names)

    def _run_coroutines(self, function: BatchPass) -> list[Any]:
        self.gathered = []
        self.initial_states = []
        for seed in torch.randint(1 << 62, [self.count]).tolist():
            torch.manual_seed(seed)
            self.initial_states.append(self._capture_state())
        states = list(self.initial_states)
        passes = (
            partial(self._run_micro_batch, function, torch.is_grad_enabled(), *arguments)
            for arguments in self.inputs
        )
        coroutines = [
            MicroBatchCoroutine(run_pass, index, self.count)
            for index, run_pass in enumerate(passes)
        ]
        all_rows = None
        try:
            while True:
                requests = []
                for coroutine in coroutines:
                    heartbeat.send_heartbeat()
                    states[coroutine.index].restore()
                    requests.append(coroutine.advance(all_rows))
                    states[coroutine.index] = self._capture_state()
                if not any(requests):
                    states[0].restore()
                    return [coroutine.result for coroutine in coroutines]
                all_rows = self._gather_rows(requests)
        finally:
            for coroutine in coroutines:
                coroutine.cancel()

    def _run_micro_batch(
        self, function: BatchPass, has_gradients: bool, raw: RawBatch, capacity: int | None
    ) -> Any:
        with ExitStack() as modes:
            if self.device.type == "cuda":
                modes.enter_context(torch.cuda.device(self.device))
            modes.enter_context(torch.set_grad_enabled(has_gradients))
            modes.enter_context(devices.use_precision(self.device, self.step.precision))
            # Disable autograd's version check, which another micro-batch's buffer update would fail.
            modes.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _identity))
            return function(raw, capacity)

    def _gather_rows(self, requests: list[GatherRequest | None]) -> Tensor:
        pending = [request for request in requests if request]
        if len(pending) < len(requests):
            raise TrialError(
                "train.micro_batch needs a model that calls batch.gather equally often "
                "for every micro-batch."
            )
        local_rows = torch.cat([request.rows for request in pending])
        if local_rows.is_floating_point() and pending[0].has_gradients:
            local_rows.requires_grad_()
        all_rows = distributed.all_gather(local_rows) if pending[0].is_across_ranks else local_rows
        self.gathered.append(
            _GatheredRows(local_rows, [len(request.rows) for request in pending], all_rows)
        )
        return all_rows


def synchronize_batch_norm(model: nn.Module) -> None:
    """Make each batch norm in `model` use the statistics of all the rank's micro-batches."""
    for layer in find_batch_norms(model):
        layer.forward = partial(_apply_synchronized_norm, layer, layer.forward)


def find_batch_norms(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, _BATCH_NORM_TYPES)]


def _apply_synchronized_norm(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    micro_batch = distributed.current_micro_batch.get()
    if micro_batch is None or (layer.track_running_stats and not layer.training):
        return forward(x)
    return apply_batch_norm(layer, x, partial(micro_batch.gather, across_ranks=False))


def get_micro_batch(raw: RawBatch, index: int, count: int) -> RawBatch:
    return {name: tensor.chunk(count)[index] for name, tensor in raw.items()}


def _split_batch(
    raw: RawBatch, count: int, device: torch.device, capacity: int | None
) -> list[tuple[RawBatch, int | None]]:
    parts = [get_micro_batch(raw, index, count) for index in range(count)]
    if capacity or not devices.is_gpu(device):
        return [(part, capacity) for part in parts]
    return list(zip(parts, raw["lengths"].view(count, -1).sum(1).tolist(), strict=True))


@contextmanager
def _disable_gradients(module: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True


def _identity(tensor: Tensor) -> Tensor:
    return tensor
