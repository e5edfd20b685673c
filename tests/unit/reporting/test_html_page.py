"""The HTML report in a browser window of 1,280 pixels."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from harness.reporting.document import Report, Table, make_setting_column, make_text_column
from harness.reporting.render.write import write_report
from support import suites
from support.results import fill_store
from support.workspace import read_report_table

pytestmark = pytest.mark.slow

_GET_VERDICT_VISIBILITY = """() => [...document.querySelectorAll("table")].flatMap(table =>
  [...table.tHead.lastElementChild.cells].filter(th => th.textContent === "Verdict")
    .flatMap(th => [...table.tBodies[0].rows].map(row => {
      const cell = row.cells[th.cellIndex];
      cell.closest("tr").scrollIntoView({block: "center", inline: "start"});
      const box = cell.getBoundingClientRect(), y = (box.top + box.bottom) / 2;
      const isVisible = [box.left + 2, box.right - 2].every(x => document.elementFromPoint(x, y) === cell);
      return [table.id, isVisible && table.parentElement.scrollLeft === 0];
    })))"""


@pytest.fixture
def open_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_context(offline=True, viewport={"width": 1280, "height": 800}).new_page()

        def load_report(directory):
            page.goto(Path(directory, "index.html").absolute().as_uri())
            return page

        yield load_report


def test_every_verdict_is_visible_without_horizontal_scrolling(cli, open_page, empty_figures):
    variants = {
        f"A method with a long name, {'W' * 30} {index}": {"model.width": 8 + index}
        for index in range(3)
    }
    datasets = [
        {"name": "toy-regions", "label": f"dataset number {n}", "settings": {"data.seed": n}}
        for n in range(5)
    ]
    keys = [*suites.plan_suite(suites.write_tiny_suite()).trials[0].record.config]
    tables = {
        "one": {"datasets": "dataset number 0"},
        "wide": {"datasets": "dataset number 0", "settings": keys[:25]},
    }
    path = suites.write_tiny_suite(
        variants=variants, seeds=[0, 1, 2], datasets=datasets, tables=tables
    )
    fill_store(suites.plan_suite(path), lambda r: 5 * r.config["model.width"] + r.seed)
    cli("report", path)
    page = open_page("reports/suite")
    verdicts = page.evaluate(_GET_VERDICT_VISIBILITY)
    assert len(verdicts) == 3 * (5 + 1 + 1)
    assert [name for name, is_visible in verdicts if not is_visible] == []
    headings = page.locator("table[id^=one] th[scope=col]").all_text_contents()
    assert {*headings} == {*read_report_table("one")[0]}


def test_columns_of_every_type_sort_in_both_directions(open_page):
    columns = [
        make_text_column("Name", ["b10", "b9", "$a$", "c"]),
        make_setting_column("Tiny", [2e-12, 1e-11, 3e-12, ""]),
        make_setting_column("Mixed", ["auto", -1, None, 0]),
        make_setting_column("Switch", [False, True, False, True]),
    ]
    report = Report("", [], [Table("T", columns, has_math=True)], {}, "")
    page = open_page(write_report(report, [], Path("report"), False).parent)
    assert page.evaluate("document.images[0].naturalWidth") > 0

    def sort_by(heading):
        page.get_by_role("button", name=heading, exact=True).click()
        cells = page.locator("td:first-child")
        return cells.evaluate_all("cells => cells.map(cell => cell.dataset.text)")

    assert sort_by("Name") == sort_by("Name")[::-1] == ["$a$", "b9", "b10", "c"]
    assert sort_by("Tiny") == ["b9", "$a$", "b10", "c"]
    assert sort_by("Tiny") == ["b10", "$a$", "b9", "c"]
    assert sort_by("Mixed") == ["c", "b9", "$a$", "b10"]
    assert sort_by("Mixed") == ["b9", "c", "b10", "$a$"]
    assert sort_by("Switch") == ["b9", "c", "b10", "$a$"]
