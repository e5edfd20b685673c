"""State dicts without their *base*: the frozen tensors that loading the pretrained weights gives.

A reduced state dict describes what it omits in one entry, so checkpoints and weights files store it
like any other. A complete state dict has no such entry, and needs no base.
"""

import hashlib
import json
import logging
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.errors import InvalidInputError
from harness.model.lora import has_lora
from harness.model.lora_settings import LoraSettings
from harness.model.module import Model
from harness.model.original_names import StateDict
from harness.model.rng import seed_torch
from harness.model.spec import DataInfo, ModelSettings
from harness.model.tensor_files import BASE_DIGESTS_KEY, exclude_matching
from harness.settings import TrainSettings

from .optim import freeze_parameters

log = logging.getLogger(__name__)
_ROWS_SUFFIX = ":rows"


@dataclass(frozen=True)
class BaseWeights:
    tensors: StateDict = field(default_factory=dict)

    @classmethod
    def for_training(
        cls, model: Model, settings: ModelSettings, info: DataInfo, train: TrainSettings
    ) -> BaseWeights:
        """Return the base of `model`, which is empty unless it trains with LoRA or `train.freeze`."""
        rank = settings.lora_rank if isinstance(settings, LoraSettings) else 0
        if rank and "lora_rank" not in settings.idle() and not has_lora(model):
            raise InvalidInputError(
                f"model.lora_rank is {rank}, but {settings.name} has no LoRA "
                "layer. Check model.lora_towers, or pass the model's towers to apply_lora."
            )
        if not (train.epochs and (train.freeze or has_lora(model))):
            return cls()
        try:
            base_model = build_base_model(settings, info)
        except InvalidInputError as error:  # train.init_from may supply all the weights
            log.warning("Frozen weights are stored too, since their base does not load: %s", error)
            return cls()
        freeze_parameters(base_model, train.freeze)
        parameters = base_model.named_parameters(remove_duplicate=False)
        frozen = {name: p.detach() for name, p in parameters if not p.requires_grad}
        return cls({name: frozen[name] for name in exclude_matching(frozen, model.always_stored)})

    def reduce_state(self, state: StateDict) -> StateDict:
        """Return `state` with a hash in place of each tensor that equals the base's.

        Of a table that differs in a minority of rows, such as a new token's, those rows are kept.
        """
        reduced = dict(state)
        digests = {}
        for name, base in self.tensors.items():
            tensor = state.get(name)
            if tensor is None or (tensor.shape, tensor.dtype) != (base.shape, base.dtype):
                continue
            rows = []
            if not tensor.equal(base):
                if base.ndim != 2:
                    continue
                rows = (tensor != base).any(1).nonzero()[:, 0].tolist()
                if 2 * len(rows) >= len(base):
                    continue
                reduced[name + _ROWS_SUFFIX] = tensor[rows]
            del reduced[name]
            digests[name] = {"sha256": _compute_digest(tensor), "rows": rows}
        if digests:
            encoded = bytearray(json.dumps(digests).encode())
            reduced[BASE_DIGESTS_KEY] = torch.frombuffer(encoded, dtype=torch.uint8)
        return reduced

    def complete_state(self, state: StateDict) -> StateDict:
        """Invert `reduce_state`. Raise `InvalidInputError` if the hash of a base tensor differs."""
        if BASE_DIGESTS_KEY not in state:
            return state
        completed = dict(state)
        digests = json.loads(completed.pop(BASE_DIGESTS_KEY).numpy().tobytes())
        changed_names = []
        for name, entry in digests.items():
            tensor = self.tensors.get(name)
            if tensor is not None and entry["rows"]:
                tensor = _replace_rows(tensor, entry["rows"], completed.pop(name + _ROWS_SUFFIX))
            if tensor is None or _compute_digest(tensor) != entry["sha256"]:
                changed_names.append(name)
            else:
                completed[name] = tensor
        if changed_names:
            raise InvalidInputError(
                "The stored weights omit their frozen base weights, and the base that loads now is "
                f"not the one that they were trained on: the hash differs for {len(changed_names)} "
                f"of {len(digests)} tensors, such as {changed_names[0]}. Restore the pretrained "
                "checkpoint that the model's settings name, or delete the trial and train it again."
            )
        return completed


def build_base_model(settings: ModelSettings, info: DataInfo) -> Model:
    """Build the model with its pretrained weights, under a seed that no trial has.

    Its random tensors therefore differ from a trial's, which are stored: PyTorch does not reproduce
    them across releases and processors.
    """
    with torch.random.fork_rng([]):
        seed_torch("base weights")
        model = settings.build(info)
        model.load_pretrained()
    return model


def _replace_rows(table: Tensor, rows: list[int], values: Tensor) -> Tensor | None:
    """Return a copy of `table` with `values` at `rows`, or None if they do not fit it."""
    if table.shape[1:] != values.shape[1:] or max(rows) >= len(table):
        return None
    return table.index_put((torch.tensor(rows),), values.to(table.dtype))


def _compute_digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
