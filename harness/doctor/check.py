"""The result of one check of a machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """The finding and, unless `ok`, the remedy."""
    is_warning: bool = False
    """Whether the user should see `detail` although a sweep can run."""


def create_warning(name: str, detail: str) -> Check:
    return Check(name, True, detail, is_warning=True)
