"""The public functions, which the commands also call. Each imports heavy libraries when it runs."""

from .scoring import evaluate
from .stored import load, results
from .suites import plan, report, run

__all__ = ["evaluate", "load", "plan", "report", "results", "run"]
