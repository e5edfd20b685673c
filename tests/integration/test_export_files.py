"""`harness export` copies what the model needs, and no dataset file or unrelated file."""

import shutil
from pathlib import Path

import pytest

import harness
from harness.inference.export_files import FileSelector
from harness.registry import Registry
from harness.store.record import Record, Target
from harness.store.store import Store
from harness.train.execute import execute_job
from support.models import plan_model_job
from support.workspace import write_pairs_table

pytestmark = pytest.mark.usefixtures("empty_figures")


def write_file(path, text="private"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def list_files(directory):
    paths = Path(directory).rglob("*")
    return {path.relative_to(directory).as_posix() for path in paths if path.is_file()}


def train_on_table(workspace, settings, dataset=None):
    workspace.use_pixel_input()
    path = workspace.write_suite(
        datasets=[dataset or write_pairs_table("people")], settings=settings
    )
    workspace.run(path)
    return workspace.get_trial_ids(path)[0]


def test_export_copies_no_dataset_file_and_lists_every_file(workspace):
    dataset = write_pairs_table("people")
    write_file("people/salaries.txt")
    trial = train_on_table(workspace, {"data.images": "./people"}, dataset)
    output = workspace("export", trial, "--out", "model").out
    assert not Path("model/files").exists()
    assert all(f"  {name} (" in output for name in list_files("model"))
    assert "data.images is not needed" in output
    model = harness.load("model", plugins=["model/source/mine.py"])
    assert model.score(["a red coat"], ["people/3.png"]).shape == (1, 1)


@pytest.mark.parametrize("is_dataset_deleted", [False, True])
def test_export_omits_dataset_files_read_by_model_code(workspace, is_dataset_deleted):
    dataset = write_pairs_table("suites/people")
    shutil.copy("suites/people/train3.png", "suites/example.png")
    write_file("suites/scale.txt", "5")
    workspace.insert("imports", "from pathlib import Path")
    names = ("people/pairs.csv", "example.png", "scale.txt")
    workspace.insert(
        "build", *(f"(Path(__file__).parent / {name!r}).read_bytes()" for name in names)
    )
    trial = train_on_table(workspace, {}, dataset)
    if is_dataset_deleted:
        shutil.rmtree("suites/people")
    output = workspace("export", trial, "--out", "model").out
    assert list_files("model/source") == {"mine.py", "scale.txt"}
    assert output.count("part of the dataset") == 2


def test_export_copies_only_directories_that_the_model_declares_as_inputs(workspace):
    workspace.insert(
        "imports", "from typing import Annotated", "from harness.settings import MayBeFile"
    )
    workspace.insert(
        "settings",
        "prompts: Annotated[str, MayBeFile] = ''",
        "scratch: str = ''",
        "table: str = ''",
    )
    dataset = write_pairs_table("people")
    for name in ("prompts/colors/red.txt", "prompts/.git/config", "scratch/diary.txt"):
        write_file(name, name)
    shutil.copy("people/pairs.csv", "prompts/copy.csv")
    shutil.copy("people/test12.png", "prompts/copy.png")
    paths = {"prompts": "prompts", "scratch": "scratch", "table": "people/pairs.csv"}
    settings = {f"model.{name}": str(Path(path).absolute()) for name, path in paths.items()}
    trial = train_on_table(workspace, settings, dataset)
    assert "--plugin" in workspace("export", trial, "--out", "model", status=2).err
    assert not Path("model").exists()
    output = workspace("export", trial, "--out", "model", "--plugin", workspace.plugin).out
    assert list_files("model/files") == {"model.prompts/prompts/colors/red.txt"}
    assert "model.scratch is not marked MayBeFile" in output


def test_export_copies_only_the_model_files_of_a_hugging_face_directory(cli):
    from transformers import BertConfig, BertTokenizer

    words = "[PAD] [UNK] [CLS] [SEP] [MASK]".split() + [
        f"{prefix}{letter}" for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz.,"
    ]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("bert")
    BertConfig().save_pretrained("bert")
    expected = list_files("bert")
    for name in ("bert/train.json", "bert/logs/config.json", "bert/.env"):
        write_file(name)
    job, _ = plan_model_job("vse", {"model.bert": "./bert", "train.steps_per_epoch": 1})
    list(execute_job(job, Store("runs")))
    cli("export", job.record.trial, "--out", "model")
    assert list_files("model/files/model.bert/bert") == expected
    shutil.rmtree("bert")
    assert len(harness.load("model").encode_texts(["a coat"])["global"]) == 1


def test_export_copies_only_the_pipeline_files_of_a_parser_directory():
    import spacy

    pipeline = spacy.blank("en")
    pipeline.add_pipe("parser").add_label("dep")
    pipeline.add_pipe("attribute_ruler")
    pipeline.initialize()
    directory = Path("pipeline").absolute()
    pipeline.to_disk(directory)
    expected = list_files(directory)
    write_file(directory / "corpus/train.spacy")
    target = Target(name="table", root=str(Path("people").absolute()), origin="real")
    record = Record(trial="t", variant="v", model="deaan", dataset="table", target=target)
    selector = FileSelector(record, Store("runs"), Registry())
    selected = selector.select_setting_files("data.parser", directory, needs_weights=False)
    assert {file.relative_to(directory).as_posix() for file in selected} == expected
