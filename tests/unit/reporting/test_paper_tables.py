"""A suite's `tables` and their LaTeX output."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness.data.source import DataSource
from support import layouts, suites
from support.results import fill_store, make_query_results, write_people_suite
from support.workspace import read_report_table

VARIANTS = {"base": {"model.dair": False}, "half": {"model.bitc": False}, "ours": {}}
SCORES = {"base": 40, "half": 41, "ours": 70}


def generate_report(cli, **keys):
    path = write_people_suite(variants=VARIANTS, **keys)
    fill_store(suites.plan_suite(path), lambda record: SCORES[record.variant] + record.seed)
    cli("report", path)


def read_latex(name):
    return Path("reports/suite", f"{name}.tex").read_text()


def test_default_latex_has_results_and_verdicts_in_separate_files(cli):
    generate_report(cli)
    results, verdicts = read_latex("ablation"), read_latex("ablation-verdicts")
    assert r"\caption{Ablation on toy-pedes (generated).}" in results
    assert r"\textbf{71.00}{\scriptsize$\pm$1.00}\rlap{$^{\blacktriangle}$}" in results
    assert r"\underline{42.00}{\scriptsize$\pm$1.00} &" in results
    assert "better than base" in results and "Generated data" in results
    assert "Verdict" not in results and "Verdict" in verdicts and "better" in verdicts


def test_table_uses_configured_rows_groups_labels_and_figures(cli):
    published_figures = {"toy-pedes": {"R@1": 80.14, "minp": 12}}
    rows = [
        {
            "group": "Others & co",
            "rows": [{"label": "X_1", "figures": published_figures, "cite": "x:2024"}],
        },
        {"variant": "ours", "label": "Ours 100%", "cite": ["a", "b"]},
        "base",
    ]
    spec = {"caption": "A $short$ one", "rows": rows, "metrics": ["R@1", "mINP"], "decimals": 1}
    generate_report(cli, tables={"Main": spec | {"datasets": {"toy-pedes": "Toy"}}})
    cells = [
        [row[key] for key in ("Group", "Method", "Source", "t2i R@1", "Verdict")]
        for row in read_report_table("Main")
    ]
    assert cells == [
        ["Others & co", "X_1", "published", "80.1", ""],
        ["", "Ours 100%", "measured", "71.0 ± 1.0", "better"],
        ["", "base", "measured", "41.0 ± 1.0", "baseline"],
    ]
    assert (
        read_report_table("Main")[1]["95% interval"]
        == read_report_table("ablation")[2]["95% interval"]
    )
    latex_source = read_latex("Main")
    assert r"\caption{A \$short\$ one.}\label{tab:suite:Main}" in latex_source
    assert r"\textit{Others \& co}" in latex_source and "Method & R@1 & mINP" in latex_source
    assert r"X\_1$^{\dagger}$~\cite{x:2024} & \textbf{80.1} & 12.0" in latex_source
    assert r"Ours 100\%~\cite{a,b} & \underline{71.0}" in latex_source
    assert r"$^{\dagger}$published" in latex_source and "Toy (generated)" in read_latex(
        "Main-verdicts"
    )


def test_table_accepts_custom_metric_and_baseline(cli):
    generate_report(cli, tables={"t": {"baseline": "ours", "metrics": "mAP"}})
    assert [row["Verdict"] for row in read_report_table("t")] == ["worse", "worse", "baseline"]
    assert float(read_report_table("t")[0]["Δ t2i mAP"]) < 0


def test_table_selects_rows_by_swept_value(cli):
    rows = [{"variant": "deaan", "where": {"model.kappa": kappa}} for kappa in (0.4, 0.1)]
    path = write_people_suite(vary={"model.kappa": [0.1, 0.2, 0.4]}, tables={"t": {"rows": rows}})
    fill_store(
        suites.plan_suite(path), lambda record: 100 * record.config["model.kappa"] + record.seed
    )
    cli("report", path)
    assert [(row["t2i R@1"][:2], row["Verdict"]) for row in read_report_table("t")] == [
        ("41", "chosen best"),
        ("11", "worse"),
    ]


def test_published_figures_are_omitted_for_unofficial_test_split(cli):
    generate_report(cli, tables={"t": {"rows": [{"published": "irra"}, "ours"]}})
    assert (read_report_table("t")[0]["Method"], read_report_table("t")[0]["t2i R@1"]) == (
        "IRRA",
        "",
    )
    assert "not the official test split" in read_latex("t")


def test_row_with_missing_seed_is_footnoted_and_not_marked_best(cli):
    path = write_people_suite(variants=VARIANTS)
    fill_store(
        suites.plan_suite(path),
        lambda r: None if (r.variant, r.seed) == ("ours", 2) else SCORES[r.variant],
    )
    cli("report", path)
    assert r"$^{\mathrm{a}}$only 2 of 3 seeds." in read_latex("ablation")
    assert r"\textbf{41.00}" in read_latex("ablation")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"rows": ["ourz"]}, "Did you mean ours?"),
        ({"rows": [{"published": "RaSaa"}]}, "no published method RaSaa"),
        ({"rows": [{"variant": "ours", "where": {"model.kappa": 9}}]}, "no row with model.kappa=9"),
        ({"rows": [{"variant": "ours", "cite": "a}b"}]}, "is not a citation key"),
        ({"rows": [{"variant": "ours", "lable": "x"}]}, "Did you mean label?"),
        ({"rows": [{"variant": "ours", "source": "x"}]}, "source cannot be combined with variant"),
        ({"rows": [{"figures": {"toy-pedes": {"R@1": 1}}}]}, "needs a label"),
        ({"rows": [{"label": "x", "figures": {"cuhk": {"R@1": 1}}}]}, "no dataset cuhk"),
        ({"metrics": ["R@2"]}, "no metric R@2"),
        ({"settings": ["model.dari"]}, "Did you mean model.dair?"),
        ({"baseline": "bass"}, "Did you mean base?"),
    ],
)
def test_invalid_table_is_rejected_before_training(cli, spec, message):
    output = cli("run", write_people_suite(variants=VARIANTS, tables={"t": spec}), status=2).err
    assert message in output and "suite.yaml, line" in output and not Path("runs").exists()


def test_table_does_not_overwrite_user_files(cli):
    for name in ("../x", "report"):
        cli("plan", write_people_suite(tables={name: {}}), status=2)
    Path("reports/suite").mkdir(parents=True)
    Path("reports/suite/main.tex").write_text("mine")
    assert "main.tex" in cli("run", write_people_suite(tables={"main": {}}), status=2).err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_deaan_tables_fit_two_column_page(cli, monkeypatch):
    for name in ("CUHK-PEDES", "ICFG-PEDES", "RSTPReid"):
        layouts.write_person_search(f"data/{name}", name.lower(), count=20)
    monkeypatch.setattr(DataSource, "is_official", lambda *_: True)
    random = np.random.default_rng(0)
    difficulty = random.random(2000)

    def simulate_queries(record):
        enabled_count = sum(
            record.config.get(f"model.{key}", 0) for key in ("dair", "bitc", "tsitc")
        )
        hits = difficulty + random.normal(0, 0.02, len(difficulty)) < 0.6 + 0.01 * enabled_count
        return make_query_results(hits)

    inputs = ""
    for number in (3, 4):
        path = suites.SUITES / f"papers/deaan-table{number}.yaml"
        fill_store(suites.plan_suite(path, "train.batch_size=4"), simulate_queries)
        cli("report", path, "--set", "train.batch_size=4")
        inputs += rf"\input{{reports/deaan-table{number}/table{number}.tex}}"
    assert read_report_table("table3", "reports/deaan-table3")[6]["RSTPReid: t2i R@1"] == "60.20"
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage[margin=0.8in]{geometry}"
        rf"\usepackage{{amssymb,booktabs,graphicx}}\begin{{document}}Text.{inputs}\end{{document}}"
    )
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0 and b"Overfull" not in result.stdout, result.stdout[-2000:]
