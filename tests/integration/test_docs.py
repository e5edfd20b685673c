"""Tests that run the manual's examples, in page order, in a `harness init` directory."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from ruamel.yaml import YAML

from harness.cli import app
from harness.registry import Registry
from support import coco, layouts, suites

PAGES = [suites.REPOSITORY / "README.md", *sorted((suites.REPOSITORY / "docs").glob("*.md"))]


def parse_arguments(arguments):
    """Parse CLI `arguments`, and raise an error if an option is unknown."""
    typer.main.get_command(app).commands[arguments[0]].make_context(arguments[0], arguments[1:])


@pytest.fixture
def project(cli):
    cli("init", ".")
    yaml, small = YAML(typ="safe"), Path("suites/small.yaml")
    reduced_suite = yaml.load(small) | {"seeds": [0]}
    reduced_suite["settings"] |= suites.SMALL_SPLIT_SIZES
    reduced_suite["settings"]["train"]["epochs"] = 1
    yaml.dump(reduced_suite, small)

    (
        layouts.write_person_search("data/CUHK-PEDES", count=20),
        layouts.write_flickr8k("data/flickr8k", count=30),
    )
    layouts.write_custom_people("data/shop", count=40)
    for path in ("person.jpg", "data/mine/people/17.jpg", "data/sidecars/test/a.jpg"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 48)).save(path)
    Path("data/sidecars/test/a.txt").write_text("A person.\n")
    for name, shape in (("scores", (80, 40)), ("texts", (80, 3)), ("images", (40, 3))):
        np.save(name, np.random.default_rng(0).normal(size=shape))


def write_reviewers_files():
    noise = Path("suites/noise.yaml")
    noise.write_text(noise.read_text().replace("train.epochs: 8", "train.epochs: 1"))
    rng = np.random.default_rng(0)
    Path("noiseindex").mkdir()
    np.save("noiseindex/CUHK-PEDES_0.2.npy", rng.permutation(80))
    for name, ids in zip(("texts", "images"), coco.write_annotations("data/coco"), strict=True):
        np.save(f"coco-{name}.npy", rng.normal(size=(len(ids), 8)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_manual_examples_run(cli, project, page):
    def substitute_trial_ids(text):
        if "TRIAL" not in text:
            return text
        ids = {trial["variant"]: trial["trial"] for trial in cli("results", "--json").json}
        return text.replace("TRIAL", ids["DEAAN"]).replace("OTHER", ids["Baseline"])

    if page.name == "reviewers.md":
        write_reviewers_files()
    if page.name == "python.md":  # a local directory takes precedence over the hub's model
        from support.dual_encoders import save_dual_encoder

        save_dual_encoder("clip", "sentence-transformers/clip-ViT-B-32")
    for language, text in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        if file_match := re.match(r"# file: (\S+)", text):
            Path(file_match[1]).write_text(text)
            if language == "yaml":
                cli("plan", file_match[1])
        elif language == "csv":
            Path("data/mine/pairs.csv").write_text(text)
        elif language == "latex":
            check_paper(text)
        elif language == "python":
            exec(substitute_trial_ids(text), {})
        elif language != "text":  # text blocks are command output
            assert language == "sh"
            for arguments in (
                shlex.split(line, comments=True) for line in substitute_trial_ids(text).splitlines()
            ):
                if arguments[0] == "make":
                    subprocess.run([*arguments, "--dry-run"], cwd=suites.REPOSITORY, check=True)
                elif arguments[0] == "harness":
                    run_example(cli, arguments[1:])


@pytest.mark.slow
def test_plugins_of_released_manual_still_train(cli, project):
    shutil.copytree(suites.REPOSITORY / "tests/fixtures/manual-0.2.0", "suites", dirs_exist_ok=True)
    cli("run", "suites/pooled.yaml", "--debug", "--only", "Mean")
    cli("run", "suites/aligned.yaml", "--debug", "--only", "Aligned")
    states = {trial["model"]: trial["state"] for trial in cli("results", "--json").json}
    assert states == {"pooled": "done", "aligned": "done"}


def check_paper(text):
    table = Path(re.search(r"\\input{(.*)}", text)[1]).read_text()
    assert re.search(r"^Ours.*\d\d\.\d\d", table, re.MULTILINE)
    if shutil.which("pdflatex"):
        Path("paper.tex").write_text(text)
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)


def run_example(cli, arguments):
    if arguments[0] in ("node", "doctor") or (arguments[0] == "run" and "papers" in arguments[1]):
        parse_arguments(arguments)  # the cluster, doctor and paper suite tests run these
    elif arguments[0] == "submit":
        cli(*arguments, "--dry-run")
    elif arguments[:2] == ["data", "features"]:
        cli(*arguments, "--size", 32)
    else:
        cli(*arguments, *(["--debug"] if arguments[0] == "run" else []))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    text = page.read_text()
    links = [
        page.parent / link for link in re.findall(r"(?<!\w)\[[^]\n]+\]\((?!http)([^)#]+)", text)
    ]
    files = re.findall(r"`((?:harness|models|tests|cluster)/[\w/.-]+)`", text)
    assert [
        path
        for path in [*links, *(suites.REPOSITORY / file for file in files)]
        if not path.exists()
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_section_links_match_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
        assert anchor in anchors, file


def test_init_keeps_existing_files(cli):
    cli("init", "mine")
    Path("mine/suites/small.yaml").write_text("edited")
    assert (
        "Kept your" in cli("init", "mine").out
        and Path("mine/suites/small.yaml").read_text() == "edited"
    )


def test_list_shows_models_datasets_and_suites(cli):
    output = cli("list").out
    assert all(
        name in output
        for name in ("deaan-ran", "x-dim", "coco-precomp", "suites/papers/cdgcn-table9.yaml")
    )


def test_show_prints_defaults_of_model_and_preset(cli):
    assert (
        "model.lambda: 0.3" in cli("show", "deaan").out
        and "model.dair: false" in cli("show", "clip-mlm").out
    )


def test_show_accepts_every_registered_name(cli):
    for name in Registry().models.list_names() + Registry().datasets.list_names():
        assert cli("show", name).out.startswith(f"{name}: ")


def test_show_suggests_name_for_typo(cli):
    assert "Did you mean rstpreid?" in cli("show", "rstpried", status=2).err


def test_version_option_prints_version(cli):
    assert cli("--version").out.startswith("harness 0.")
