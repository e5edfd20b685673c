"""Tests of the input formats, errors and warnings of `harness score`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support import layouts, suites

SCORE_COMMAND = ("score", "table", "--root", "t.csv")


def write_pairs(image_count, captions_per_image=1, columns="split", cells="test"):
    rows = [
        f"{n // captions_per_image}.png,caption {n},{cells}\n"
        for n in range(image_count * captions_per_image)
    ]
    Path("t.csv").write_text("".join([f"image,caption,{columns}\n", *rows]))
    scores = np.eye(image_count, dtype=np.float32).repeat(captions_per_image, axis=0)
    np.save("s.npy", scores)
    return scores


def test_every_file_format_gives_same_result(cli):
    scores = write_pairs(4, captions_per_image=2)
    scores[0, 1] = 2
    tensor = torch.tensor(scores)
    np.save("s.npy", scores)
    np.savez_compressed("s.npz", t2i=scores, i2t=scores.T, labels=np.arange(4))
    torch.save(tensor.clone().requires_grad_(), "s.pt")
    torch.save({"sims": tensor.half(), "epoch": 3}, "s.pth")
    save_file({"scores": tensor.bfloat16()}, "s.safetensors")
    expected = cli(*SCORE_COMMAND, "--scores", "s.npy", "--json").json
    assert expected["t2i"]["R@1"] == 87.5
    for name in ("s.npz", "s.pt", "s.pth", "s.safetensors"):
        assert cli(*SCORE_COMMAND, "--scores", name, "--json").json == expected
        Path(name).write_bytes(Path(name).read_bytes()[:60])
        assert f"Cannot read {name}" in cli(*SCORE_COMMAND, "--scores", name, status=2).err


def test_matrix_is_selected_by_shape_or_name(cli):
    scores = write_pairs(4, captions_per_image=2)
    np.savez("e.npz", texts=scores, images=np.eye(4))
    embedding_options = ("--text-embeddings", "e.npz", "--image-embeddings", "e.npz")
    assert cli(*SCORE_COMMAND, *embedding_options, "--json").json["rSum"] == 600
    np.savez("s.npz", before=-scores, after=scores)
    assert "before (8 x 4), after (8 x 4)" in cli(*SCORE_COMMAND, "--scores", "s.npz", status=2).err
    assert cli(*SCORE_COMMAND, "--scores", "s.npz:after", "--json").json["rSum"] == 600


class _TouchOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_loading_pytorch_file_executes_no_code(cli):
    write_pairs(2)
    torch.save(_TouchOnUnpickle(), "s.pt")
    assert "other than tensors" in cli(*SCORE_COMMAND, "--scores", "s.pt", status=2).err
    assert not Path("touched").exists()


def test_title_shows_protocol_and_sizes(cli):
    write_pairs(10, captions_per_image=2)
    outcome = cli(*SCORE_COMMAND, "--scores", "s.npy", "--protocol", "five-fold")
    assert (
        "five-fold protocol: 10 images, 20 captions, 10 identities" in outcome.out.splitlines()[0]
    )
    assert "chance" not in outcome.err and "square" not in outcome.err


def test_score_warns_about_square_matrix_distances_and_chance_results(cli):
    scores = write_pairs(200)
    assert "rows were taken for captions" in cli(*SCORE_COMMAND, "--scores", "s.npy").err
    np.save("s.npy", 1 - scores)
    assert "Larger must mean more alike" in cli(*SCORE_COMMAND, "--scores", "s.npy").err
    np.save("s.npy", np.random.default_rng(0).normal(size=scores.shape))
    assert "about as good as chance" in cli(*SCORE_COMMAND, "--scores", "s.npy").err


def get_error_messages(cli, dataset, root, protocol="full", model="clip-zero-shot"):
    """Return the error messages of `score` and `run` for `dataset`."""
    path = suites.write_suite(
        model=model, datasets=[{"name": dataset, "root": root, "protocol": protocol}]
    )
    score_command = ("score", dataset, "--root", root, "--protocol", protocol, "--scores", "s.npy")
    return [cli(*command, status=2).err for command in (score_command, ("run", path))]


@pytest.mark.parametrize("protocol", ["5k", "five-fold"])
def test_coco_protocols_require_all_test_images(cli, protocol):
    layouts.write_karpathy("d", "coco", count=30)
    layouts.write_precomputed_layout("p", ("train", "testall"), count=30)
    for output in (
        *get_error_messages(cli, "coco", "d", protocol),
        *get_error_messages(cli, "coco-precomp", "p", protocol, "vse"),
    ):
        assert f"has 30 images, and the {protocol} protocol needs COCO's 5,000" in output


def test_complete_coco_test_split_supports_both_protocols(cli):
    images = [{"filename": f"{n}.jpg", "split": "test", "sentences": "a"} for n in range(5000)]
    Path("dataset_coco.json").write_text(json.dumps({"images": images}))
    np.save("e.npy", np.random.default_rng(0).normal(size=(5000, 16)))
    embedding_options = ("--text-embeddings", "e.npy", "--image-embeddings", "e.npy")
    for protocol in ("5k", "five-fold"):
        outcome = cli(
            "score", "coco", "--root", ".", *embedding_options, "--protocol", protocol, "--json"
        )
        assert outcome.json["rSum"] == 600


def test_test_set_with_one_identity_is_rejected(cli):
    write_pairs(3, columns="identity,split", cells="7,test")
    assert all(
        "only one identity" in output for output in get_error_messages(cli, "table", "t.csv")
    )


def test_table_without_splits_reports_holdout_and_remedy(cli):
    write_pairs(79, captions_per_image=5, columns="note", cells="")
    output = cli(*SCORE_COMMAND, "--scores", "s.npy", status=2).err
    assert "a tenth of it was cut off for testing. Its 395 captions" in output
    assert "--set data.test_share=1" in output
    assert (
        cli(*SCORE_COMMAND, "--scores", "s.npy", "--set", "data.test_share=1", "--json").json[
            "rSum"
        ]
        == 600
    )


def test_dataset_warnings_do_not_require_image_files(cli):
    write_pairs(3)
    with Path("t.csv").open("a") as file:
        file.write("0.png,seen before,train\n")
    assert (
        "Identical images in both train and test: 1" in cli(*SCORE_COMMAND, "--scores", "s.npy").err
    )
    layouts.write_flickr8k("d")
    np.save("s.npy", np.eye(4).repeat(5, axis=0))
    output = cli("score", "flickr8k", "--root", "d", "--scores", "s.npy").err
    assert "the official release has 1,000 images" in output
