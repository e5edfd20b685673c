"""A cross-encoder's second stage with pairs grouped by image, against transformers' pair by pair."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import BlipTextModel

from harness.evaluation.features import (
    CaptionBlock,
    CaptionGroups,
    ImageGroups,
    score_indexed_pairs,
)
from harness.evaluation.reranking import score_candidates
from harness.evaluation.scoring import ModelScorer
from harness.model.module import Features, Texts
from harness.model.spec import DataInfo, Vocabulary
from harness.utils import devices
from harness_models.cross_encoder.captions import get_valid_mask
from harness_models.cross_encoder.layouts import convert_names
from harness_models.cross_encoder.network import CrossEncoder
from harness_models.cross_encoder.settings import BlipSettings

from .timing import Timing

_VOCABULARY = Vocabulary([str(index) for index in range(1000)], 0, 1, 2, 3)
_CAPTION_COUNT = 128  # the fewest that an image has on average, at test.rerank: 128
_BATCH_SIZE = 32
_CASES: dict[str, tuple[dict[str, Any], range]] = {
    "BLIP": ({"fusion": "all", "context_length": 35}, range(9, 20)),
    "RaSa": ({"fusion": "upper", "context_length": 64}, range(15, 41)),
}
"""The settings, and the range of caption lengths: of scenes for BLIP, and of people for RaSa."""


def benchmark_reranking() -> Iterator[Timing]:
    """Time one image of 384 x 384 with its captions, at the papers' sizes and in CPU seconds.

    The grouped time includes encoding the image again. The others start from its stored tokens.
    """
    for name, (settings, lengths) in _CASES.items():
        torch.manual_seed(0)
        model = CrossEncoder(
            BlipSettings(pretrained=False, image_size=(384, 384), add_cosine=False, **settings),
            DataInfo(_VOCABULARY, [1]),
        )
        yield from _compare_methods(name, model.eval(), lengths)


@torch.no_grad()
def _compare_methods(name: str, model: CrossEncoder, length_range: range) -> Iterator[Timing]:
    scorer = ModelScorer(model, _VOCABULARY, devices.CPU)
    lengths = torch.randint(length_range.start, length_range.stop, [_CAPTION_COUNT])
    tokens = torch.randint(len(_VOCABULARY), [_CAPTION_COUNT, int(lengths.max())])
    captions, images = np.arange(_CAPTION_COUNT), np.zeros(_CAPTION_COUNT, int)
    blocks = [CaptionBlock(captions, model.encode_texts(Texts(tokens, lengths)))]
    stored_image = np.random.default_rng(0).integers(256, size=(1, 384, 384, 3), dtype=np.uint8)
    image = scorer.encode_rerank_block(stored_image)

    def score_grouped() -> np.ndarray:
        groups = CaptionGroups([blocks], captions), ImageGroups([images[:1]], {})
        return score_candidates(scorer, *groups, stored_image.__getitem__, captions, images)

    def score_ungrouped(score: Callable[[Features, Features], torch.Tensor]) -> np.ndarray:
        pairs = torch.tensor(captions), torch.tensor(images)
        return score_indexed_pairs(score, blocks, image, *pairs, _BATCH_SIZE).numpy()

    reference = _build_reference(model)
    expected, reference_seconds = _measure_cpu_seconds(lambda: score_ungrouped(reference))
    for title, function in (
        ("pair by pair", lambda: score_ungrouped(model.rerank_pairs)),
        ("grouped by image", score_grouped),
    ):
        scores, seconds = _measure_cpu_seconds(function)
        difference = np.abs(scores - expected).max()
        remark = f"scores differ by {difference:.0e}, their range is {np.ptp(expected):.2f}"
        yield Timing(f"{name}, {_CAPTION_COUNT} pairs, {title}", seconds, reference_seconds, remark)


def _build_reference(model: CrossEncoder) -> Callable[[Features, Features], torch.Tensor]:
    """Return a function that scores pairs with transformers' layers and the weights of `model`."""
    bert = BlipTextModel(model.text.config, add_pooling_layer=False).eval()
    state = model.state_dict()
    names = convert_names({f"text_encoder.{name}": name for name in bert.state_dict()})
    bert.load_state_dict({names[key]: state[key] for key in names.keys() & state}, strict=False)
    del bert.encoder.layer[: model.text.fusion_start]

    def score(texts: Features, images: Features) -> torch.Tensor:
        fused = bert(
            encoder_embeds=texts["states"],
            attention_mask=get_valid_mask(texts["lengths"], texts["states"].shape[1]),
            encoder_hidden_states=images["tokens"],
        )
        return model.matching_head(fused.last_hidden_state[:, 0])[:, 1]

    return score


def _measure_cpu_seconds(function: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    start_time = time.process_time()
    return function(), time.process_time() - start_time
