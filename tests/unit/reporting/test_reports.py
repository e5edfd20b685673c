import csv
import html
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import harness
from harness.data.adapters.pedes import CuhkPedes
from harness.data.source import DataSource
from harness.reporting.published import load_published_results
from harness.reporting.training_data import summarize_training_data
from harness.store.record import Epoch, SplitProvenance
from support import layouts, suites
from support.results import (
    fill_store,
    make_query_results,
    save_finished_result,
    summarize_queries,
    write_people_suite,
)
from support.workspace import read_report_table

SPECIAL_CHARACTER_NAMES = ["a|b", "<b>x</b>", "50%_x", "=1+1", "../x", "[y](z) *w* \\ & $#{}~^`"]


def parse_html_rows(page):
    body = re.search(r"<tbody>(.*?)</tbody>", page, re.DOTALL)[1]
    rows = re.findall(r"<tr>(.*?)</tr>", body, re.DOTALL)
    return [
        [
            html.unescape(re.sub("</?strong>", "", cell))
            for cell in re.findall(r"<td[^>]*>(.*?)</td>", row)
        ]
        for row in rows
    ]


def parse_latex_rows(text):
    symbols = {r"$\pm$": "±", r"$\checkmark$": "✓", "{[}": "[", "{]}": "]", "{*}": "*"}
    names = {
        "less": "<",
        "greater": ">",
        "bar": "|",
        "asciitilde": "~",
        "asciicircum": "^",
        "asciigrave": "`",
        "backslash": "\\",
    }

    def unescape_cell(cell):
        cell = re.sub(r"\\rlap\{.*", "", cell.strip())
        cell = re.sub(r"\\(?:textbf|underline)\{([\d.]+)\}", r"\1", cell)
        cell = re.sub(r"\{\\scriptsize\$\\pm\$(.*)\}", r" ± \1", cell)
        for code, symbol in symbols.items():
            cell = cell.replace(code, symbol)
        assert not re.search(r"(?<!\\)[%$#_^~<>|]", cell), cell
        return re.sub(r"\\text(\w+)\{\}|\\(.)", lambda match: match[2] or names[match[1]], cell)

    lines = text.split("\\midrule\n")[1].split("\\bottomrule")[0].splitlines()
    return [
        [unescape_cell(cell) for cell in re.split(r"(?<!\\)&", line.removesuffix("\\\\"))]
        for line in lines
    ]


@pytest.fixture
def nasty_report(cli):
    variants = {
        name: {"model.width": 8 + index} for index, name in enumerate(SPECIAL_CHARACTER_NAMES)
    }
    datasets = [
        "toy-regions",
        {"name": "toy-regions", "label": "<i>&_", "settings": {"data.seed": 1}},
    ]
    path = suites.write_tiny_suite(
        variants=variants, seeds=[0, 1], datasets=datasets, reports=["comparison", "ablation"]
    )
    order = [9, 100, 20, 55, 31, 47]
    fill_store(
        suites.plan_suite(path),
        lambda r: make_query_results(order[r.config["model.width"] - 8] - r.seed, 12 + r.seed),
    )
    cli("report", path)
    return Path("reports/suite")


def test_all_formats_have_equal_cells_and_escape_names(nasty_report):
    markdown = (
        MarkdownIt("commonmark").enable("table").render((nasty_report / "README.md").read_text())
    )
    page = (nasty_report / "index.html").read_text()
    rows = read_report_table("comparison")
    cells = [[cell.removeprefix("'") for cell in row.values()] for row in rows]
    assert (
        cells
        == parse_html_rows(markdown)
        == parse_html_rows(page)
        == parse_latex_rows((nasty_report / "comparison.tex").read_text())
    )
    assert [row[0] for row in cells] == SPECIAL_CHARACTER_NAMES and rows[3]["Method"] == "'=1+1"
    first = {key.removeprefix("toy-regions (generated): "): value for key, value in rows[0].items()}
    assert (first["t2i R@1"], first["i2t R@1"]) == ("8.50 ± 0.71", "12.50 ± 0.71")
    assert "<strong>99.50 ± 0.71</strong>" in markdown and "<strong>99.50 ± 0.71</strong>" in page
    assert not re.search("<[bi]>", markdown + page)
    assert {path.parent for path in Path("reports").rglob("*") if path.is_file()} == {nasty_report}
    assert read_report_table("cost")[0]["toy-regions (generated): GPU-hours"] == "0.50"


@pytest.mark.slow
def test_report_is_byte_identical_for_same_store(cli, nasty_report):
    shutil.copytree("runs", "copy")
    cli("report", "suite.yaml", "--store", "copy", "--reports", "again")
    cli("report", "suite.yaml")
    assert all(
        path.read_bytes() == Path("again/suite", path.name).read_bytes()
        for path in nasty_report.iterdir()
    )


@pytest.mark.slow
def test_html_page_loads_offline_sorts_and_fits_mobile_viewport(nasty_report):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_context(offline=True, viewport={"width": 380, "height": 700}).new_page()
        requested_urls, errors = [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((nasty_report / "index.html").absolute().as_uri())
        heading, names = (
            page.locator("#comparison").get_by_role("button", name="t2i R@1").first,
            page.locator("#comparison td:first-child"),
        )
        best_first = [SPECIAL_CHARACTER_NAMES[index] for index in (1, 3, 5, 4, 2, 0)]
        heading.click()
        assert names.all_inner_texts() == best_first
        heading.click()
        assert names.all_inner_texts() == best_first[::-1]
        assert page.evaluate(
            "document.documentElement.scrollWidth <= innerWidth && document.images[0].naturalWidth > 0"
        )
        assert errors == [] and [url for url in requested_urls if not url.startswith("data:")] == [
            page.url
        ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(nasty_report):
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "report.tex"],
        cwd=nasty_report,
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    assert result.returncode == 0, result.stdout[-2000:]


def test_small_gain_is_within_noise_and_single_seed_has_no_standard_deviation(cli):
    path = write_people_suite(variants={"a": {"model.dair": False}, "b": {}}, baseline="a")
    fill_store(
        suites.plan_suite(path), lambda r: {"a": [70, 72, 74], "b": [71, 72, 74]}[r.variant][r.seed]
    )
    cli("report", path)
    a, b = read_report_table("ablation")
    assert (a["t2i R@1"], a["DAIR"], a["Verdict"]) == ("72.00 ± 2.00", "", "baseline")
    assert (b["Δ t2i R@1"], b["DAIR"]) == ("+0.33", "✓") and b["Verdict"].startswith("within noise")
    assert b["Seeds to settle it"] == "39"  # paired: t(n - 1, 0.1%) * 0.577 / sqrt(n) < 1 / 3
    output = cli("report", path, "--set", "seeds=0").out
    overridden = "reports/suite+seeds=0"
    assert [row["t2i R@1"] for row in read_report_table("ablation", overridden)] == [
        "70.00",
        "71.00",
    ]
    assert (
        "the standard deviation is unknown" in output
        and "seeds=0" in Path(overridden, "README.md").read_text()
    )


def test_best_finished_trial_ranks_first_and_failures_are_listed(cli):
    path = write_people_suite(
        seeds=0,
        variants={
            name: {"train.epochs": n}
            for n, name in enumerate(("nan", "raise", "40", "60", "new"), 1)
        },
    )
    plan = suites.plan_suite(path)
    fill_store(plan, lambda r: int(r.variant) if r.variant.isdigit() else None)
    for trial in plan.trials[:2]:
        plan.store.save_record(
            trial.record.copy_with(state="failed", error=f"because of {trial.record.variant}")
        )
    cli("report", path), cli("report")
    assert [row["Method"] for row in read_report_table("board", "reports/leaderboard")] == [
        "60",
        "40",
    ]
    assert [row["t2i R@1"] for row in read_report_table("ablation")] == [
        "failed",
        "failed",
        "40.00",
        "60.00",
        "missing",
    ]
    for name in ("suite", "leaderboard"):
        text = Path("reports", name, "README.md").read_text()
        assert "**60.00**" in text and "because of nan" in text and "because of raise" in text
        # No row of the leaderboard lacks a seed.
        assert ("Incomplete" in text) == (name == "suite")


def test_settings_and_floats_first_seen_in_late_records_are_reported(cli):
    plan = suites.plan_suite(write_people_suite(seeds=0))
    plan.store.create()
    base = plan.trials[0].record
    for n in range(120):
        config = (
            base.config
            | {"model.lambda": 0}
            | ({"model.lambda": 0.5, "model.novel": "yes"} if n >= 100 else {})
        )
        save_finished_result(
            plan.store,
            base,
            make_query_results(50),
            trial=f"t{n:03}",
            settings=str(n),
            config=config,
        )
    cli("report")
    settings = [row["Settings"] for row in read_report_table("board", "reports/leaderboard")]
    assert (
        settings.count("model.lambda=0.5, model.novel=yes"),
        settings.count("model.lambda=0"),
    ) == (20, 100)
    frame = harness.results()
    assert frame.filter(pl.col("model.novel") == "yes")["model.lambda"].to_list() == [0.5] * 20
    csv_rows = csv.DictReader(cli("results", "--csv").out.splitlines())
    assert [row["model.lambda"] for row in csv_rows if row["model.novel"]] == ["0.5"] * 20


def test_main_effects_and_interactions_of_a_full_factorial(cli):
    path = write_people_suite(extends=str(suites.SUITES / "ablation.yaml"))

    def compute_score(record):
        dair, bitc, tsitc = (record.config[f"model.{key}"] for key in ("dair", "bitc", "tsitc"))
        return 20 + 10 * dair + 4 * bitc + 30 * dair * tsitc + record.seed / 2

    fill_store(suites.plan_suite(path), compute_score)
    cli("report", path)
    effects = {row["Effect"].replace("RATS w/ ", ""): row for row in read_report_table("effects")}
    assert {name: float(row["Δ t2i R@1"]) for name, row in effects.items()} == {
        **{"DAIR": 25, "BITC": 4, "TSITC": 15},
        **{"DAIR × BITC": 0, "DAIR × TSITC": 30, "BITC × TSITC": 0, "DAIR × BITC × TSITC": 0},
    }
    assert effects["DAIR × TSITC"]["Verdict"] == "better" and effects["DAIR × BITC"][
        "Verdict"
    ].startswith("within noise")


_LISTS_AND_MAPPINGS = {
    "model.losses": ["sdm", {"sdm": 1, "identity": 0.5}],
    "model.image_size": [[48, 16], [64, 24]],
    "train.freeze": [[], ["text", "image.net.proj"]],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        {"vary": _LISTS_AND_MAPPINGS},
        {"grid": _LISTS_AND_MAPPINGS},
        {"grid": dict(list(_LISTS_AND_MAPPINGS.items())[:2]), "vary": {"data.noise": [0, 0.5]}},
        {
            "variants": {
                name: {key: values[index] for key, values in _LISTS_AND_MAPPINGS.items()}
                for index, name in enumerate("AB")
            },
            "reports": ["ablation", "comparison"],
        },
    ],
    ids=["vary", "grid", "noise", "variants"],
)
def test_rows_may_differ_in_settings_that_are_lists_or_mappings(cli, rows):
    path = suites.write_small_suite(model="clip", seeds=[0, 1], tables={"own": {}}, **rows)
    plan = suites.plan_suite(path)
    fill_store(plan, lambda record: 20 + 10 * len(record.config["model.losses"]) + record.seed)
    first, *_, last = (trial.record.trial for trial in plan.get_unique_trials())
    for command in (["report", path], ["report"], ["results", "--csv"]):
        assert "identity" in cli(*command).out
    assert "Settings that differ" in cli("compare", first, last).out


@pytest.mark.slow
def test_sensitivity_lists_values_not_significantly_different_from_validation_best(cli):
    path = write_people_suite(vary={"model.kappa": [0.1, 0.2, 0.4, 1.0]})
    plan = suites.plan_suite(path)
    plan.store.create()
    scores = {0.1: (20, 20), 0.2: (61, 55), 0.4: (60, 65), 1.0: (30, 30)}
    for record in (trial.record for trial in plan.trials):
        test, val = scores[record.config["model.kappa"]]
        save_finished_result(
            plan.store, record, make_query_results(test + record.seed), make_query_results(val)
        )
    output = cli("report", path).out
    assert (
        "the best is 0.4, chosen on validation. Not significantly different from it: 0.2; 0.4."
        in output
    )
    assert [row["Verdict"] for row in read_report_table("sensitivity")] == [
        "worse",
        "too few seeds",
        "chosen best",
        "worse",
    ]

    path = write_people_suite(grid={"model.kappa": [0.1, 0.4], "train.lr": [1e-5, 1e-3]})
    fill_store(suites.plan_suite(path), lambda record: 50 + record.seed)
    cli("report", path)
    assert {path.name for path in Path("reports/suite").glob("*.png")} == {
        "curve.png",
        "curve-2.png",
        "heat-map.png",
    }
    cli("report", write_people_suite())
    assert not list(Path("reports/suite").glob("*.png"))


def test_leaderboard_ranks_per_test_set_and_groups_indistinguishable_rows(cli):
    variants = {name: {"train.epochs": n} for n, name in enumerate(("90", "89", "50", "49"), 1)}
    other = {"name": "toy-pedes", "label": "other", "settings": {"data.seed": 1}}
    settings = suites.SMALL_SPLIT_SIZES | {
        "data.test": 100
    }  # as many identities as the filled results have
    fill_store(
        suites.plan_suite(
            write_people_suite(variants=variants, datasets=["toy-pedes", other], settings=settings)
        ),
        lambda r: int(r.variant) - 10 + r.seed,
    )
    np.save("s.npy", np.eye(300).repeat(2, axis=0))
    sizes = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    cli("score", "toy-pedes", "--scores", "s.npy", "--name", "Theirs", *sizes)
    cli("report")
    assert len(read_report_table("board", "reports/leaderboard")) == 4
    rows = [
        (row["Method"], row["Group"], row["Source"])
        for row in read_report_table("board-2", "reports/leaderboard")
    ]
    assert rows == [
        ("Theirs", "1", "imported"),
        *((n, g, "measured") for n, g in zip(variants, "2233", strict=True)),
    ]
    np.save("s.npy", -np.eye(300).repeat(2, axis=0))
    assert (
        "already stored"
        in cli("score", "toy-pedes", "--scores", "s.npy", "--name", "Theirs", *sizes, status=2).err
    )


def test_published_figures_are_shown_only_for_official_data(cli, monkeypatch):
    layouts.write_person_search("data/CUHK-PEDES", count=20)
    variants = {"Baseline": {"model": "clip-mlm"}, "Ours": {}, "Odd": {"model.kappa": 0.45}}
    path = suites.write_suite(model="deaan", datasets="cuhk-pedes", variants=variants)
    fill_store(suites.plan_suite(path), lambda record: 75)
    assert "ublished" not in cli("report", path).out

    monkeypatch.setattr(CuhkPedes, "official", dict.fromkeys(("train", "test"), (40, 80, 20)))
    shutil.rmtree("runs")
    fill_store(suites.plan_suite(path), lambda record: 75)
    shutil.move("data", "elsewhere")  # reports need the store alone
    assert "is missing" in cli("run", path, status=2).err
    assert "cuhk-pedes was not found" in cli("report", path).err
    output = cli("report", path).out
    comparisons = [
        (row["Published t2i R@1"], row["Measured minus published"])
        for row in read_report_table("comparison")
    ]
    assert comparisons == [("70.36", "+4.64"), ("76.71", "-1.71"), ("", "")]
    published_rows = {row["Method"]: row for row in read_report_table("published")}
    assert (published_rows["SSAN"]["t2i R@1"], published_rows["SSAN"]["t2i mAP"]) == ("61.37", "")
    assert published_rows["TIPCB"]["Source"] == "DEAAN paper, Table 3"
    assert published_rows["APTM"]["Extra data"] == "MALS 1.5M" and "CLIP-C" not in published_rows
    assert "released code picks the epoch on test" in output and "RaSa" in cli("report").out
    assert "not measured here" in output


@pytest.mark.parametrize(
    ("model", "figure"), [("irra", "73.38"), ("rde", "75.94"), ("clip", "68.19"), ("tbps-clip", "")]
)
@pytest.mark.slow
def test_baseline_shows_published_figure_unless_simplified(cli, monkeypatch, model, figure):
    layouts.write_person_search("data/CUHK-PEDES", count=80)
    monkeypatch.setattr(DataSource, "is_official", lambda *_: True)
    path = suites.write_suite(model=model, datasets="cuhk-pedes")
    fill_store(suites.plan_suite(path), lambda record: 75)
    cli("report", path)
    assert read_report_table("comparison")[0].get("Published t2i R@1", "") == figure


def test_published_figures_are_consistent():
    entries = load_published_results()
    assert len({(e.benchmark, e.protocol, e.condition, e.method) for e in entries}) == len(entries)
    for entry in entries:
        figures = entry.metrics
        assert entry.source and entry.caveat and figures
        for direction in ("t2i", "i2t"):
            recalls = [
                figures[name] for k in (1, 5, 10) if (name := f"{direction} R@{k}") in figures
            ]
            assert recalls == sorted(recalls), entry
        if "rSum" in figures:
            total = sum(value for name, value in figures.items() if "R@" in name)
            assert total == pytest.approx(figures["rSum"], abs=0.31), entry


def test_leaderboard_separates_accurate_row_from_two_seed_chance_row(cli):
    path = write_people_suite(variants={"good": {}, "bad": {"seeds": [0, 1], "model.dair": False}})
    fill_store(
        suites.plan_suite(path),
        lambda r: {"good": [45, 50, 55], "bad": [1, 1.5]}[r.variant][r.seed],
    )
    cli("report")
    assert [row["Group"] for row in read_report_table("board", "reports/leaderboard")] == ["1", "2"]


def test_difference_equals_difference_of_means_with_unequal_seeds(cli):
    variants = {"a": {"seeds": [0, 1, 2, 3]}, "b": {"seeds": [3, 4], "model.dair": False}}
    path = write_people_suite(variants=variants)
    fill_store(suites.plan_suite(path), lambda r: {"a": 40, "b": 70}[r.variant] + r.seed)
    output = cli("report", path).out
    a, b = read_report_table("ablation")
    assert (a["t2i R@1"][:5], b["t2i R@1"][:5], b["Δ t2i R@1"]) == ("41.50", "73.50", "+32.00")
    assert (a["Seeds"], b["Seeds"], b["Verdict"]) == ("4", "2", "better")
    assert "over each row's own seeds" in output


def test_margin_makes_a_small_difference_negligible(cli):
    path = write_people_suite(variants={"a": {}, "b": {"model.dair": False}}, margin=3)
    fill_store(suites.plan_suite(path), lambda record: 50 + record.seed / 2)
    assert "lies within ±3" in cli("report", path).out
    assert read_report_table("ablation")[1]["Verdict"] == "negligible"


def test_duplicate_row_names_are_disambiguated_without_absolute_paths(cli):
    for directory, alpha in (("a", 0.1), ("b", 0.1), ("b", 0.8)):
        vectors = Path(directory, "glove.txt").absolute()
        vectors.parent.mkdir(exist_ok=True)
        vectors.write_text(directory)
        settings = {"model.alpha": alpha, "model.glove": str(vectors)}
        variants = {"ours": settings, "lost": {"model.fine": False}}
        path = write_people_suite(
            model="cdgcn-bigru", datasets="toy-regions", variants=variants, seeds=0
        )
        plan = suites.plan_suite(path)
        fill_store(
            plan, lambda r: 50 + 10 * r.config["model.alpha"] if r.variant == "ours" else None
        )
    failed_record = plan.trials[1].record
    plan.store.save_record(failed_record.copy_with(state="failed", error=f"{vectors} is missing"))
    cli("report"), cli("report", path)
    assert sorted(row["Method"] for row in read_report_table("board", "reports/leaderboard")) == [
        "ours (alpha=0.1, glove=a/glove.txt)",
        "ours (alpha=0.1, glove=b/glove.txt)",
        "ours (alpha=0.8, glove=b/glove.txt)",
    ]
    assert "model.alpha=0.8" in cli("results").out
    for file in Path("reports").glob("*/*"):
        assert str(Path.cwd()).encode() not in file.read_bytes(), file


def test_multi_model_ablation_marks_only_toggled_settings(cli):
    variants = {"IRRA": {"model": "irra"}, "plain": {"model.dair": False}, "whole": {}}
    path = write_people_suite(variants=variants, reports="ablation", seeds=0)
    fill_store(suites.plan_suite(path), lambda record: 50)
    cli("report", path)
    rows = read_report_table("ablation")
    assert list(rows[0])[:5] == ["No.", "Method", "Model", "DAIR", "t2i R@1"]
    assert [row["DAIR"] for row in rows] == ["", "", "✓"]


@pytest.mark.slow
def test_figures_are_saved_as_column_width_pdfs_with_labelled_axes(cli, monkeypatch):
    path = write_people_suite(grid={"model.dair": [False, True], "train.lr": [1e-5, 1e-3]})
    plan = suites.plan_suite(path)
    fill_store(plan, lambda record: 50 + record.seed)
    for record in (trial.record for trial in plan.trials):
        scores = [summarize_queries(make_query_results(10 * n + record.seed)) for n in (1, 2, 3)]
        curve = [Epoch(epoch=n, losses={}, lr=1, seconds=1, val=v) for n, v in enumerate(scores, 1)]
        plan.store.save_curve(record, curve)
    figures = []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    cli("report", path)

    png_paths = list(Path("reports/suite").glob("*.png"))
    assert {p.stem for p in png_paths} == {"curve", "curve-2", "heat-map", "learning"}
    for pdf in (png_path.with_suffix(".pdf").read_bytes() for png_path in png_paths):
        assert b"/MediaBox [ 0 0 234 " in pdf and b"/Type3" not in pdf
    switch, _, _, learning = dict.fromkeys(figures)
    assert all(figure.axes[0].get_xlabel() and figure.axes[0].get_ylabel() for figure in figures)
    assert switch.axes[0].get_xlabel() == "DAIR"
    assert "deviation over seeds" in switch.legends[0].texts[1].get_text()
    lines, bands = learning.axes[0].lines, learning.axes[0].collections
    assert len({line.get_marker() for line in lines}) == len(bands) == 4
    assert list(lines[0].get_ydata()) == [11, 21, 31]
    assert bands[0].get_paths()[0].vertices[:, 1].max() == 32


@pytest.mark.parametrize("command", ["plan", "results", "score"])
def test_commands_without_report_reject_reports_option(cli, command):
    assert "No such option" in cli(command, "x", "--reports", "y", status=2).err


def test_environment_is_listed_once_with_every_distinct_value(cli):
    path = write_people_suite()
    plan = suites.plan_suite(path)
    plan.store.create()
    environments = [{"torch": "2", "fast_path": "eager"}, {"torch": "2"}, {"torch": "3"}]
    for trial, environment in zip(plan.trials, environments, strict=True):
        save_finished_result(
            plan.store, trial.record, make_query_results(50), environment=environment
        )
    cli("report", path)
    page = Path("reports/suite/index.html").read_text()
    assert re.findall("Ran with ([^<]*)", page) == ["torch 2 or 3, fast_path eager."]


def test_ablation_ticks_switches_that_differ_from_parent_model(cli, empty_figures):
    Path("child.py").write_text(
        "from harness_models.deaan.settings import DeaanSettings\n"
        "class Child(DeaanSettings):\n"
        "    name = 'child'\n"
        "    gate: bool = True\n"
        "    head: bool = True\n"
        "    unused: bool = False\n"
    )
    variants = {
        "Preset": {"model": "clip-mlm"},
        "Parent": {},
        "+gate": {"model": "child", "model.head": False},
        "Full": {"model": "child"},
    }
    path = write_people_suite(variants=variants, plugins="child.py", reports="ablation", seeds=0)
    fill_store(suites.plan_suite(path), lambda record: 50)
    cli("report", path)
    rows = read_report_table("ablation")
    ticks = {key: "".join(row[key] or "-" for row in rows) for key in [*rows[0]][3:-4]}
    assert {key: value for key, value in ticks.items() if "✓" in value} == {
        **dict.fromkeys(["DAIR", "RATS w/ BITC", "RATS w/ TSITC"], "-✓✓✓"),
        **{"gate": "--✓✓", "head": "---✓"},
    }
    assert "unused" not in ticks


def test_training_data_gets_size_and_fingerprint_only_where_names_are_ambiguous():
    record = suites.plan_suite(write_people_suite()).trials[0].record
    splits = [("web", 9, "a"), ("shop", 5, "b"), ("shop", 7, "c"), ("shop", 7, "d")]
    records = [
        record.copy_with(saw=[SplitProvenance(dataset=name, split="train", pairs=n, images=digest)])
        for name, n, digest in splits
    ]
    expected = ["web", "shop (5 pairs)", "shop (7 pairs, c)", "shop (7 pairs, d)", ""]
    assert summarize_training_data([*records, None]) == expected
