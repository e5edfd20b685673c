"""Formatting of settings for tables, figures and the progress view."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from .record import Record

_DIRECTORY_PATTERN = re.compile(r"(?<![\w.:/…)\]-])/(?:[^\s/'\"]+/)+")


def format_setting_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value)


def format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={format_setting_value(value)}" for key, value in settings.items())


def format_short_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` compactly, without section prefixes and parent directories."""
    return ", ".join(
        f"{key.partition('.')[2]}={format_setting_value(*shorten_paths([value]))}"
        for key, value in settings.items()
    )


def shorten_paths(values: Sequence[Any]) -> list[Any]:
    """Shorten the absolute paths in `values` to the fewest trailing components that keep them distinct."""
    paths = {v: PurePosixPath(v).parts[1:] for v in values if isinstance(v, str) and v[:1] == "/"}
    component_count = 1
    while len({parts[-component_count:] for parts in paths.values()}) < len(set(paths.values())):
        component_count += 1
    suffixes = {path: "/".join(parts[-component_count:]) for path, parts in paths.items()}
    return [suffixes.get(value, value) if isinstance(value, str) else value for value in values]


def shorten_paths_in_text(text: str) -> str:
    return _DIRECTORY_PATTERN.sub("…/", text)


def shorten_config_paths(records: Sequence[Record]) -> list[dict[str, Any]]:
    """Return the `config` of each of `records`, with `shorten_paths` applied to each setting."""
    configs = [record.config for record in records]
    keys = {k for c in configs for k, v in c.items() if isinstance(v, str) and v[:1] == "/"}
    for key in keys:
        short_paths = shorten_paths([config.get(key) for config in configs])
        pairs = zip(configs, short_paths, strict=True)
        configs = [
            config | {key: short_path} if key in config else config for config, short_path in pairs
        ]
    return configs


def get_distinguishing_settings(
    records: Sequence[Record], group_keys: Sequence[object]
) -> list[dict[str, Any]]:
    """Return, for each record, its settings that vary among the records with the same group key."""
    first_configs: dict[object, dict[str, Any]] = {}
    varying_keys: dict[object, set[str]] = {}
    for record, group_key in zip(records, group_keys, strict=True):
        config = record.config
        first_config = first_configs.setdefault(group_key, record.config)
        differing_keys = varying_keys.setdefault(group_key, set())
        if config != first_config:
            differing_keys.update(
                k
                for k in config.keys() | first_config.keys()
                if config.get(k) != first_config.get(k)
            )
    configs = shorten_config_paths(records) if any(varying_keys.values()) else [{}] * len(records)
    return [
        {key: config[key] for key in sorted(varying_keys[group_key]) if key in config}
        for config, group_key in zip(configs, group_keys, strict=True)
    ]
