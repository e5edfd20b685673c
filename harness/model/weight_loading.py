"""Loading a state dict into a model, with a record of the unused and the unloaded tensors."""

import logging
from collections import ChainMap
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from harness.errors import InvalidInputError, format_list

from .lora import adapt_lora_weights, is_lora_tensor
from .module import Model
from .original_names import StateDict, get_recorded_names, get_unwrapped_state, locate_tensors
from .tensor_files import describe_unexpected_tensors, exclude_matching

log = logging.getLogger(__name__)
_LOADED_LABEL = "starting weights"
_UNUSED_LABEL = "unused starting weights"
_UNLOADED_LABEL = "not in the starting weights"


@dataclass(frozen=True)
class LoadPlan:
    """The result of matching a checkpoint's tensors to a model's."""

    tensors: StateDict
    """The tensors to load, under the keys of the model's state dict."""
    unused_names: list[str]
    """The names of the checkpoint's tensors that the model does not use."""
    unloaded_names: list[str]
    """The names of the model's tensors that keep their initial values."""
    training_only: tuple[str, ...] = ()

    @classmethod
    def from_state_dict(
        cls, model: Model, source_state: StateDict, target_names: Collection[str], setting: str
    ) -> LoadPlan:
        """Match `source_state` to the tensors of `model` that are named in `target_names`.

        Names may be those from before a layer was wrapped. Raise `InvalidInputError`, naming `setting`, if
        nothing matches, a shape differs, or a tensor of a strict module would be dropped.
        """
        model_state = model.state_dict(keep_vars=True)
        source_state = adapt_lora_weights(source_state, model_state)
        tensors, source_names = _match_tensors(model, source_state, set(target_names), setting)
        if not tensors:
            raise InvalidInputError(
                f"{setting} does not fit the model: the weights have {summarize_modules(source_state)}, and the "
                f"model has {summarize_modules(model_state)}. Rename the tensors in the file, or in the model's "
                "adapt_weights()."
            )
        loaded_ids = {
            id(model_state[name]) for name in tensors
        }  # a shared tensor has several names
        plan = cls(
            tensors,
            [name for name in source_state if name not in source_names],
            [
                name
                for name, tensor in model_state.items()
                if id(tensor) not in loaded_ids
                and not is_lora_tensor(name)  # an update starts at zero
            ],
            model.training_only,
        )
        loaded_encoders = [
            prefix
            for prefix in model.strict_modules
            if any(name.startswith(prefix) for name in source_names)
        ]
        plan._reject_dropped_tensors(model, tuple(loaded_encoders), setting)
        return plan

    def get_missing_names(self, model: Model) -> list[str]:
        """Return the tensors of `model.strict_modules` that get no value, under their original names.

        Layers that a subclass has added, such as adapters, are not expected in the weights.
        """
        required = {n for n in get_recorded_names(model) if n.startswith(model.strict_modules)}
        return [name for name in self._get_unloaded_original_names(model) if name in required]

    def _get_unloaded_original_names(self, model: Model) -> list[str]:
        """Return the original names of the tensors in `unloaded_names`."""
        unloaded_keys = set(self.unloaded_names)
        return [
            name
            for name, locations in locate_tensors(model).items()
            if any(location.state_name in unloaded_keys for location in locations)
        ]

    def _reject_dropped_tensors(
        self, model: Model, prefixes: tuple[str, ...], setting: str
    ) -> None:
        """Raise if the encoders under `prefixes` would not reproduce the checkpoint's output."""
        model_names = locate_tensors(model).keys() | model.state_dict().keys()
        dropped = [name for name in self.unused_names if name.startswith(prefixes)]
        dropped = exclude_matching(
            [n for n in dropped if n not in model_names], model.ignored_tensors
        )
        recorded_names = get_recorded_names(model)
        if unexpected := [name for name in dropped if name not in recorded_names]:
            raise InvalidInputError(f"{setting} has {describe_unexpected_tensors(unexpected)}")
        # A subclass may remove a layer. Replacing it with a randomly initialized one is an error.
        unloaded = self._get_unloaded_original_names(model)
        for name in dropped:
            layer = name.rpartition(".")[0]
            if replacements := [
                unloaded_name for unloaded_name in unloaded if unloaded_name.startswith(f"{layer}.")
            ]:
                raise InvalidInputError(
                    f"{setting} has {name}, which the model has replaced with {replacements[0]}. "
                    "Keep the original layer inside its wrapper, or convert the tensor in "
                    "adapt_weights(). To start from random values, list it in model.ignored_tensors."
                )

    def load_into(self, model: Model) -> None:
        model.load_state_dict(self.tensors, strict=False)

    def create_notes(self, source: str) -> list[str]:
        """Return report notes that summarize the load from `source` by module, and log every name.

        Each note after the first flags the result's row.
        """
        notes = [f"{_LOADED_LABEL}: {summarize_modules(self.tensors)} from {source}"]
        log.info("Used from %s: %s", source, ", ".join(self.tensors))
        for label, names in (
            (_UNUSED_LABEL, self.unused_names),
            (_UNLOADED_LABEL, self.unloaded_names),
        ):
            if names:
                log.info("%s: %s", label.capitalize(), ", ".join(names))
            if training_names := [name for name in names if name.startswith(self.training_only)]:
                notes[0] += f"; {label}, for training only: {summarize_modules(training_names)}"
            if evaluation_names := [
                name for name in names if not name.startswith(self.training_only)
            ]:
                notes.append(f"{label}: {summarize_modules(evaluation_names)}")
        return notes


def _match_tensors(
    model: Model, source_state: StateDict, target_names: set[str], setting: str
) -> tuple[StateDict, set[str]]:
    """Return the tensors to load for `target_names`, and their names in `source_state`."""
    model_state = model.state_dict()
    unwrapped = get_unwrapped_state(model)
    locations = locate_tensors(model)
    tensors: StateDict = {}
    source_names = set()
    mismatches = []
    for name in filter(source_state.__contains__, unwrapped):
        tensor = source_state[name]
        # Weights that were saved with a wrapper have its names, and those take precedence.
        targets = [
            location
            for location in locations.get(name, ())
            if location.state_name in model_state
            and (location.state_name == name or location.state_name not in source_state)
        ]
        if target_names.isdisjoint([name, *(location.state_name for location in targets)]):
            continue
        expected_shape = (unwrapped if targets or name not in model_state else model_state)[
            name
        ].shape
        if tensor.shape != expected_shape:
            mismatches.append(
                f"{name} is {list(tensor.shape)}, and the model's is {list(expected_shape)}"
            )
        elif targets or name in model_state:
            source_names.add(name)
            entries = [location.convert_to_state(tensor) for location in targets]
            tensors.update(ChainMap(*entries) if entries else {name: tensor})
    if mismatches:
        raise InvalidInputError(
            f"{setting} does not fit the model: {mismatches[0]}.{format_list(mismatches[1:], 5)}"
        )
    return {name: tensors[name] for name in model_state if name in tensors}, source_names


def summarize_modules(names: Iterable[str]) -> str:
    """Summarize tensor `names` by top-level module, as in `image (154 tensors), logit_scale`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(name.partition(".")[0], []).append(name)
    return ", ".join(
        f"{module} ({len(members)} tensors)" if len(members) > 1 else members[0]
        for module, members in groups.items()
    )
