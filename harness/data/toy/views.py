"""Rendering of a synthetic person, as an image or as region features."""

import zlib
from functools import cache

import numpy as np

from .people import COLOURS, HAIR_COLOURS, Person

HEIGHT = 48
WIDTH = 16
REGION_COUNT = 8
REGION_WIDTH = 64
_SKIN_COLOUR = (215, 165, 135)


def render_person(person: Person, rng: np.random.Generator) -> np.ndarray:
    """Render `person` as uint8 [48, 16, 3].

    The shift, flip, brightness, background and noise are random.
    """
    canvas = np.full((HEIGHT, WIDTH, 3), rng.uniform(95, 150) + rng.uniform(-12, 12, 3))
    y_shift, x_shift = rng.integers(-1, 2, 2)

    def fill_spans(
        colour: tuple[int, int, int], top: int, bottom: int, *spans: tuple[int, int]
    ) -> None:
        for left, end in spans:
            canvas[top + y_shift : bottom + y_shift, left + x_shift : end + x_shift] = colour

    arms = ((2, 4), (12, 14))
    legs = ((4, 7), (9, 12))
    fill_spans(_SKIN_COLOUR, 3, 9, (6, 10))
    fill_spans(HAIR_COLOURS[person.hair], 1, 5, (5, 11))
    fill_spans(_SKIN_COLOUR, 10, 24, *arms)
    fill_spans(_SKIN_COLOUR, 24, 42, *legs)
    bottom_colour = COLOURS[person.bottom_colour]
    top_colour = COLOURS[person.top_colour]
    fill_spans(bottom_colour, 24, 28, (4, 12))
    if person.bottom == "skirt":
        fill_spans(bottom_colour, 27, 36, (2, 14))
    else:
        fill_spans(bottom_colour, 24, 42 if person.bottom == "pants" else 33, *legs)
    fill_spans(top_colour, 9, 28 if person.top == "coat" else 24, (4, 12))
    fill_spans(top_colour, 9, 13 if person.top == "shirt" else 23, *arms)
    if person.top == "jacket":
        fill_spans((120, 120, 120), 9, 24, (7, 9))
    fill_spans(COLOURS[person.shoes], 42, 47, (3, 7), (9, 13))
    if person.carried_colour:
        top = 11 if person.carried == "backpack" else 25
        fill_spans(COLOURS[person.carried_colour], top, top + 8, (11, 15))

    canvas = canvas * rng.uniform(0.85, 1.1) + rng.normal(0, 6, canvas.shape)
    return canvas[:, :: rng.choice([1, -1])].clip(0, 255).astype(np.uint8)


@cache
def _embed_word(word: str | None) -> np.ndarray:
    """Return a fixed random embedding of `word`."""
    return np.random.default_rng(zlib.crc32(str(word).encode())).normal(size=REGION_WIDTH)


def generate_region_features(person: Person, rng: np.random.Generator) -> np.ndarray:
    """Return detector-like features [8, 64]: a region for each attribute plus clutter, shuffled."""
    attributes = [
        (person.top, person.top_colour),
        (person.bottom, person.bottom_colour),
        ("shoes", person.shoes),
        ("hair", person.hair),
        *([(person.carried, person.carried_colour)] if person.carried else []),
    ]
    regions = rng.normal(size=(REGION_COUNT, REGION_WIDTH))
    for index, (noun, colour) in enumerate(attributes):
        regions[index] = 0.5 * regions[index] + _embed_word(noun) + _embed_word(colour)
    return rng.permutation(regions).clip(min=0).astype(np.float32)
