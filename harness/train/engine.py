"""The DeepSpeed engine, configured explicitly because its defaults would change a recipe."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.loader import BatchShape, Loader, RawBatch, estimate_batch_shape, fit_batch_shape
from harness.errors import TrialError
from harness.model import distributed
from harness.model.lora import get_lora_base_parameters
from harness.model.module import Model, TrainingSet
from harness.settings import TrainSettings
from harness.utils import devices
from harness.utils.private_apis import link_zero_state

from .fast_path.blocks import enable_activation_checkpointing
from .fast_path.levels import FastPathLevel, compute_micro_batch_count, get_supported_levels
from .fast_path.runner import FastPath, format_assignment_reason
from .micro_batching import MicroBatches, find_batch_norms, synchronize_batch_norm
from .optim import build_parameter_groups, compute_lr_factor, freeze_parameters
from .process import start_deepspeed
from .snapshot import AttributeSnapshot
from .step import Step, sum_losses
from .weights import StateDict, copy_to_host

_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
_MAX_BUCKET_SIZE = 50_000_000


def _build_deepspeed_config(
    train: TrainSettings, parameter_count: int, device: torch.device
) -> dict[str, Any]:
    bucket_size = min(_MAX_BUCKET_SIZE, 2 * parameter_count)
    zero_config: dict[str, Any] = {
        "stage": train.zero_stage,
        "reduce_bucket_size": bucket_size,
        "allgather_bucket_size": bucket_size,
    }
    if train.offload:
        zero_config["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "train_batch_size": train.batch_size,
        "gradient_accumulation_steps": compute_micro_batch_count(
            train, distributed.get_world_size()
        ),
        "gradient_clipping": train.clip_norm if train.zero_stage else 0.0,
        "zero_optimization": zero_config,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # it synchronizes the GPU in every step
    }


class Engine:
    """Runs the optimizer steps of one trial. `excluded_levels` are fast-path levels not to use."""

    def __init__(
        self,
        step: Step,
        train: TrainSettings,
        steps_per_epoch: int,
        device: torch.device,
        excluded_levels: Collection[str] = (),
    ):
        self.model = step.model
        self.train = train
        self.steps_per_epoch = steps_per_epoch
        self.device = device
        self.step_count = 0
        frozen = freeze_parameters(self.model, train.freeze) + get_lora_base_parameters(self.model)
        self.parameters = {k: p for k, p in self.model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise TrialError("The model has no trainable parameters.")
        self.deepspeed = start_deepspeed(device)
        step.to(device)
        if train.activation_checkpointing:
            enable_activation_checkpointing(self.model)

        self.micro_batches = self._create_micro_batches(step, frozen)

        groups = build_parameter_groups(self.model, train)
        self.peak_learning_rates = [group["lr"] for group in groups]
        self.optimizer = (torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam)(
            groups, betas=(0.9, train.beta2), eps=train.epsilon, fused=True
        )

        self.is_standalone = distributed.get_world_size() == 1 and train.zero_stage == 0
        levels = get_supported_levels(train, devices.is_gpu(device), distributed.get_world_size())
        self.fastest_level = levels[0]
        levels = [level for level in levels if level not in excluded_levels]
        self.fast_path = FastPath(step, levels, device, self.micro_batches)
        self.default_shape: BatchShape | None = None
        self.validated_shape: BatchShape | None = None
        self.captured_attributes: AttributeSnapshot | None = None
        """The attributes at graph capture, if the model overrides `after_optimizer_step`."""
        parameter_count = sum(parameter.numel() for parameter in self.parameters.values())
        self.engine, *_ = self.deepspeed.initialize(
            model=self.micro_batches or self.fast_path,
            optimizer=self.optimizer,
            config=_build_deepspeed_config(train, parameter_count, device),
        )
        self.engine.enable_backward_allreduce = not self.is_standalone
        # Adam would create its state in its first step, too late for a checkpoint to be loaded into.
        for group in self.optimizer.param_groups:
            # Under ZeRO, a partition is this rank's shard of the flattened group.
            for partition in group["params"]:
                zeros = {key: torch.zeros_like(partition) for key in _MOMENT_KEYS}
                self.optimizer.state[partition] = zeros | {"step": partition.new_zeros(())}
        if train.zero_stage:
            link_zero_state(self.engine.optimizer)

    def _create_micro_batches(self, step: Step, frozen: list[Tensor]) -> MicroBatches | None:
        count = compute_micro_batch_count(self.train, distributed.get_world_size())
        if count == 1:
            return None
        if self.train.activation_checkpointing and any(map(find_batch_norms, self.model.blocks())):
            raise TrialError(
                "The model's blocks have batch norm, so it cannot have both train.micro_batch "
                "and train.activation_checkpointing."
            )
        synchronize_batch_norm(self.model)
        return MicroBatches(step, count, self.device, [*self.parameters.values(), *frozen])

    @property
    def learning_rate(self) -> float:
        return self.train.lr * compute_lr_factor(self.train, self.step_count / self.steps_per_epoch)

    def start_epoch(self, epoch: int, training_set: TrainingSet | None = None) -> list[str]:
        """Run the model's hooks for `epoch`, and return the attributes that they assigned."""
        self.engine.train()
        attributes = AttributeSnapshot(self.model)
        has_changed = self.model.start_epoch(epoch)
        if training_set:
            self.model.inspect_training_set(epoch, training_set)
        assigned_names = attributes.find_changed_names()
        # A graph holds the values that Python's attributes had when it was captured.
        if any(distributed.all_gather_object(bool(has_changed or assigned_names))):
            self.validated_shape = None
        self.engine.train()
        return assigned_names

    def load_epoch(
        self, loader: Loader, batches: np.ndarray, seed: int, epoch: int
    ) -> Iterator[tuple[RawBatch, int | None]]:
        """Return an iterator over `batches`, after validating the fast path for their shape."""
        if self.fast_path.level is not FastPathLevel.EAGER:
            split = loader.split
            part_count = self.micro_batches.count if self.micro_batches else 1
            self.default_shape = self.default_shape or estimate_batch_shape(
                split, self.train, part_count
            )
            loader.shape = fit_batch_shape(split, batches, self.default_shape, part_count)
            if loader.shape != self.validated_shape:
                # The shortest captions fit any shape, and are unlike any batch of the epoch.
                shortest_indices = np.resize(
                    np.argsort(split.max_lengths, kind="stable"), batches.shape[1]
                )
                ((capture_batch, capacity),) = loader.iter_epoch(shortest_indices[None], seed, -1)
                ((first_batch, _),) = loader.iter_epoch(batches[:1], seed, epoch)
                with devices.use_precision(self.device, self.train.precision):
                    self.fast_path.validate(capture_batch, first_batch, capacity)
                self.validated_shape = loader.shape
        if self.fast_path.level is FastPathLevel.EAGER:
            loader.shape = self.validated_shape = None
        has_step_hook = type(self.model).after_optimizer_step is not Model.after_optimizer_step
        self.captured_attributes = (
            AttributeSnapshot(self.model) if has_step_hook and self.fast_path.graphs else None
        )
        return loader.iter_epoch(batches, seed, epoch)

    def backward(self, raw: RawBatch, token_capacity: int | None) -> dict[str, Tensor]:
        with devices.use_precision(self.device, self.train.precision):
            if self.micro_batches:
                losses = self._backward_micro_batches(self.micro_batches, raw)
            else:
                losses = self.engine(raw, token_capacity)
                self.engine.backward(sum_losses(losses))
        if self.is_standalone:
            # On several ranks an unused parameter gets a zero gradient. Do the same.
            for parameter in self.parameters.values():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        return {name: loss.detach() for name, loss in losses.items()}

    def _backward_micro_batches(
        self, micro_batches: MicroBatches, raw: RawBatch
    ) -> dict[str, Tensor]:
        """Accumulate the gradients of the micro-batches of `raw` and return the losses."""
        capacity = self.validated_shape.capacity if self.validated_shape else None
        losses = micro_batches.run_first_pass(raw, capacity)
        for index in micro_batches.second_pass_order:
            self.engine.backward(self.engine(index))
            if index:
                self.engine.step()  # only increments a counter before the last micro-batch
        return losses

    def update_parameters(self) -> None:
        factor = self.learning_rate / self.train.lr
        for group, peak_rate in zip(
            self.optimizer.param_groups, self.peak_learning_rates, strict=True
        ):
            group["lr"] = peak_rate * factor
        if self.train.clip_norm and not self.train.zero_stage:
            # Without ZeRO, DeepSpeed's own clipping fails on a scalar parameter.
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.train.clip_norm)
        self.engine.step()
        self.step_count += 1
        self._require_finite_gradients()
        with torch.no_grad():
            self.model.after_optimizer_step(self.step_count / self.steps_per_epoch)
        if self.captured_attributes and (
            assigned_names := self.captured_attributes.find_changed_names()
        ):
            self.fast_path.fall_back(format_assignment_reason(assigned_names))
            self.captured_attributes = None

    def _require_finite_gradients(self) -> None:
        """Fail the trial after a non-finite gradient, under every ZeRO stage.

        ZeRO with clipping skips such a step. Otherwise the step makes a parameter non-finite, which
        is checked once per epoch because the check synchronizes with the device.
        """
        is_finite = self.engine.was_step_applied()
        if is_finite and self.step_count % self.steps_per_epoch == 0:
            parameter_norm = torch.nn.utils.get_total_norm(self.parameters.values())
            is_finite = not parameter_norm.isnan()
        if not is_finite:
            epoch = math.ceil(self.step_count / self.steps_per_epoch)
            raise TrialError(f"A gradient became NaN or infinite in epoch {epoch}.")

    def get_moments(self) -> StateDict:
        """Return Adam's unsharded state by name, so that it loads under any ZeRO stage and world size."""
        moments = {}
        for name, parameter in self.parameters.items():
            for key in _MOMENT_KEYS:
                if self.train.zero_stage:
                    # Copied to the host one at a time, to keep the memory saving of sharding.
                    moment = self.deepspeed.utils.safe_get_full_optimizer_state(
                        parameter, key
                    ).cpu()
                else:
                    moment = self.optimizer.state[parameter][key]
                moments[f"{key}/{name}"] = moment
        return copy_to_host(moments)

    def resume(self, moments: StateDict, step_count: int) -> None:
        for name, parameter in self.parameters.items():
            for key in _MOMENT_KEYS:
                value = moments[f"{key}/{name}"].to(parameter.device)
                if self.train.zero_stage:
                    self.deepspeed.utils.safe_set_full_optimizer_state(parameter, value, key)
                else:
                    self.optimizer.state[parameter][key].copy_(value)
        for state in self.optimizer.state.values():
            state["step"].fill_(step_count)
        self.step_count = step_count

    def close(self) -> None:
        self.fast_path.reset()  # testing needs the graph's memory
        self.engine.destroy()
