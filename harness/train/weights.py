"""Weights files: safetensors, with everything needed to rebuild the model in the header."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from harness.errors import InvalidInputError
from harness.model.module import Model
from harness.model.rng import seed_torch
from harness.model.spec import DataInfo, ModelSettings, Vocabulary
from harness.model.tensor_files import BASE_DIGESTS_KEY, read_state_dict, resolve_export_paths
from harness.model.weight_loading import LoadPlan
from harness.store.record import Record
from harness.store.store import WEIGHTS_FILE, Store

from .base_weights import BaseWeights, build_base_model

StateDict = dict[str, Tensor]
_CHECKSUM_CHUNK_SIZE = 1 << 17  # in float64, a chunk fits the processor's cache


def copy_to_host(tensors: StateDict) -> StateDict:
    """Copy `tensors` to the host. GPU tensors use pinned memory, which is several times faster."""
    layout = torch.contiguous_format
    copies = {
        k: v.detach().to("cpu", non_blocking=True, copy=True, memory_format=layout)
        for k, v in tensors.items()
    }
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.synchronize()
    return copies


def copy_state(model: Model) -> StateDict:
    return copy_to_host(model.state_dict())


def compute_checksums(state: StateDict) -> dict[str, tuple[float, float]]:
    """Return the sum of x[i] cos(i), and the norm, of each tensor. Both tolerate rounding.

    By cos(a + b) = cos a cos b - sin a sin b, all chunks share one table of cosines and sines.
    """
    angles = torch.arange(_CHECKSUM_CHUNK_SIZE, dtype=torch.float64)
    table = torch.stack([angles.cos(), angles.sin()])
    sums = {}
    for name, tensor in state.items():
        weighted_sum = squared_norm = 0.0
        for index, chunk in enumerate(tensor.detach().flatten().split(_CHECKSUM_CHUNK_SIZE)):
            values = chunk.nan_to_num(0, 0, 0).double()
            cosine_sum, sine_sum = (table[:, : len(values)] @ values).tolist()
            offset = index * _CHECKSUM_CHUNK_SIZE
            weighted_sum += math.cos(offset) * cosine_sum - math.sin(offset) * sine_sum
            squared_norm += float(values @ values)
        sums[name] = weighted_sum, squared_norm**0.5
    return sums


def write_tensors(path: Path, tensors: StateDict, header: Any) -> None:
    safetensors.torch.save_file(tensors, path, {"harness": json.dumps(header)})


def read_tensors(path: Path) -> tuple[StateDict, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("harness", "null")
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(header)
    except (safetensors.SafetensorError, OSError) as error:
        raise InvalidInputError(f"{path} is not a valid safetensors file ({error}).") from error


@dataclass(frozen=True)
class Weights:
    state: StateDict
    settings: dict[str, Any] | None = None
    info: DataInfo | None = None
    untrained: dict[str, Any] | None = None
    """Set for pretrained or random weights, which are regenerated instead of stored. It holds the
    `seed`, and the `sums` that verify the regenerated weights.
    """

    @property
    def is_complete(self) -> bool:
        """Whether `state` has every tensor. Otherwise only `rebuild_model` gives them all."""
        return not self.untrained and BASE_DIGESTS_KEY not in self.state

    def write(self, path: Path) -> None:
        assert self.info is not None
        header = {"settings": self.settings, "info": asdict(self.info)}
        if self.untrained:
            header["untrained"] = self.untrained
        write_tensors(path, self.state, header)

    @classmethod
    def read(cls, source: Record | Path, store: Store) -> Weights:
        if isinstance(source, Path):
            return cls.read_file(source)
        directory = store.get_directory(source)
        if directory.get_size(WEIGHTS_FILE) is None:
            raise InvalidInputError(
                f"The trial {source.trial} has no weights in {store.root.uri}. "
                "`harness run --restore-weights` of its suite trains them again."
            )
        with directory.open_for_reading(WEIGHTS_FILE) as path:
            if directory.hash_file(path) != source.weights:
                raise InvalidInputError(
                    f"The weights of {source.trial} are damaged: their hash is not the record's. "
                    "`harness run` of its suite trains them again."
                )
            return cls.read_file(path)

    @classmethod
    def read_file(cls, path: Path) -> Weights:
        state, header = read_tensors(path) if path.suffix == ".safetensors" else ({}, None)
        if header is None:
            return cls(read_state_dict(path))
        info = header["info"] | {"vocabulary": Vocabulary(**header["info"]["vocabulary"])}
        settings = header["settings"] and resolve_export_paths(header["settings"], path.parent)
        return cls(state, settings, DataInfo(**info), header.get("untrained"))

    def drop_reproducible_state(self, settings: ModelSettings, seed: int) -> Weights:
        """Return these untrained weights without `state`, or unchanged if `seed` cannot reproduce it."""
        stateless = replace(
            self, state={}, untrained={"seed": seed, "sums": compute_checksums(self.state)}
        )
        return stateless if stateless._regenerate_model(settings) else self

    def _regenerate_model(self, settings: ModelSettings) -> Model | None:
        """Build the untrained model from its seed. Return None if its checksums differ."""
        assert self.info is not None and self.untrained
        with torch.random.fork_rng([]):
            seed_torch(self.untrained["seed"])
            model = settings.build(self.info)
            model.load_pretrained()
        actual = compute_checksums(model.state_dict())
        expected = self.untrained["sums"]
        is_match = actual.keys() == expected.keys() and all(
            abs(actual[name][0] - weighted_sum) <= 1e-4 * norm
            for name, (weighted_sum, norm) in expected.items()
        )
        return model.eval() if is_match else None

    def rebuild_model(self, settings: ModelSettings) -> Model:
        assert self.info is not None
        if self.untrained:
            if model := self._regenerate_model(settings):
                return model
            raise InvalidInputError(
                "This model was not trained, so its weights were not stored, and loading them "
                "now gives different values. Its checkpoint or its code has changed."
            )
        state = self.state
        if self.is_complete:
            model = settings.build(self.info)
        else:
            try:
                model = build_base_model(settings, self.info)
            except (InvalidInputError, OSError) as error:
                raise InvalidInputError(
                    "The stored weights omit their frozen base weights, which cannot be loaded: "
                    f"{error}"
                ) from error
            state = BaseWeights(model.state_dict()).complete_state(state)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise InvalidInputError(
                f"The stored weights do not fit the model's code: {error}"
            ) from error
        return model.eval()

    def resize_model(self, model: Model, settings: ModelSettings) -> Model:
        """Return a copy of the rebuilt `model` under `settings`, which have another image size."""
        assert self.info is not None
        resized_model = settings.build(self.info)
        try:
            resized_model.load_state_dict(
                resized_model.adapt_weights(model.state_dict(), self.settings)
            )
        except RuntimeError as error:
            raise InvalidInputError(
                "The weights do not fit the model at test.image_size. Its adapt_weights() "
                f"has to resize those that depend on the image's size: {error}"
            ) from error
        return resized_model.eval()

    def initialize_model(self, model: Model, source: str) -> list[str]:
        """Load these weights into `model`, and return notes on the loading that name `source`."""
        expected_keys = [k for k in model.state_dict() if not k.startswith(model.dataset_specific)]
        adapted_state = model.adapt_weights(self.state, self.settings)
        loading = LoadPlan.from_state_dict(model, adapted_state, expected_keys, "train.init_from")
        if not set(loading.unloaded_names).isdisjoint(expected_keys):
            model.load_pretrained()
        loading.load_into(model)
        return loading.create_notes(source)
