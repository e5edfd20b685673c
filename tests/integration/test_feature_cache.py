import pytest

from harness.evaluation.ensemble import FeatureCache
from harness.evaluation.scoring import ModelScorer
from support.suites import write_tiny_suite

pytestmark = pytest.mark.usefixtures("empty_figures")


def test_sweep_over_test_settings_encodes_each_split_once(cli, monkeypatch):
    path = write_tiny_suite(
        seeds=[0, 1],
        settings={"test.normalization": "nnn", "test.nnn_neighbours": 4},
        vary={"test.nnn_weight": [0.25, 0.5, 1]},
    )
    encoded_splits = []
    encode = ModelScorer.encode_image_groups

    def record_split(scorer, split, *arguments):
        encoded_splits.append(split.name)
        return encode(scorer, split, *arguments)

    def run_suite(store):
        cli("run", path, "--debug", "--store", store)
        return [trial["metrics"] for trial in cli("results", path, "--json", "--store", store).json]

    monkeypatch.setattr(ModelScorer, "encode_image_groups", record_split)
    metrics = run_suite("cached")
    assert sorted(encoded_splits) == sorted(2 * ["test", "train", "val"])
    monkeypatch.setattr(FeatureCache, "get_or_encode", lambda _, name, encode: encode())
    assert metrics == run_suite("uncached")
