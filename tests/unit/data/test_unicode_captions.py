"""Captions in Unicode NFD are the same data as those in NFC."""

import csv
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.data.adapters.grid import MANIFEST, GridFeatures
from harness.data.adapters.precomp import F30kPrecomp
from harness.data.adapters.table import TableDataset
from harness.data.source import DataSource
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.utils.hashing import compute_digest
from support.models import plan_model_job

CAPTIONS = [
    "un café près de l'hôtel",
    "áo dài màu đỏ",
    "빨간 외투",
    "a \ufb01ne 2\u00b2 coat",
    "naïve",
]


def write_table(root, captions):
    with (root / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [("0.png", caption, "test") for caption in captions]
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    return TableDataset()


def write_precomputed(root, captions):
    (root / "test_caps.txt").write_text("\n".join(captions), "utf-8")
    return F30kPrecomp()


def write_grid_features(root, captions):
    """Write a manifest for `GridFeatures`, which builds a `Split` directly, as a plug-in may."""
    split = {"pictures": ["0.png"], "identities": [0], "identity_names": None}
    split |= {"captions": captions, "caption_images": [0] * len(captions)}
    manifest = {"dataset": "table", "backbone": "", "size": 1, "splits": {"test": split}}
    (root / MANIFEST).write_text(json.dumps(manifest))
    return GridFeatures()


@pytest.mark.parametrize("write_dataset", [write_table, write_precomputed, write_grid_features])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_both_forms_have_the_fingerprint_of_the_nfc_captions(form, write_dataset):
    dataset = write_dataset(Path.cwd(), [unicodedata.normalize(form, text) for text in CAPTIONS])
    source = DataSource(dataset, Path.cwd())
    assert source.get_split("test").captions == CAPTIONS
    assert source.get_annotation_digest("test") == compute_digest(CAPTIONS, [0] * 5, [0])


def test_query_has_the_same_tokens_in_both_forms():
    job, _ = plan_model_job("cdgcn-bigru", {"train.epochs": 0})
    list(execute_job(job, Store("runs")))
    model = harness.load(job.record.trial)
    queries = [*CAPTIONS, "caf\u00c3\u00a9"]  # mojibake, which cleaning repairs only in NFC
    expected = model.make_reader(queries).text
    actual = model.make_reader([unicodedata.normalize("NFD", query) for query in queries]).text
    assert actual.pieces == expected.pieces
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
