"""Formatting of differences as columns, marks and notes."""

from dataclasses import replace
from itertools import count

from harness.analysis.comparisons import RowVerdict
from harness.reporting.document import (
    Cell,
    Column,
    Mark,
    Sign,
    drop_empty_columns,
    make_number_column,
    make_text_column,
)
from harness.stats.intervals import MAX_SEEDS, Difference, Verdict

ONE_SEED_NOTE = (
    "With one seed the standard deviation is unknown, so no difference can be called significant."
)
_TWO_SEEDS_NOTE = (
    "Two seeds cannot show whether a row is noisier than the others, so its interval uses its own "
    "variance alone and is very wide. Use three seeds or more."
)
FIXED_WEIGHTS_FLAG = "fixed weights"
FIXED_WEIGHTS_NOTE = (
    "Fixed weights, such as a zero-shot model, one checkpoint or one imported score matrix, are "
    "evaluated once, and add only the test set's uncertainty to an interval. A verdict on them "
    "holds for these weights and not for their method: two checkpoints of one method differ by "
    "training noise, which the interval does not include."
)
_SIGNS = {Verdict.BETTER: Sign.BETTER, Verdict.WORSE: Sign.WORSE}


def format_interval(difference: Difference) -> str:
    """Format the interval, with more than two decimals if rounding would change its verdict."""
    rule = difference.family.rule
    for decimals in count(2):
        low, high = (round(end, decimals) for end in difference.interval)
        if rule.classify_interval(low, high) is difference.conclusion:
            break
    return f"[{low:+z.{decimals}f}, {high:+z.{decimals}f}]"


def format_verdict(difference: Difference) -> str:
    """Return the verdict, qualified where it applies to particular weights and not to a method."""
    is_qualified = difference.has_fixed_weights and difference.is_testable
    return f"{difference.verdict} (these weights)" if is_qualified else difference.verdict


def _build_interval_cell(difference: Difference | None) -> Cell:
    if not difference or not difference.is_testable:
        return Cell()
    return Cell(format_interval(difference), difference.interval[0])


def _build_required_seeds_cell(difference: Difference | None) -> Cell:
    if (
        not difference
        or not difference.is_testable
        or difference.conclusion
        or not difference.seed_count
    ):
        return Cell()
    seed_count = difference.estimate_required_seeds()
    return (
        Cell(str(seed_count), seed_count)
        if seed_count
        else Cell(f"over {MAX_SEEDS}", MAX_SEEDS + 1)
    )


def build_difference_columns(
    name: str, verdicts: list[RowVerdict], group: str = ""
) -> list[Column]:
    differences = [verdict.difference for verdict in verdicts]
    texts = [format_verdict(v.difference) if v.difference else v.placeholder for v in verdicts]
    columns = [
        make_number_column(name, [d.delta if d else None for d in differences], "+z.2f", group),
        Column("95% interval", [_build_interval_cell(d) for d in differences], group),
        make_text_column("Verdict", texts, group),
        Column("Seeds to settle it", [_build_required_seeds_cell(d) for d in differences], group),
    ]
    return [replace(column, is_difference=True) for column in drop_empty_columns(columns)]


def build_verdict_marks(verdict: RowVerdict, reference: str) -> tuple[Mark, ...]:
    difference = verdict.difference
    if not difference or (conclusion := difference.conclusion) not in _SIGNS:
        return ()
    meaning = f"{conclusion} than {reference} (simultaneous 95% interval)"
    marks = [Mark(meaning, _SIGNS[conclusion])]
    if difference.has_fixed_weights:
        marks.append(
            Mark("for these weights only: the interval omits the training noise of fixed weights")
        )
    return tuple(marks)


def build_verdict_notes(verdicts: list[RowVerdict]) -> list[str]:
    differences = [verdict.difference for verdict in verdicts if verdict.difference]
    notes = []
    if tested := [difference for difference in differences if difference.is_testable]:
        rule = tested[0].family.rule
        seeded = [difference for difference in tested if difference.seed_count]
        sentences = [
            "Δ is the difference of the means over each row's own seeds. The 95% intervals hold "
            "for the whole table at once, and cover both the seeds and the choice of test identities."
            if seeded
            else "The 95% intervals hold for the whole table at once, and cover only the choice "
            "of test identities."
        ]
        if rule.interim_seed_counts and seeded:
            sentences.append(
                f"They allow for stopping at any of {rule.interim_seed_counts[0]} to "
                f"{rule.interim_seed_counts[-1]} seeds."
            )
        if rule.margin:
            sentences.append(f"Negligible: the interval lies within ±{rule.margin:g}.")
        if not all(difference.conclusion for difference in seeded):
            sentences.append(
                "Seeds to settle it: about how many in all, if the difference stayed as measured."
            )
        notes.append(" ".join(sentences))
    return notes + list_caveats(differences)


def list_caveats(differences: list[Difference]) -> list[str]:
    """Return the notes on what limits `differences`: fixed weights, and one or two seeds."""
    seed_counts = {difference.seed_count for difference in differences}
    caveats = {
        FIXED_WEIGHTS_NOTE: any(d.has_fixed_weights and d.is_testable for d in differences),
        ONE_SEED_NOTE: 1 in seed_counts,
        _TWO_SEEDS_NOTE: 2 in seed_counts,
    }
    return [note for note, applies in caveats.items() if applies]
