"""The notes, math and labels of LaTeX tables."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from harness.analysis.rows import MATCH_NOTES
from harness.data.source import DataSource
from harness.fingerprint.matching import MatchKind
from harness.reporting.render.formats import escape_markdown
from harness.reporting.render.latex import escape_latex
from support import layouts, suites
from support.results import fill_store, make_query_results, save_finished_result, write_people_suite
from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")

VARIANTS = {"base": {"model.dair": False}, "ours": {}}
MATH_TABLE = {
    "caption": r"Effect of $\tau$ at \$5 & 10%",
    "rows": [
        {"group": "With $λ_1$", "rows": [{"variant": "base", "label": r"$\tau=0$ a_b"}]},
        {"variant": "ours", "label": "$|x| < y^2$"},
    ],
    "settings": {"model.dair": r"$\mathcal{L}_{dep}$"},
}


def generate_report(cli, name="suite.yaml", notes=(), **keys):
    path = write_people_suite(name, variants=VARIANTS, **keys)
    plan = suites.plan_suite(path)
    plan.store.create()
    for record in (trial.record for trial in plan.trials):
        is_ours = record.variant == "ours"
        queries = make_query_results(40 + 30 * is_ours + record.seed)
        row_notes = [*notes] if is_ours else []
        save_finished_result(
            plan.store, record, queries, notes=row_notes, loading_notes=row_notes[:1]
        )
    cli("report", path)


def read_file(name, suite="suite"):
    return Path("reports", suite, name).read_text()


def test_notes_for_authors_stay_in_report_and_out_of_latex(cli):
    author_notes = ["own loader", "starting weights: image", MATCH_NOTES[MatchKind.ACCEPTED]]
    generate_report(cli, notes=[*author_notes, "no GloVe vectors"], tables={"t": {}})
    for name in ("t.tex", "ablation.tex"):
        latex = read_file(name)
        assert r"$^{\mathrm{a}}$no GloVe vectors." in latex and "Generated data" in latex
        assert not re.search("own loader|starting weights|accepted|harness", latex)
    assert read_report_table("t")[1]["Notes"].startswith("own loader; starting weights; accepted")


def test_report_warnings_are_not_repeated_under_latex_tables(cli):
    path = write_people_suite(variants=VARIANTS, tables={"t": {"rows": ["base"]}})
    fill_store(suites.plan_suite(path), lambda record: 50 if record.variant == "base" else None)
    cli("report", path)
    assert "Incomplete" in read_file("report.tex") and "Incomplete" not in read_file("t.tex")


def test_notes_false_keeps_only_conventional_signs_in_latex(cli):
    generate_report(cli, notes=["x", "no GloVe vectors"], tables={"t": {"notes": False}})
    assert r"\rlap{$^{\blacktriangle}$}" in read_file("t.tex")
    for name in ("t.tex", "t-verdicts.tex"):
        assert read_file(name).split(r"\end{tabular}}")[1].split() in (
            [r"\end{table}"],
            [r"\end{table*}"],
        )
        assert r"\mathrm" not in read_file(name)
    assert "GloVe" in read_report_table("t")[1]["Notes"]


def test_formulas_are_math_only_in_table_that_enables_it(cli):
    generate_report(cli, tables={"on": MATH_TABLE | {"math": True}, "off": MATH_TABLE})
    latex = read_file("on.tex")
    assert r"\caption{Effect of $\tau$ at \$5 \& 10\%.}" in latex
    assert r"\textit{With ${\lambda}_1$}" in latex and r"& $\mathcal{L}_{dep}$ &" in latex
    assert "\n$|x| < y^2$ &" in latex and r"better than $\tau=0$ a\_b" in latex
    assert r"$\tau=0$ a\_b &" in read_file("on-verdicts.tex")
    assert r"\$\textbackslash{}tau=0\$ a\_b &" in read_file("off.tex")
    assert r"$`\vert x\vert  < y^2`$" in read_file("README.md")
    page = read_file("index.html")
    assert page.count('<img alt="$|x| &lt; y^2$"') == page.count(">$|x| &lt; y^2$</td>") == 1
    assert read_report_table("on")[1]["Method"] == "$|x| < y^2$"


@pytest.mark.parametrize(
    ("label", "problem"),
    [("$5", r"Write \$"), ("$x_{1$", "unbalanced"), ("$}{$", "unbalanced"), ("$5%$", "% in")],
)
def test_malformed_formula_is_rejected_before_training(cli, label, problem):
    table = {"math": True, "rows": [{"variant": "ours", "label": label}]}
    output = cli("run", write_people_suite(variants=VARIANTS, tables={"t": table}), status=2).err
    assert problem in output and "suite.yaml, line" in output


@given(st.text("$\\{}%&#`<b>|*_ x", max_size=14))
def test_text_with_math_cannot_break_out_of_its_cell(text):
    latex = re.sub(r"\\.", "", escape_latex(text, has_math=True))
    assert not re.search("[%&#]", latex)
    assert latex.count("$") % 2 == 0 and latex.count("{") == latex.count("}")
    page = MarkdownIt("commonmark").renderInline(escape_markdown(text, has_math=True))
    assert set(re.findall(r"<(\w+)", page)) <= {"code"}


def test_labels_are_unique_across_suites_and_overrides(cli):
    for name in ("a b", "a,b", "a-b"):
        generate_report(cli, f"{name}.yaml")
    cli("report", "a-b.yaml", "--set", "seeds=0")
    labels = [
        re.search(r"\\label\{(.*)\}", path.read_text())[1]
        for path in Path("reports").glob("*/ablation.tex")
    ]
    assert len(set(labels)) == 4 and "tab:a-b:ablation" in labels
    assert all(re.fullmatch(r"[\w:+=-]+", label) for label in labels)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_paper_with_math_tables_of_two_suites_compiles_with_resolved_references(cli):
    generate_report(cli, "one.yaml", tables={"t": MATH_TABLE | {"math": True}})
    generate_report(cli, "two_b.yaml", tables={"t": MATH_TABLE | {"notes": False}})
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{amssymb,booktabs,graphicx}\begin{document}"
        r"\ref{tab:one:t} \ref{tab:two_b:t}\input{reports/one/t.tex}\input{reports/two_b/t.tex}"
        r"\end{document}"
    )
    for _ in range(2):
        command = ["pdflatex", "-halt-on-error", "paper.tex"]
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        assert result.returncode == 0, result.stdout[-2000:]
    assert not re.search(b"multiply|undefined", result.stdout)


def test_transfer_table_names_training_data_and_explains_empty_published_row(cli, monkeypatch):
    for name in ("CUHK-PEDES", "RSTPReid"):
        layouts.write_person_search(f"data/{name}", name.lower(), count=20)
    monkeypatch.setattr(DataSource, "is_official", lambda *_: True)
    rows = [{"published": "IRRA"}, {"published": "RaSa"}, "deaan"]
    path = suites.write_suite(
        model="deaan",
        datasets="cuhk-pedes",
        test_on="rstpreid",
        tables={"t": {"caption": "Results", "datasets": {"rstpreid": "RSTP"}, "rows": rows}},
    )
    fill_store(suites.plan_suite(path), lambda record: 75)
    output = " ".join(cli("report", path).out.split())
    assert [row["t2i R@1"] for row in read_report_table("t")] == ["53.25", "", "75.00"]
    for text in (output, read_file("t.tex"), read_file("index.html")):
        assert "measured rows were trained on cuhk-pedes and tested on rstpreid" in text
        assert "the published figures of IRRA are for training on cuhk-pedes" in text
        assert "no published figures of RaSa are available for training on cuhk-pedes" in text
