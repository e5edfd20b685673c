"""The JSON Schema of suite files, with every installed model's and dataset's settings."""

from typing import Any

from harness.evaluation.settings import EvaluationSettings
from harness.registry import Registry
from harness.settings import AugmentSettings, Settings, TrainSettings

from .schema import SECTIONS, Suite

Schema = dict[str, Any]


def _build_object_schema(properties: Schema) -> Schema:
    # Keys of a user's own models are unknown here, so any `model.*` or `data.*` key is allowed.
    return {
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": {r"^(model|data)\.": {}},
        "additionalProperties": False,
    }


def _build_settings_schemas(registry: Registry) -> Schema:
    groups: list[tuple[str, type[Settings]]] = [
        ("train", TrainSettings),
        ("augment", AugmentSettings),
        ("test", EvaluationSettings),
    ]
    groups += [("model", registry.models[name]) for name in registry.models.list_names()]
    groups += [("data", registry.datasets[name]) for name in registry.datasets.list_names()]
    schemas_by_key: dict[str, list[Schema]] = {}
    for section, group in groups:
        for name, schema in group.model_json_schema()["properties"].items():
            schema.pop("default", None)  # it depends on the model
            schemas = schemas_by_key.setdefault(f"{section}.{name}", [])
            if schema not in schemas:
                schemas.append(schema)
    return {
        key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        for key, schemas in schemas_by_key.items()
    }


def _add_nested_sections(dotted: Schema) -> Schema:
    """Return the schemas of `dotted` keys, plus a nested object schema for each section."""
    nested = {
        section: {
            "type": "object",
            "properties": {
                k.partition(".")[2]: v for k, v in dotted.items() if k.startswith(f"{section}.")
            },
        }
        for section in SECTIONS
    }
    return dotted | nested


def build_json_schema(registry: Registry) -> Schema:
    schema = Suite.model_json_schema()
    settings = _build_settings_schemas(registry)
    definitions = schema["$defs"]
    sweep_schemas = {
        key: {"anyOf": [setting_schema, {"type": "array", "items": setting_schema}]}
        for key, setting_schema in settings.items()
    }
    definitions["Settings"] = _build_object_schema(_add_nested_sections(settings))
    definitions["Sweep"] = _build_object_schema(_add_nested_sections(sweep_schemas))
    variant = definitions["Variant"]["properties"]
    entries = [definitions[name]["properties"] for name in ("DatasetEntry", "SourceEntry")]
    model = {"type": "string", "examples": registry.models.list_names()}
    for entry in entries:
        entry["name"]["examples"] = registry.datasets.list_names()
    for keys in (schema["properties"], variant, *entries):
        keys["settings"] = {"$ref": "#/$defs/Settings"}
        keys |= {name: {"$ref": "#/$defs/Sweep"} for name in ("vary", "grid") if name in keys}
    inline = _add_nested_sections(settings)
    definitions["Variant"] = _build_object_schema(
        inline | variant | {"model": {"anyOf": [model, inline["model"]]}}
    )
    schema["properties"]["model"] = model
    del schema["required"]  # a base suite may omit any key
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
