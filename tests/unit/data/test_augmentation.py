import numpy as np
import pytest
import torch
import torch.nn.functional as F
from open_clip.constants import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from scipy.stats import ks_2samp
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode, RandomErasing
from torchvision.transforms import functional as vision

from harness.data import operation_pool as pool
from harness.data.augment import Augmenter
from harness.data.sampling import sample_epoch_batches
from harness.data.text.tokenizers import build_compact_vocabulary
from harness.model.module import Texts
from harness.model.rng import compute_sample_keys, draw_uniform
from harness.settings import AugmentSettings, TrainSettings
from harness.train.fast_path.capture import find_host_transfers

VOCABULARY = build_compact_vocabulary([f"w{n:03}" for n in range(200)])
KEYS = compute_sample_keys(0, 0, torch.arange(2000))


def build_augmenter(**settings):
    return Augmenter(AugmentSettings(**settings), VOCABULARY)


def make_captions(count, word_count, width):
    """Return `count` captions with token 10 + i at position i and distance i + j between i and j."""
    positions = torch.arange(width)
    tokens = torch.where(positions <= word_count, positions + 10, VOCABULARY.end).masked_fill(
        positions == 0, VOCABULARY.start
    )
    distances = (positions[:, None] + positions).byte().expand(count, -1, -1)
    return Texts(
        tokens.expand(count, -1), torch.full((count,), word_count + 2), distances
    ), positions.expand(count, -1)


def test_noise_is_uniform_and_uncorrelated_across_seeds_epochs_samples_and_purposes():
    samples = torch.arange(2000)
    draws = [
        draw_uniform(compute_sample_keys(seed, epoch, samples + shift), purpose, 16).flatten()
        for seed, epoch, shift, purpose in [
            (0, 0, 0, "a"),
            (1, 0, 0, "a"),
            (0, 1, 0, "a"),
            (0, 0, 1, "a"),
            (0, 0, 0, "b"),
        ]
    ]
    draws.append(draws[0].roll(1))
    assert (torch.corrcoef(torch.stack(draws)) - torch.eye(6)).abs().max() < 0.025
    assert (torch.histc(draws[0], 10, 0, 1) / 3200 - 1).abs().max() < 0.06


def test_sample_augmentation_is_independent_of_batch_and_padding():
    augment = build_augmenter(words=0.5, flip=0.5, pad=2, erase=0.5)
    wide, _ = augment.augment_words(*make_captions(8, 10, 24), KEYS[:8])
    narrow, _ = augment.augment_words(*make_captions(3, 10, 12), KEYS[5:8])
    assert torch.equal(wide.lengths[5:], narrow.lengths)
    assert torch.equal(wide.tokens[5:][wide.valid[5:]], narrow.tokens[narrow.valid])
    images = torch.randint(256, (8, 12, 6, 3), dtype=torch.uint8)
    assert torch.equal(
        augment.augment_pixels(images, KEYS[:8])[5:], augment.augment_pixels(images[5:], KEYS[5:8])
    )


def test_words_are_masked_replaced_and_removed_at_their_rates():
    texts, originals = build_augmenter(words=0.2, masked=0.5, replaced=0.1).augment_words(
        *make_captions(2000, 20, 22), KEYS
    )
    masked = (texts.tokens == VOCABULARY.mask) & texts.content
    replaced = (texts.tokens != originals) & texts.content & ~masked
    rates = [
        float(count / 40_000)
        for count in (masked.sum(), replaced.sum(), 40_000 - texts.content.sum())
    ]
    assert rates == pytest.approx([0.1, 0.02, 0.08], abs=0.005)
    assert (texts.tokens.gather(1, texts.lengths[:, None] - 1) == VOCABULARY.end).all()


def test_removing_a_word_removes_its_pieces_row_and_column():
    original, positions = make_captions(50, 10, 12)
    words = torch.where((positions > 0) & (positions < 11), (positions - 1) // 2 * 2 + 1, positions)
    texts, _ = build_augmenter(words=0.4, masked=0, replaced=0).augment_words(
        original, words, KEYS[:50]
    )
    assert texts.lengths.min() < 12 and (texts.lengths % 2 == 0).all()
    for tokens, length, distances in zip(*texts[:3], strict=True):
        remaining = tokens[1 : length - 1] - 10
        assert torch.equal(
            distances[1 : length - 1, 1 : length - 1].long(), remaining[:, None] + remaining
        )


def test_caption_is_never_emptied():
    texts, _ = build_augmenter(words=1, masked=0, replaced=0).augment_words(
        *make_captions(20, 1, 8), KEYS[:20]
    )
    assert (texts.lengths == 3).all()


def test_flip_and_crop_produce_exactly_the_windows_of_padded_image():
    image = torch.randint(1, 256, (6, 4, 3), dtype=torch.uint8)
    padded_images = [F.pad(padded, (0, 0, 1, 1, 1, 1)) for padded in (image, image.flip(1))]
    windows = {
        padded[y : y + 6, x : x + 4].numpy().tobytes()
        for padded in padded_images
        for y in range(3)
        for x in range(3)
    }
    augmented = build_augmenter(flip=0.5, pad=1).augment_pixels(
        image.expand(400, -1, -1, -1), KEYS[:400]
    )
    assert {crop.numpy().tobytes() for crop in augmented} == windows


def test_erasing_covers_up_to_two_fifths_of_half_the_images():
    erased = build_augmenter(erase=0.5).augment_pixels(
        torch.zeros(1000, 48, 16, 3, dtype=torch.uint8), KEYS[:1000]
    )
    erased_fractions = (erased > 0).float().mean((1, 2, 3))
    assert (
        0.45 < (erased_fractions > 0).float().mean() < 0.55 and 0.35 < erased_fractions.max() < 0.44
    )


def measure_rectangles(masks):
    """Return the height, width, top and left of the rectangle in each of `masks` [B, H, W]."""
    rows, columns = masks.any(2).byte(), masks.any(1).byte()
    return torch.stack([rows.sum(1), columns.sum(1), rows.argmax(1), columns.argmax(1)])


@pytest.mark.parametrize("area_range", [(0.02, 0.4), (0.1, 0.2)])
@pytest.mark.parametrize("size", [(48, 16), (24, 24), (80, 5)], ids=["person", "square", "narrow"])
@pytest.mark.slow
def test_erased_rectangles_have_torchvisions_distribution(size, area_range):
    torch.manual_seed(0)
    erase = RandomErasing(p=1, scale=area_range, value=1)
    expected = measure_rectangles(torch.cat([erase(torch.zeros(1, *size)) for _ in KEYS]) > 0)
    draws = draw_uniform(KEYS, "erasing", pool.ERASING_DRAW_COUNT)
    actual = measure_rectangles(pool.sample_erasing_mask(*size, area_range, draws))
    assert actual[0].max() < size[0] and actual[1].max() < size[1]
    assert ks_2samp(actual, expected, axis=1).pvalue.min() > 1e-3


def test_erasing_writes_clip_mean_into_normalized_image_without_host_transfers():
    images = torch.zeros(50, 48, 16, 3, dtype=torch.uint8)
    augment = build_augmenter(erase=1)
    erased = augment.augment_pixels(images, KEYS[:50])
    mean, std = torch.tensor(OPENAI_DATASET_MEAN), torch.tensor(OPENAI_DATASET_STD)
    assert_close(
        (erased[erased.any(3)].unique(dim=0)[0] / 255 - mean) / std, mean, rtol=0, atol=0.01
    )
    assert not erased.any(3).all(2).any()
    assert find_host_transfers(lambda: augment.augment_pixels(images, KEYS[:50])) == []


def test_token_unit_alters_the_tokens_of_a_word_independently():
    texts, _ = make_captions(2000, 2, 4)
    one_word = torch.tensor([0, 1, 1, 3]).expand(2000, -1)
    for unit, expected in (("word", 0.2), ("token", 0.04)):
        augment = build_augmenter(words=0.2, masked=1, replaced=0, unit=unit)
        masked = augment.augment_words(texts, one_word, KEYS)[0].tokens[:, 1:3] == VOCABULARY.mask
        assert masked.all(1).float().mean() == pytest.approx(expected, abs=0.02)


def test_fifth_of_the_regions_is_dropped():
    remaining = build_augmenter(drop_regions=0.2).drop_regions(
        torch.arange(36.0).expand(50, -1)[:, :, None], KEYS[:50]
    )
    assert {len(row.unique()) for row in remaining} == {29} and len(remaining.unique()) == 36


def test_batches_are_drawn_at_random_or_by_identity():
    identities = np.arange(50).repeat(8)
    random_batches = sample_epoch_batches(identities, TrainSettings(batch_size=32), 0, 0)
    assert random_batches.shape == (12, 32) and len(np.unique(random_batches)) == 384
    assert not np.array_equal(
        random_batches, sample_epoch_batches(identities, TrainSettings(batch_size=32), 0, 1)
    )
    identity_batches = sample_epoch_batches(
        identities, TrainSettings(batch_size=32, sampler="identity"), 0, 0
    )
    assert len(np.unique(identity_batches)) == 384
    assert all(
        set(np.unique(batch, return_counts=True)[1]) == {4}
        for batch in identities[identity_batches]
    )


def apply_operation(image, operation, *draws):
    numbers = torch.tensor([[*draws, 0, 0, 0, 0, 0][:5]], dtype=torch.float32)
    return pool.apply_operation(image[None], torch.tensor([operation]), numbers)[0]


def test_each_pool_operation_matches_torchvision():
    torch.manual_seed(0)
    image = F.interpolate(torch.rand(1, 3, 5, 3), (80, 40), mode="bicubic")[0].clamp(0, 1)
    tolerances = {"rtol": 0, "atol": 1e-4}
    jittered = vision.adjust_contrast(vision.adjust_brightness(image, 1.1), 0.9)
    jittered = vision.adjust_saturation(jittered, 1.05)
    assert_close(apply_operation(image, pool.JITTER, 0.9, 1, 0, 0.75), jittered, **tolerances)
    assert_close(
        apply_operation(image, pool.GREY, 0.09), vision.rgb_to_grayscale(image, 3), **tolerances
    )
    assert_close(apply_operation(image, pool.FLIP, 0.49), vision.hflip(image), **tolerances)
    for operation, draw in ((pool.GREY, 0.11), (pool.FLIP, 0.51), (pool.ERASING, 0.51)):
        assert_close(apply_operation(image, operation, draw, 0.3, 0.3), image, **tolerances)

    rotated = apply_operation(image, pool.ROTATION, 0, 1)
    expected = vision.rotate(image, 15, InterpolationMode.BILINEAR)
    assert_close(rotated[:, 10:70, 10:30], expected[:, 10:70, 10:30], **tolerances)
    assert not rotated[:, 0, 0].any()
    cropped = apply_operation(image, pool.CROP, 0, 0, 1, 1)  # 36 columns, at the right
    expected = vision.resized_crop(image, 0, 4, 80, 36, [80, 40], antialias=False)
    assert_close(cropped[:, :, 1:], expected[:, :, 1:], **tolerances)
    erased = apply_operation(image + 0.1, pool.ERASING, 0.49, 0.5, 0.5, 0.2, 0.7)
    assert (erased == 0).float().mean() == pytest.approx(0.15, abs=0.01)


def test_pool_draws_two_operations_with_replacement_per_sample():
    image = torch.linspace(0.2, 0.8, 3 * 16 * 8).view(1, 3, 16, 8)
    augmented = pool.apply_random_operations(image.expand(2000, -1, -1, -1), KEYS, 2)
    unchanged = ((augmented - image).abs().amax((1, 2, 3)) < 1e-5).float().mean()
    identity_probability, flip_probability = (0.9 + 0.5 + 0.5) / 6, 0.5 / 6
    assert unchanged == pytest.approx(identity_probability**2 + flip_probability**2, abs=0.02)
    assert_close(pool.apply_random_operations(image, KEYS[7:8], 2)[0], augmented[7])
