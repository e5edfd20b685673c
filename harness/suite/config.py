"""Resolution of layers of setting values into one trial's typed settings."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from harness.data.dataset import Dataset
from harness.data.text.parser import get_parser_version
from harness.errors import InvalidInputError, suggest_name
from harness.evaluation.settings import EvaluationSettings
from harness.fingerprint.settings import EffectiveSettings, get_effective_values
from harness.model.spec import ModelSettings, Needs, Pixels
from harness.settings import AugmentSettings, Settings, TrainSettings

from .layers import Layer, LocatedValue
from .schema import SECTIONS
from .yaml_document import SourceLocation

WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_BOUND_PHRASES = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def get_section_classes(
    model: type[ModelSettings], dataset: type[Dataset]
) -> dict[str, type[Settings]]:
    return {
        "model": model,
        "train": TrainSettings,
        "augment": AugmentSettings,
        "data": dataset,
        "test": EvaluationSettings,
    }


@cache
def get_setting_keys(model: type[ModelSettings], dataset: type[Dataset]) -> frozenset[str]:
    """Return the dotted keys of all settings of a trial of `model` on `dataset`."""
    groups = get_section_classes(model, dataset).items()
    return frozenset(f"{section}.{name}" for section, group in groups for name in group.names())


@dataclass(frozen=True)
class Config:
    model: ModelSettings
    train: TrainSettings
    augment: AugmentSettings
    data: Dataset
    test: EvaluationSettings
    explicit_keys: frozenset[str] = frozenset()
    _effective_settings: dict[str | None, EffectiveSettings] = field(
        default_factory=dict, compare=False
    )

    @cached_property
    def flat_values(self) -> dict[str, Any]:
        return {
            f"{section}.{name}": value
            for section in SECTIONS
            for name, value in getattr(self, section).model_dump(mode="json").items()
        }

    @cached_property
    def training_values(self) -> dict[str, Any]:
        return {
            key: value for key, value in self.flat_values.items() if not key.startswith("test.")
        }

    @cached_property
    def effective_test(self) -> EvaluationSettings:
        """The `test.*` settings, with `image_size` unset if it equals the training size."""
        if self.test.get_model_needs(self.model) == self.needs:
            return self.test.model_copy(update={"image_size": None})
        return self.test

    @cached_property
    def test_values(self) -> dict[str, Any]:
        """The `test.*` values that affect the result. Empty if the model is tested as it was trained."""
        values = get_effective_values(self.effective_test)
        return {f"test.{name}": value for name, value in values.items()}

    @property
    def notes(self) -> list[str]:
        return [*self.model.notes(), *(self.data.get_training_notes() if self.train.epochs else [])]

    @cached_property
    def needs(self) -> Needs:
        return self.model.needs()

    def get_effective_settings(self, initial_weights_digest: str | None) -> EffectiveSettings:
        """Return the settings that affect training, given the hash of the `train.init_from` weights."""
        if initial_weights_digest not in self._effective_settings:
            parser = get_parser_version(self.data.parser) if self.needs.parses else None
            groups = (self.model, self.train, self.augment)
            name = self.model.family().name
            self._effective_settings[initial_weights_digest] = EffectiveSettings(
                name, parser, groups, initial_weights_digest, self.explicit_keys
            )
        return self._effective_settings[initial_weights_digest]

    def require_compatible_dataset(self, dataset: Dataset, location: str) -> None:
        """Raise `InvalidInputError` unless `dataset` provides the pixels or regions that the model
        reads.
        """
        required = "pixels" if isinstance(self.needs.images, Pixels) else "regions"
        if dataset.provides != required:
            problem = f"{location}: {self.model.name} reads {required}, but {dataset.name} has"
            hint = "`harness data features` makes region features from images."
            raise InvalidInputError(
                f"{problem} regions." if required == "pixels" else f"{problem} pixels. {hint}"
            )


def resolve_config(model: type[ModelSettings], dataset: type[Dataset], explicit: Layer) -> Config:
    """Apply the `explicit` settings over the recipe of `model`, and validate every section."""
    data = parse_section(dataset, "data", explicit)
    location = SourceLocation(f"the recipe of {model.name}", Path.cwd())
    recipe = {key: LocatedValue(value, location) for key, value in model.defaults(data).items()}
    require_known_keys(recipe, get_setting_keys(model, dataset))
    if any(key.startswith("data.") for key in recipe):
        data = parse_section(dataset, "data", recipe | explicit)
    train = parse_section(TrainSettings, "train", recipe | explicit)
    augment = parse_section(AugmentSettings, "augment", recipe | explicit)
    settings = _resolve_model_settings(model, recipe, explicit, train.init_from)
    if not model.trains or not train.epochs:
        train = TrainSettings(epochs=0, precision=train.precision, init_from=train.init_from)
        augment = AugmentSettings()
    test = parse_section(EvaluationSettings, "test", recipe | explicit)
    return Config(settings, train, augment, data, test, frozenset(explicit))


def _resolve_model_settings(
    model: type[ModelSettings],
    recipe: Layer,
    explicit: Layer,
    init_from: str | None,
) -> ModelSettings:
    weights_path = Path(init_from) if init_from and Path(init_from).is_absolute() else None
    location = SourceLocation(f"what the weights imply for {model.name}", Path.cwd())
    implied: Layer = {}
    while True:
        settings = parse_section(model, "model", recipe | implied | explicit)
        defaults = settings.implied_defaults(weights_path)
        pending = {
            k: LocatedValue(v, location) for k, v in defaults.items() if k not in implied | explicit
        }
        if not pending:
            return settings
        # Apply one at a time: an explicit value for one may invalidate those derived from it.
        key = next(iter(pending))
        implied[key] = pending[key]


def require_known_keys(settings: Layer, known_keys: Collection[str]) -> None:
    for key, setting in settings.items():
        if key not in known_keys:
            raise InvalidInputError(
                f"{setting.location}: unknown setting {key}. {suggest_name(key, known_keys)}"
            )


def parse_section[S: Settings](settings_class: type[S], section: str, settings: Layer) -> S:
    """Validate the entries of `settings` under `section` as an instance of `settings_class`."""
    section_settings = {
        name: settings[key]
        for name in settings_class.names()
        if (key := f"{section}.{name}") in settings
    }
    values = {name: item.value for name, item in section_settings.items()}
    for name in settings_class.file_names():
        if isinstance(values.get(name), str):
            values[name] = _resolve_path_or_name(f"{section}.{name}", section_settings[name])
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        raise InvalidInputError(
            _format_validation_error(error, settings_class, section, section_settings)
        ) from error


def _resolve_path_or_name(key: str, setting: LocatedValue) -> str:
    """Return the value of a `MayBeFile` setting as an absolute path, or unchanged if it is a name."""
    if setting.is_variant_name:
        return setting.value
    path = setting.location.resolve_path(setting.value)
    if key in ("data.noise_index", "data.extra_captions"):  # may be missing along with the dataset
        return str(path)
    if setting.value and len(setting.value) < 256 and path.exists():
        return str(path)
    if setting.value[:1] in ("", ".", "/", "~") or setting.value.endswith(WEIGHTS_SUFFIXES):
        if key == "data.images":  # a report can be written while the data is missing
            return str(path)
        raise InvalidInputError(f"{setting.location}: {key}: there is no file or directory {path}.")
    return setting.value


def format_allowed_range(field_info: FieldInfo) -> str:
    bounds = [
        f"{phrase} {getattr(constraint, name):g}"
        for name, phrase in _BOUND_PHRASES.items()
        for constraint in field_info.metadata
        if getattr(constraint, name, None) is not None
    ]
    return " and ".join(bounds)


def _format_validation_error(
    error: ValidationError, settings_class: type[Settings], section: str, section_settings: Layer
) -> str:
    first_error = error.errors()[0]
    problem = first_error["msg"].removeprefix("Value error, ").rstrip(".")
    if not first_error["loc"]:  # a rule over several settings, whose message names them
        locations = [
            item.location
            for name, item in section_settings.items()
            if f"{section}.{name}" in problem
        ]
        return f"{locations[0]}: {problem}." if locations else f"{problem}."
    name = str(first_error["loc"][0])
    if name not in section_settings:
        return f"{section}.{name}: {problem}."
    field_info = dict(
        zip(settings_class.names(), settings_class.model_fields.values(), strict=True)
    )[name]
    if first_error["type"].startswith(("greater_than", "less_than")) and format_allowed_range(
        field_info
    ):
        problem = f"It must be {format_allowed_range(field_info)}"
    elif (
        isinstance(section_settings[name].value, list)
        and len(first_error["loc"]) == 1
        and "type" in first_error["type"]
    ):
        problem += "; to try several values, put it under `vary:` or `grid:`"
    setting = section_settings[name]
    return f"{setting.location}: {section}.{name} is {setting.value!r:.80}. {problem}."
