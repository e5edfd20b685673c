"""The stopping rule that selects the rows that get another seed."""

from collections.abc import Hashable, Iterable, Mapping


def allocate_next_seeds[Key: Hashable](
    inconclusive_pairs: Iterable[tuple[Key, Key]],
    counts: Mapping[Key, int],
    max_counts: Mapping[Key, int],
) -> dict[Key, int]:
    """Return the seed counts of the next round.

    In each of `inconclusive_pairs`, the row with fewer seeds gets one more, or both do in a tie. A
    row that is absent from `max_counts`, or has reached its maximum, gets none.
    """
    next_counts = dict(counts)
    for pair in inconclusive_pairs:
        eligible_rows = [row for row in pair if row in max_counts and counts[row] < max_counts[row]]
        for row in eligible_rows:
            if counts[row] == min(counts[candidate] for candidate in eligible_rows):
                next_counts[row] = counts[row] + 1
    return next_counts
