"""A trial id hashes exactly the inputs that determine the trial's result."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from harness.data.prepare import PreparedDataset
from support import layouts, suites
from support.processes import HARNESS


def get_trial_id(*assignments, **keys):
    path = suites.write_suite(**{"model": "deaan", "datasets": ["cuhk-pedes"]} | keys)
    return suites.plan_suite(path, *assignments).trials[0].record.trial


def test_equivalent_settings_have_same_trial_id():
    disabled_modules = ["model.dair=false", "model.bitc=false", "model.tsitc=false"]
    assert (
        get_trial_id(model="clip-mlm")
        == get_trial_id(*disabled_modules)
        == get_trial_id(*disabled_modules, "model.kappa=0.9")
    )
    assert get_trial_id("model.lambda=0") == get_trial_id("model.dair=false") != get_trial_id()
    assert (
        get_trial_id(name="other", resources={"workers": 2})
        == get_trial_id("train.zero_stage=2")
        == get_trial_id()
    )
    regions = {"datasets": ["f30k-precomp"]}
    assert get_trial_id(model="x-dim", **regions) == get_trial_id(
        "model.alpha=0", model="cdgcn", **regions
    )
    assert get_trial_id(model="vse", **regions) == get_trial_id(
        "model.fine=false", model="cdgcn", **regions
    )


def test_result_affecting_settings_change_trial_id():
    changes = "seeds=1 train.precision=bf16 train.lr=2e-5 model.kappa=0.5 model.sigma=1 augment.flip=0 model.bitc=false"
    ids = [get_trial_id()] + [get_trial_id(change) for change in changes.split()]
    assert len(set(ids)) == len(ids)


def test_parser_changes_trial_id_only_for_models_that_use_parses():
    Path("parser").mkdir()
    Path("parser/config.cfg").write_text("another pipeline")
    layouts.write_person_search("data/CUHK-PEDES", count=70)
    assert get_trial_id("data.parser=parser") != get_trial_id()
    assert get_trial_id("data.parser=parser", model="irra") == get_trial_id(model="irra")


def test_ensembles_with_same_first_seed_have_distinct_ids():
    def get_ensemble_id(seeds):
        trials = suites.plan_suite(suites.write_tiny_suite(seeds=seeds, ensemble=2)).trials
        return next(t.record.trial for t in trials if t.record.kind == "ensemble")

    assert get_ensemble_id([0, 1]) != get_ensemble_id([0, 2])


def test_trial_id_depends_on_initial_weights_content():
    for name, content in (("a", 1), ("b", 1), ("c", 2)):
        safetensors.numpy.save_file({"w": np.full(3, content)}, f"{name}.safetensors")
    for key in ("train.init_from", "model.clip_weights"):
        a, b, c = (get_trial_id(f"{key}={name}.safetensors") for name in "abc")
        assert a == b != c


MODEL_SOURCE = """
from harness.model.spec import ModelSettings, Needs, Regions

class Mine(ModelSettings):
    '''Docs.'''
    name = "mine"
    def needs(self):
        return Needs(Regions())  # a comment
    def build(self, data):
        from helper import scale
"""


@pytest.mark.slow
def test_trial_id_depends_on_code_but_not_on_comments():
    path = suites.write_suite(plugins="mine.py", model="mine", datasets="f30k-precomp")

    def get_id_for_sources(model, helper="scale = 1"):
        Path("mine.py").write_text(model)
        Path("helper.py").write_text(helper)
        result = subprocess.run([*HARNESS, "plan", path, "--json"], capture_output=True, check=True)
        return json.loads(result.stdout)[0]["trial"]

    original_id = get_id_for_sources(MODEL_SOURCE)
    reformatted_source = (
        MODEL_SOURCE.replace("a comment", "another")
        .replace("Docs", "More")
        .replace("Regions())", "\n Regions(),\n)")
    )
    assert get_id_for_sources(reformatted_source, "# why\nscale = (1)") == original_id
    assert (
        len(
            {
                original_id,
                get_id_for_sources(MODEL_SOURCE + "        return 0"),
                get_id_for_sources(MODEL_SOURCE, "scale = 2"),
            }
        )
        == 3
    )


def _edit_caption(root):
    path = root / "reid_raw.json"
    entries = json.loads(path.read_text())
    entries[0]["captions"][0] = "Something else."
    path.write_text(json.dumps(entries))


def _edit_image(root):
    """Overwrite an image under `root`, preserving its file size and modification time."""
    path = root / "imgs/cam0/1.png"
    before = path.stat()
    Image.new("RGB", (16, 48)).save(path)
    path.write_bytes(path.read_bytes().ljust(before.st_size, b"\0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize("edit", [_edit_caption, _edit_image])
def test_trial_id_changes_when_data_is_edited_but_not_when_moved(edit):
    def prepare_dataset(root):
        settings = {"train.batch_size": 4, "model.image_size": [48, 16]}
        path = suites.write_suite(
            model="irra", datasets=[{"name": "cuhk-pedes", "root": root}], settings=settings
        )
        job = suites.plan_suite(path).trials[0].job
        train = PreparedDataset(job.data, job.load_settings().needs()).splits["train"]
        return job.record.trial, (train.images.filename, train.text.tokens.filename)

    layouts.write_person_search("here")
    before = prepare_dataset("here")
    shutil.move("here", "else where")
    assert prepare_dataset("else where") == before
    edit(Path("else where"))
    after = prepare_dataset("else where")
    assert after[0] != before[0] and after[1] != before[1]


def test_package_registers_its_model_through_an_entry_point():
    Path("site/theirs-1.dist-info").mkdir(parents=True)
    Path("site/theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    Path("site/theirs-1.dist-info/entry_points.txt").write_text(
        "[harness.models]\nmine = theirs:Mine\n"
    )
    Path("site/theirs.py").write_text(MODEL_SOURCE)
    command = [
        *HARNESS,
        "plan",
        suites.write_suite(model="mine", datasets="f30k-precomp"),
        "--json",
    ]
    result = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"PYTHONPATH": "site"}
    )
    assert json.loads(result.stdout)[0]["model"] == "mine"
