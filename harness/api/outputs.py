"""The objects that the functions return, and their display in a terminal or a notebook."""

import io
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

    from harness.planning.plan import Plan
    from harness.reporting.document import Report, Table
    from harness.store.record import Record


class _Result(ABC):
    def __init__(self, records: list[Record]) -> None:
        self._records = records

    @cached_property
    def results(self) -> pl.DataFrame:
        """One row per trial, with its state, test metrics, cost and settings."""
        from harness.reporting.frame import build_results_frame

        return build_results_frame(self._records)

    @abstractmethod
    def show(self) -> None:
        """Print the text that the corresponding command prints."""

    def __repr__(self) -> str:
        with redirect_stdout(io.StringIO()) as output:
            self.show()
        return output.getvalue().rstrip()


class PlanResult(_Result):
    """The trials of a suite, with their states in the store."""

    def __init__(self, plan: Plan) -> None:
        from .plan_summary import describe_trials

        super().__init__([trial.record for trial in plan.get_labelled_trials()])
        self._plan = plan
        self.trials: list[dict[str, Any]] = describe_trials(plan)
        """The output of `harness plan --json`."""

    @cached_property
    def _space_lines(self) -> list[str]:
        """The space estimate. It is computed only for display, because it may build the models."""
        from .plan_summary import describe_space

        return describe_space(self._plan)

    def _build_tables(self) -> list[Table]:
        from harness.reporting.tables.trials import build_trials_table

        swept = [trial["swept"] for trial in self.trials]
        title = self._plan.expansion.suite.name
        return [build_trials_table(title, self.trials, swept)] if self.trials else []

    def show(self) -> None:
        from harness.reporting.render.terminal import print_table

        from .plan_summary import summarize_plan

        for table in self._build_tables():
            print_table(table)
        print("\n".join(summarize_plan(self._plan)), flush=True)
        for line in self._space_lines:
            print(line)

    def _repr_html_(self) -> str:
        from harness.reporting.render.notebook import format_notebook_html

        from .plan_summary import summarize_plan

        lines = summarize_plan(self._plan) + self._space_lines
        return format_notebook_html(self._build_tables(), self._plan.missing_data_messages, lines)


class ReportResult(_Result):
    """A report that has been written, and the trials that it covers."""

    def __init__(self, report: Report, records: list[Record], readme: Path) -> None:
        super().__init__(records)
        self._report = report
        self._readme = readme
        self.directory: Path = readme.parent.absolute()
        """The directory of the report's files."""

    def show(self) -> None:
        from harness.reporting.render.terminal import print_report

        print_report(self._report)
        print(f"Report: {self._readme}")

    def _repr_html_(self) -> str:
        from harness.reporting.render.notebook import format_notebook_html

        report = self._report
        failures = [f"Failed: {line}" for line in report.run_details.get("Failed", [])]
        return format_notebook_html(
            report.parts, report.warnings + failures, [f"Report: {self._readme}"]
        )


class FailedTrialsError(Exception):
    """Some trials of a sweep did not finish. `result` is the report, with those that did."""

    def __init__(self, message: str, result: ReportResult) -> None:
        super().__init__(message)
        self.result = result
