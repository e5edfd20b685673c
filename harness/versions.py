"""Version numbers, incremented manually when old caches, results or stores become incompatible."""

PIPELINE_VERSION = 1
"""The last pipeline version that changed every result.

When a change to preparation, training or evaluation affects all results, set it above every other
pipeline version, including the models'. The test of recorded losses fails until then.
"""

ERASING_PIPELINE_VERSION = 2
"""The last pipeline version that changed training with random erasing."""

PREPARATION_VERSION = 1
"""Part of the cache keys of prepared data. Increment it and `PIPELINE_VERSION` if that data changes."""

STORE_FORMAT = 2
"""Increment it, and add a migration, when an older harness could misread a store."""
