from typing import Annotated

import typer

from harness.errors import InvalidInputError
from harness.utils.console import format_count

from . import options as o


def merge(
    other: Annotated[str, typer.Argument(help="The store to copy from. It is not modified.")],
    store: o.StoreLocation = o.DEFAULT_STORE,
) -> None:
    """Copy another store's trials and searches into this one. Nothing finished is replaced."""
    from harness.store import merge
    from harness.store.store import Store

    destination = Store(store)
    source = Store(other)
    if destination.root == source.root:
        raise InvalidInputError(
            f"{other} is the store itself. Name the one to merge into with --store."
        )
    merged = merge.merge_stores(destination, source)
    for remark in merged.messages:
        print(remark)
    print(
        f"Added {format_count(len(merged.added_ids), 'trial')}; {merged.existing_count:,} were here already."
    )
