"""Parameter groups, the learning-rate schedule, and the selection of an epoch."""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from harness.errors import InvalidInputError, suggest_name
from harness.model.module import Model
from harness.settings import TrainSettings
from harness.store.record import Epoch


def freeze_parameters(model: Model, patterns: Iterable[str]) -> list[Tensor]:
    """Freeze the parameters that match `patterns`, and return those that were trainable.

    A pattern is a glob for the name of a parameter or of a module that contains it. Raises InvalidInputError
    if a pattern matches nothing.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen: list[Tensor] = []
    for pattern in patterns:
        matched = [
            parameter
            for name, parameter in parameters.items()
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not matched:
            depth = pattern.removesuffix(".*").count(".") + 1
            known_names = {".".join(name.split(".")[:depth]) for name in parameters}
            raise InvalidInputError(
                f"train.freeze: no parameter matches {pattern}. {suggest_name(pattern, known_names)[:200]} "
                "`harness show MODEL --parameters` lists them."
            )
        frozen += [
            parameter.requires_grad_(False) for parameter in matched if parameter.requires_grad
        ]
    return frozen


def build_parameter_groups(model: Model, train: TrainSettings) -> list[dict[str, Any]]:
    """Group the trainable parameters by peak learning rate and weight decay."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            learning_rate = train.lr * model.rate_scale(name)
            weight_decay = train.weight_decay * model.decay_scale(name)
            groups.setdefault((learning_rate, weight_decay), []).append(parameter)
    return [
        {"params": parameters, "lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), parameters in groups.items()
    ]


def compute_lr_factor(train: TrainSettings, epochs: float) -> float:
    """Return the fraction of the peak learning rate after `epochs` epochs."""
    if epochs < train.warmup_epochs:
        return train.warmup_from + (1 - train.warmup_from) * epochs / train.warmup_epochs
    if train.schedule == "step":
        return 0.1 ** (epochs // train.decay_every)
    if train.schedule == "cosine" and train.epochs > train.warmup_epochs:
        progress = (epochs - train.warmup_epochs) / (train.epochs - train.warmup_epochs)
        return train.cosine_to + (1 - train.cosine_to) * (1 + math.cos(math.pi * progress)) / 2
    return 1.0


def select_epoch(curve: list[Epoch], metric_name: str) -> Epoch:
    """Return the earliest epoch with the best validation `metric_name`, or else the last epoch."""
    if curve[-1].val is None:
        return curve[-1]
    return max(curve, key=lambda point: point.get_validation_score(metric_name))


def describe_selection_rule(curve: list[Epoch], metric_name: str) -> str:
    if not curve:
        return "not trained"
    if curve[-1].val is None:
        return "the last epoch, as there is no validation split"
    return f"the epoch with the best validation {'text-to-image R@1' if metric_name == 'R@1' else metric_name}"
