"""Results grouped into rows, their comparisons, and the choice of further seeds."""

from harness.planning.plan import Plan


def apply_adaptive_seeds(plan: Plan) -> Plan:
    """Return `plan` with the further seeds that its open verdicts need, if its suite allows any."""
    if plan.expansion.interim_seed_counts is None:  # most plans then avoid importing SciPy
        return plan
    from .adaptive_seeds import add_needed_seeds

    return add_needed_seeds(plan)
