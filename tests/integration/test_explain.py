"""Tests of `query`, `explain` and `harness.load`."""

import shutil
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch.testing import assert_close

import harness
from harness.errors import InvalidInputError
from harness.evaluation.scoring import ModelScorer
from harness.explain.maps import PairMaps, reshape_to_grid
from harness.model.spec import Pixels
from harness_models.parts.attention_maps import compute_attention_map
from support import layouts, suites
from support.models import REGION_SIZES, build_small_model, run_trials

pytestmark = pytest.mark.xdist_group("explain")


@pytest.fixture(scope="module")
def trained_suite(tmp_path_factory):
    variants = {
        "DEAAN": {"model.image_size": [32, 16]},  # the files are 48 x 16
        "Baseline": {"model": "clip-mlm"},
        "CDGCN": {"model": "cdgcn-bigru", "datasets": "toy-regions"},
    }
    with chdir(tmp_path_factory.mktemp("explain")):
        path = suites.write_small_suite(variants=variants, settings=REGION_SIZES)
        run_trials(path)
    return path


@pytest.fixture
def trained(trained_suite):
    """Copy the trained store into the working directory, and return its trials."""
    shutil.copytree(trained_suite.with_name("runs"), "runs")
    return suites.plan_suite(trained_suite).trials


@pytest.fixture
def trial_ids(trained):
    return {trial.record.variant: trial.record.trial for trial in trained}


@pytest.fixture
def split(trained):
    """Return the test split of DEAAN and Baseline."""
    return trained[0].job.data.open_source().get_split("test")


@pytest.mark.slow
def test_text_query_ranking_matches_loaded_model(cli, trial_ids, split):
    trial = trial_ids["DEAAN"]
    scores = harness.load(trial[:8]).score(split.captions, split.images)
    hits = cli("query", trial, split.captions[3], "--top", 4, "--json", "--out", "q.png").json
    assert [hit["image"] for hit in hits] == [
        str(split.images[i]) for i in np.argsort(-scores[3])[:4]
    ]
    assert Image.open("q.png").width > 500


@pytest.mark.slow
def test_image_query_scores_match_loaded_model(cli, trial_ids, split):
    trial = trial_ids["DEAAN"]
    scores = harness.load(trial).score(split.captions, split.images)
    for image in (split.images[5], 5):
        hits = cli("query", trial, "--image", image, "--json", "--out", "c.png").json
        assert [hit["score"] for hit in hits] == pytest.approx(
            np.sort(scores[:, 5])[::-1][:10], abs=1e-5
        )
    assert Image.open("c.png").width > 500


@pytest.mark.slow
def test_query_writes_pdf(cli, trial_ids):
    cli("query", trial_ids["DEAAN"], "a coat", "--out", "q.pdf")
    assert Path("q.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_query_rejects_missing_image_or_trial(cli, trial_ids):
    output = cli("query", trial_ids["DEAAN"], "--image", "gone.png", status=2).err
    assert "gone.png is missing" in output
    assert "No trial" in cli("query", "tzz", "a coat", status=2).err


@pytest.mark.slow
def test_query_of_region_model_draws_text_with_dollar_signs(cli, trial_ids):
    assert "image" in cli("query", trial_ids["CDGCN"], "a $red$ coat", "--out", "r.png").out


@pytest.mark.slow
def test_gallery_is_encoded_once_per_model_and_content(cli):
    root = layouts.write_person_search("data/cuhk-pedes")
    settings = {"train.batch_size": 4, "train.epochs": 1}
    path = suites.write_suite(
        extends=str(suites.SUITES / "small.yaml"),
        datasets=["cuhk-pedes"],
        seeds=[0, 1],
        settings=settings,
    )
    cli("run", path, "--debug")
    first, second = (trial.record.trial for trial in suites.plan_suite(path).trials)

    def run_queries(trial):
        return [cli("query", trial, *q, "--json").json for q in (["a coat"], ["--image", 0])]

    before = run_queries(first)
    with (
        patch.object(
            ModelScorer, "encode_images", autospec=True, side_effect=ModelScorer.encode_images
        ) as images,
        patch.object(
            ModelScorer, "encode_texts", autospec=True, side_effect=ModelScorer.encode_texts
        ) as texts,
    ):
        assert run_queries(first) == before
    assert [call.args[1] for call in images.call_args_list] == [1]  # the queries alone
    assert [len(call.args[2]) for call in texts.call_args_list] == [1]
    assert all(a != b for a, b in zip(run_queries(second), before, strict=True))

    Image.new("RGB", (16, 48), "red").save(before[0][0]["image"])
    annotations = root / "reid_raw.json"
    annotations.write_text(annotations.read_text().replace(before[1][0]["caption"], "shoes"))
    for current, previous in zip(run_queries(first), before, strict=True):
        assert current[0]["score"] != previous[0]["score"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "against", "names"),
    [
        ("DEAAN", "Baseline", "attention captions gradcam retrievals tokens tsne"),
        ("CDGCN", None, "captions regions retrievals tsne"),
    ],
)
def test_explain_draws_figures_of_model(cli, trial_ids, variant, against, names):
    cli("explain", trial_ids[variant], *(["--against", trial_ids[against]] if against else []))
    files = sorted(Path("reports/explain", trial_ids[variant]).glob("*.png"))
    assert all(file.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for file in files)
    assert [file.stem for file in files] == names.split()
    assert all(np.asarray(Image.open(file)).std() > 5 for file in files)


@pytest.mark.slow
def test_explain_rejects_figure_that_model_lacks(cli, trial_ids):
    output = cli("explain", trial_ids["Baseline"], "--figure", "tokens", status=2).err
    assert "It has: retrievals, captions, gradcam, tsne" in output


@pytest.mark.slow
def test_gradcam_word_must_occur_in_sentence(cli, trial_ids):
    command = ["explain", trial_ids["DEAAN"], "--figure", "gradcam", "--sentence", "A red coat"]
    cli(*command, "--word", "Coat")
    assert "no word 'hat'" in cli(*command, "--word", "hat", status=2).err


@pytest.mark.slow
def test_explain_rejects_comparison_across_test_sets(cli, trial_ids):
    output = cli("explain", trial_ids["DEAAN"], "--against", trial_ids["CDGCN"], status=2).err
    assert "not tested on the same data" in output


@pytest.mark.slow
def test_retrievals_figure_shows_requested_queries_and_labels(cli, trial_ids, split):
    saved_figures = []
    command = ["explain", trial_ids["DEAAN"], "--figure", "retrievals"]
    command += ["--against", trial_ids["Baseline"], "--label", "Ours"]
    with patch.object(Figure, "savefig", lambda figure, *_, **__: saved_figures.append(figure)):
        cli(*command, "--caption", 50, "--caption", 7)
        cli(*command, "--sentence", "a red coat")
    by_index, by_sentence = dict.fromkeys(saved_figures)
    assert [subfigure.get_suptitle().split() for subfigure in by_index.subfigs] == [
        split.captions[index].split() for index in (50, 7)
    ]
    assert by_index.subfigs[0].subfigs[0].get_supxlabel().startswith("Ours: first match at rank")
    assert [part.get_supxlabel() for part in by_sentence.subfigs[0].subfigs] == ["Ours", "Baseline"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["--caption", "--against", "--word", "--label", "--image", "--top", "--sentence"]
)
def test_explain_rejects_option_that_figure_does_not_use(cli, trial_ids, option):
    value = trial_ids["Baseline"] if option == "--against" else 1
    command = ["explain", trial_ids["DEAAN"], "--figure", "tsne", option, value]
    assert option in cli(*command, status=2).err


@pytest.fixture
def saved_figures(monkeypatch):
    """Collect the figures that are saved, without rendering them."""
    figures = {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.setdefault(figure))
    return figures


def list_drawn_images(axes_list):
    return [axes.images[0].get_array() for axes in axes_list if axes.images]


def read_pixels(path):
    return np.asarray(Image.open(path).convert("RGB"))


@pytest.mark.slow
def test_retrievals_of_three_models_are_drawn_from_original_files(
    cli, trial_ids, split, saved_figures
):
    trials = [trial_ids[name] for name in ("DEAAN", "Baseline", "DEAAN")]
    command = ["explain", trials[0], "--against", trials[1], "--against", trials[2]]
    cli(*command, "--figure", "retrievals", "--caption", 3, "--top", 3)
    (figure,) = saved_figures
    for trial, panel in zip(trials, figure.subfigs[0].subfigs, strict=True):
        scores = harness.load(trial).score([split.captions[3]], split.images)[0]
        expected = [read_pixels(split.images[index]) for index in np.argsort(-scores)[:3]]
        np.testing.assert_array_equal(list_drawn_images(panel.axes), expected)


@pytest.mark.slow
def test_captions_figure_marks_matches_mismatches_and_missed_matches(
    cli, trial_ids, split, saved_figures
):
    names = ["DEAAN", "Baseline"]
    command = ["explain", trial_ids["DEAAN"], "--against", trial_ids["Baseline"]]
    cli(*command, "--figure", "captions", "--image", 5, "--top", 2)
    (figure,) = saved_figures
    is_match = split.identities[split.caption_images] == split.identities[5]
    expected = []
    for name in names:
        scores = harness.load(trial_ids[name]).score(split.captions, [split.images[5]])[:, 0]
        ranking = list(enumerate(np.argsort(-scores), 1))
        mismatch_count = sum(not is_match[index] for _, index in ranking[:2])
        missed = [(rank, index) for rank, index in ranking[2:] if is_match[index]][:mismatch_count]
        expected.append(name)
        for rank, index in ranking[:2] + missed:
            expected.append(f"{rank}. {'✓' if is_match[index] else '✗'} {split.captions[index]}")
    (page,) = figure.axes
    assert " ".join(text.get_text() for text in page.texts[:-1]) == " ".join(expected)
    np.testing.assert_array_equal(
        list_drawn_images(page.child_axes), [read_pixels(split.images[5])]
    )


@pytest.mark.slow
def test_gradcam_has_row_for_each_model_and_column_for_each_phrase(cli, trial_ids, saved_figures):
    options = ["--figure", "gradcam", "--caption", 3, "--sentence", "A red coat and blue pants"]
    options += ["--word", "blue pants", "--word", "coat"]
    cli("explain", trial_ids["DEAAN"], "--against", trial_ids["Baseline"], *options)
    cli("explain", trial_ids["Baseline"], *options)
    together, alone = (figure.axes for figure in saved_figures)
    assert [axes.get_ylabel() for axes in together[::3]] == ["DEAAN", "Baseline"]
    assert [axes.get_title().split() for axes in together[1:3]] == [["coat"], ["blue", "pants"]]
    for first, second, expected in zip(together[1:3], together[4:], alone[1:], strict=True):
        np.testing.assert_array_equal(second.images[1].get_array(), expected.images[1].get_array())
        assert (
            first.images[1].get_array().shape == (4, 2) and first.images[1].get_extent()[2] == 47.5
        )


@pytest.mark.parametrize(
    ("fit", "extent"), [("stretch", (-0.5, 99.5, 39.5, -0.5)), ("crop", (39.5, 59.5, 39.5, -0.5))]
)
def test_heatmap_covers_part_of_original_that_model_received(fit, extent):
    pair = PairMaps(np.zeros((40, 100, 3)), Pixels(32, 16, fit), [], [], {})
    grid, actual_extent = reshape_to_grid(pair, np.arange(8))
    assert (grid.shape, actual_extent) == ((4, 2), extent)


@pytest.mark.slow
def test_evaluation_trial_searches_dataset_that_it_was_tested_on(
    cli, trained_suite, trained, saved_figures
):
    other = {"name": "toy-pedes", "label": "other", "settings": {"data.seed": 1}}
    path = suites.write_suite(
        extends=str(trained_suite),
        variants={"DEAAN": {"model.image_size": [32, 16]}},
        test_on=[other],
    )
    run_trials(path)
    training, evaluation = suites.plan_suite(path).trials
    split = evaluation.job.data.open_source().get_split("test")
    scores = harness.load(training.record.trial).score(["a red coat"], split.images)[0]
    best_image = split.images[int(scores.argmax())]
    (hit,) = cli("query", evaluation.record.trial, "a red coat", "--top", 1, "--json").json
    assert hit["image"] == str(best_image)
    cli("explain", evaluation.record.trial, "--figure", "retrievals", "--sentence", "a red coat")
    (figure,) = saved_figures
    np.testing.assert_array_equal(list_drawn_images(figure.axes)[0], read_pixels(best_image))


@pytest.mark.slow
def test_directory_search_skips_and_names_broken_image(cli, trial_ids, split, saved_figures):
    Path("photos").mkdir()
    Path("photos/a.jpg").write_bytes(b"\xff\xd8\xff broken")
    command = ["query", trial_ids["DEAAN"], "a coat", "--images", "photos", "--json"]
    assert "no image in photos can be decoded" in cli(*command, status=2).err
    paths = [shutil.copy(split.images[index], f"photos/b{index}.png") for index in range(3)]
    scores = harness.load(trial_ids["DEAAN"]).score(["a coat"], paths)[0]
    for _ in ("encoded", "cached"):
        outcome = cli(*command, "--out", "q.png")
        assert "Skipped 1 image" in outcome.err and "photos/a.jpg" in outcome.err
        actual = {hit["image"]: hit["score"] for hit in outcome.json}
        assert actual == pytest.approx(dict(zip(paths, scores, strict=True)), abs=1e-5)
    drawn = list_drawn_images([*saved_figures][-1].axes)[0]
    np.testing.assert_array_equal(drawn, read_pixels(outcome.json[0]["image"]))


@pytest.mark.slow
def test_pil_image_scores_like_its_file(trial_ids, split):
    model = harness.load(trial_ids["DEAAN"])
    image = Image.open(split.images[0]).convert("RGBA")
    image.putalpha(128)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: rotated by 90 degrees
    image.save("rotated.png", exif=exif)
    paths = ["rotated.png", split.images[1]]
    actual = model.score(["a coat"], [*map(Image.open, paths)])
    np.testing.assert_array_equal(actual, model.score(["a coat"], paths))
    for images, message in ((image, "Expected a list"), ([np.zeros((4, 4, 3))], "got ndarray")):
        with pytest.raises(InvalidInputError, match=message):
            model.score(["a coat"], images)


@pytest.mark.parametrize(
    "arguments",
    [
        "plan x --reports r",
        "results --reports r",
        "run x --wait-for-nodes 2",
        "query t x --out a.txt",
    ],
)
def test_inapplicable_option_is_rejected(cli, arguments):
    argv = arguments.split()
    assert argv[-2] in cli(*argv, status=2).err


def test_explanation_maps_match_model_computation():
    built = build_small_model("deaan", {"model.lambda": 3})
    model, batch = built.model.eval(), built.build_augmenter()(*built.load_raw_batch(np.array([3])))
    layer, x, bias = model.mlm.blocks[0].attn, torch.randn(2, 5, 32), torch.randn(2, 5, 5)
    assert_close(compute_attention_map(layer, x, x, bias)[1], layer(x, attn_mask=bias[:, None]))

    with torch.no_grad():
        maps = model.explain(batch.images, batch.texts)
    mask, without_disa, with_disa = (panel.values for panel in maps["attention"])
    valid = batch.texts.valid[0]
    assert ((with_disa - without_disa) * mask)[valid].sum(1).min() > 0  # follows the parse
    assert not with_disa[:, ~valid].any()
    patches, words = (panel.values for panel in maps["tokens"])
    assert (patches.sum(), words.sum()) == (4, min(12, batch.texts.lengths[0] - 2))
    assert not (words & ~batch.texts.content[0]).any()
    cam = maps["gradcam"][0].values
    assert cam.shape == (len(words), 12) and cam.min() >= 0 and cam.max() > 0
