"""Identical captions, images and embeddings tie in every scoring path."""

import numpy as np
import pytest
import torch

from harness.data.prepare import PreparedSplit
from harness.data.text.captions import TokenizedCaptions
from harness.evaluation import ensemble
from harness.evaluation.features import hash_rows
from harness.evaluation.imported import make_cosine_tiles
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.scoring import ModelScorer
from harness.evaluation.settings import EvaluationSettings
from harness.evaluation.ties import find_representatives, tie_tiles
from harness.evaluation.tiles import Tiles
from harness.model.module import Model, cosine
from harness.model.spec import Vocabulary
from harness.utils.devices import CPU

DISTINCT_COUNT = 37
ITEMS = np.arange(2 * DISTINCT_COUNT)
WIDTH = 100


def make_embeddings():
    """Return embeddings in which each row occurs twice, under two identities."""
    rows = np.random.default_rng(0).standard_normal((DISTINCT_COUNT, WIDTH), np.float32)
    return np.concatenate([rows, rows])


def add_rounding_error(values):
    """Return `values` with an error that depends on the position, as in a matrix product."""
    positions = torch.arange(values.numel()).reshape(values.shape)
    return values * (1 + 1e-6 * positions.sin())


class Lookup(Model):
    """Encodes a caption by looking up its only token in `table`, and an image as its first region."""

    def __init__(self, has_exact_encoders):
        super().__init__()
        self.table = torch.from_numpy(make_embeddings())
        self.round = (lambda values: values) if has_exact_encoders else add_rounding_error

    def encode_images(self, images):
        return {"global": self.round(images[:, 0])}

    def encode_texts(self, texts):
        return {"global": self.round(self.table[texts.tokens[:, 1] - 4])}

    def score(self, texts, images):
        return add_rounding_error(cosine(texts["global"], images["global"]))

    def score_pairs(self, texts, images):
        return add_rounding_error(torch.cosine_similarity(texts["global"], images["global"]))

    rerank_pairs = score_pairs


@pytest.fixture(params=["equal inputs", "equal features"])
def lookup(request):
    """Return a scorer and a split. With "equal features", distinct inputs encode identically."""
    has_equal_inputs = request.param == "equal inputs"
    words = ITEMS % DISTINCT_COUNT if has_equal_inputs else ITEMS
    ignored_region = np.broadcast_to(words[:, None], (len(ITEMS), WIDTH))
    images = np.stack([make_embeddings(), ignored_region], axis=1, dtype=np.float32)
    vocabulary = Vocabulary([str(number) for number in range(4 + len(ITEMS))], 0, 1, 2, 3)
    tokens = np.stack([0 * words, 4 + words, 0 * words + 1], axis=1)
    text = TokenizedCaptions(vocabulary.pieces, tokens, tokens, np.full(len(ITEMS), 3), 0)
    model_scorer = ModelScorer(Lookup(not has_equal_inputs), vocabulary, CPU, block_size=16)
    return model_scorer, PreparedSplit(images, ITEMS, ITEMS, ITEMS, text, None)


def assert_every_match_ties_with_its_duplicate(scorer):
    queries = evaluate_scorer(scorer, ITEMS, ITEMS).queries
    assert set(queries["t2i.rank"]) == set(queries["i2t.rank"]) == {2}


@pytest.mark.parametrize("tile_side", [7, 1024])
def test_identical_imported_embeddings_tie(monkeypatch, tile_side):
    monkeypatch.setattr("harness.evaluation.tiles._MAX_TILE_SIZE", tile_side)
    embeddings = make_embeddings()
    tiles = make_cosine_tiles(embeddings, embeddings, ITEMS, ITEMS)
    assert_every_match_ties_with_its_duplicate(lambda *_: tiles)


@pytest.mark.parametrize("in_tiles", [False, True], ids=["whole", "tiles"])
@pytest.mark.parametrize(
    ("member_count", "settings"),
    [
        (1, {}),
        (2, {}),
        (1, {"rerank": 6}),
        (1, {"normalization": "nnn"}),
        (2, {"normalization": "querybank"}),
    ],
    ids=str,
)
def test_identical_items_of_a_model_tie(monkeypatch, lookup, in_tiles, member_count, settings):
    scoring, split = lookup
    if in_tiles:
        monkeypatch.setattr("harness.evaluation.tiles.MAX_IN_MEMORY_SCORES", 0)
        monkeypatch.setattr("harness.evaluation.tiles._MAX_TILE_SIZE", 7)
    scorer = ensemble.EnsembleScorer(
        [scoring] * member_count, EvaluationSettings(**settings), split
    )
    assert_every_match_ties_with_its_duplicate(scorer.make_scorer(split))
    assert_every_match_ties_with_its_duplicate(scoring.make_scorer(split))


def test_identical_items_tie_after_scoring_in_fp16(monkeypatch, lookup):
    scoring, split = lookup
    monkeypatch.setattr(ModelScorer, "score_captions", None)
    assert_every_match_ties_with_its_duplicate(scoring.make_scorer(split, in_fp16=True))


@pytest.mark.parametrize("distinct_count", [1, 5, 40, 10**6])
def test_tied_tiles_contain_representative_scores_in_bounded_groups(distinct_count):
    random = np.random.default_rng(0)
    scores = random.standard_normal((60, 45), np.float32)
    rows, columns = (find_representatives(random.integers(0, distinct_count, n)) for n in (60, 45))
    tiles = tie_tiles(Tiles.from_matrix(scores, 8), rows, columns)
    assembled = np.full_like(scores, np.nan)
    for items, strip in tiles.iter_strips():
        assembled[items] = strip[:, tiles.column_positions]
    np.testing.assert_array_equal(assembled, scores[np.ix_(rows, columns)])
    assert max(map(len, tiles.rows + tiles.columns)) <= 16


def test_row_hash_ignores_zero_padding_and_distinguishes_other_rows():
    rows = torch.tensor([[1.0, 0, 2], [1, -0.0, 2], [2, 0, 1], [-1, 0, -2], [1, 0, 2.000001]])
    hashes = hash_rows({"words": rows})
    assert torch.equal(hashes, hash_rows({"words": torch.nn.functional.pad(rows, (0, 70))}))
    assert find_representatives(map(tuple, hashes.tolist())).tolist() == [0, 0, 2, 3, 4]
