"""`harness export --format` writes what open_clip and transformers load with the same scores."""

import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import harness
from harness.model.module import cosine
from harness.store.store import Store
from harness.train.execute import execute_job
from harness_models.parts import backbones
from support import hub, suites
from support.dual_encoders import CAPTIONS, plan_backbone_job, save_dual_encoder, write_images
from support.models import plan_model_job, run_trials

LIBRARIES = ("open_clip", "transformers")
LORA = {"model.lora_rank": 2, "model.lora_targets": ["query", "value", "output", "mlp"]}


def run_job(job):
    Store("runs").create()
    list(execute_job(job, Store("runs")))
    return job.record.trial


@torch.no_grad()
def export_and_compare(cli, trial, library):
    """Export `trial`, run the code in the export's README, and return the command's output."""
    output = cli("export", trial, "--out", library, "--format", library).out
    paths = write_images((64, 80), (70, 64))
    code = re.search(r"```python\n(.*)```", Path(library, "README.md").read_text(), re.S)[1]
    variables = {"captions": CAPTIONS, "images": [Image.open(path) for path in paths]}
    exec(re.sub(r"(?m)^(captions|images) = .*", "", code), variables)
    model = harness.load(trial)
    expected = cosine(model.encode_texts(CAPTIONS)["global"], model.encode_images(paths)["global"])
    is_compared = [True, "one pixel off" not in output]
    assert_close(variables["scores"][:, is_compared], expected[:, is_compared], rtol=0, atol=1e-4)
    return output


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@pytest.mark.parametrize("image_size", [None, [48, 32]], ids=["square", "rectangle"])
def test_lora_trial_is_exported_for_both_libraries(cli, kind, image_size):
    settings = LORA | {"model.image_size": image_size}
    trial = run_job(plan_backbone_job(save_dual_encoder(kind), **settings))
    outputs = {library: export_and_compare(cli, trial, library) for library in LIBRARIES}
    for library in LIBRARIES:
        assert not any(str(Path.cwd()) in file.read_text() for file in Path(library).glob("*.json"))
    assert ("interpolate_pos_encoding" in outputs["transformers"]) == bool(image_size)
    assert ("one pixel off" in outputs["open_clip"]) == (kind == "clip" and not image_size)


def test_exports_load_again_as_backbones(cli):
    trial = run_job(plan_backbone_job(save_dual_encoder("siglip"), **LORA))
    paths = write_images((40, 20))
    expected = harness.load(trial).score(CAPTIONS, paths)
    for library in LIBRARIES:
        cli("export", trial, "--out", library, "--format", library)
        reloaded = run_job(plan_backbone_job(library, "clip-zero-shot"))
        assert_close(harness.load(reloaded).score(CAPTIONS, paths), expected, rtol=0, atol=1e-5)


def test_generic_dual_encoder_is_exported_for_transformers_only(cli):
    trial = run_job(plan_backbone_job(save_dual_encoder("vision-text-dual-encoder"), **LORA))
    export_and_compare(cli, trial, "transformers")
    error = cli("export", trial, "--out", "x", "--format", "open_clip", status=2).err
    assert "Use --format transformers" in error


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["siglip", "bert", "coca", "resnet"])
def test_open_clip_backbone_is_exported_where_the_format_holds_it(cli, kind, monkeypatch, tmp_path):
    hub.use_cache(monkeypatch, tmp_path / "hub")
    monkeypatch.setattr(
        "harness.data.text.captions.TokenizedCaptions.compute_unknown_fraction", lambda *_: 0
    )
    backbones.get_backbone.cache_clear()
    trial = run_job(plan_backbone_job(hub.publish(kind)[0], "clip-zero-shot"))
    export_and_compare(cli, trial, "open_clip")
    if kind == "siglip":
        export_and_compare(cli, trial, "transformers")
    else:
        error = cli("export", trial, "--out", "x", "--format", "transformers", status=2).err
        assert "Use --format open_clip" in error
    backbones.get_backbone.cache_clear()


@pytest.mark.slow
def test_second_score_is_reported_as_lost_and_compact_vocabulary_is_expanded(cli):
    trial = run_job(plan_model_job("rde", {"train.steps_per_epoch": 1})[0])
    for library in LIBRARIES:
        output = " ".join(export_and_compare(cli, trial, library).split())
        assert "Lost features: selected" in output and "image_selection" in output


CHANGED_TOWER = """
from harness_models.baselines.clip import FineTuned
from harness_models.baselines.clip_settings import FineTunedSettings


class ShiftedSettings(FineTunedSettings):
    name = "shifted"

    def build(self, data):
        return Shifted(self, data)


class Shifted(FineTuned):
    def encode_images(self, images):
        return {"global": self.image(images).pooled + 1}
"""


def test_model_that_the_format_cannot_hold_is_refused(cli):
    plan_backbone_job(save_dual_encoder("clip"), **{"train.epochs": 0})
    Path("shifted.py").write_text(CHANGED_TOWER)
    shifted_suite = suites.write_suite(
        "shifted.yaml", extends="suite.yaml", plugins=["shifted.py"], model="shifted"
    )
    (shifted,) = run_trials(shifted_suite)
    (regions,) = run_trials(suites.write_tiny_suite(settings={"train.epochs": 0}))
    recurrent = run_job(plan_model_job("deaan-bilstm", {"train.epochs": 0, "model.dair": False})[0])
    for arguments, message in (
        ([shifted.trial, "--plugin", "shifted.py"], "scores differ"),
        ([regions.trial, "--plugin", suites.TINY], "reads region features"),
        ([recurrent], "replaces one with another encoder"),
    ):
        error = cli("export", *arguments, "--out", "x", "--format", "open_clip", status=2).err
        assert message in " ".join(error.split()) and not Path("x").exists()
