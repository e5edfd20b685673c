"""Synthetic people and the captions that describe them."""

from random import Random
from typing import NamedTuple

COLOURS = {
    "red": (215, 35, 35),
    "blue": (40, 70, 220),
    "green": (35, 165, 60),
    "yellow": (240, 225, 45),
    "black": (20, 20, 20),
    "white": (245, 245, 245),
    "purple": (140, 45, 180),
    "orange": (245, 140, 25),
}
HAIR_COLOURS = {"dark": (45, 30, 20), "blond": (235, 200, 110), "grey": (185, 185, 190)}
TOPS = ("shirt", "jacket", "coat")
BOTTOMS = ("pants", "shorts", "skirt")
CARRIED_ITEMS = (None, "backpack", "handbag")

_SUBJECTS = ("the person", "a pedestrian", "this person", "someone", "the passer-by")
_FILLERS = (
    "walking down the street",
    "looking ahead",
    "standing near a wall",
    "seen from a distance",
    "apparently in a hurry",
)
_FITS = ("loose", "plain", "simple", "casual")


class Person(NamedTuple):
    top: str
    top_colour: str
    bottom: str
    bottom_colour: str
    shoes: str
    hair: str
    carried: str | None
    carried_colour: str | None

    def make_twin(self) -> Person:
        """Return this person with the top and bottom colours swapped, so both have the same words."""
        return self._replace(top_colour=self.bottom_colour, bottom_colour=self.top_colour)


def sample_population(
    rng: Random, sizes: dict[str, int], twin_fraction: float
) -> dict[str, list[Person]]:
    """Sample distinct people for each split.

    The first `twin_fraction` of a split are adjacent twins.
    """
    seen: set[Person] = set()
    splits: dict[str, list[Person]] = {}
    for name, size in sizes.items():
        people = splits[name] = []
        while len(people) < size:
            person = _sample_person(rng)
            if person not in seen:
                seen |= {person, person.make_twin()}
                has_twin = len(people) + 2 <= twin_fraction * size
                people += [person, person.make_twin()] if has_twin else [person]
    return splits


def _sample_person(rng: Random) -> Person:
    colours = list(COLOURS)
    top, bottom = rng.sample(colours, 2)
    carried = rng.choice(CARRIED_ITEMS)
    return Person(
        rng.choice(TOPS),
        top,
        rng.choice(BOTTOMS),
        bottom,
        rng.choice(colours),
        rng.choice(list(HAIR_COLOURS)),
        carried,
        rng.choice(colours) if carried else None,
    )


def generate_caption(person: Person, rng: Random) -> str:
    """Return a caption with both garments, most other attributes, and some filler words."""

    def describe_garment(colour: str | None, noun: str) -> str:
        phrase = f"{colour} {noun}"
        if rng.random() < 0.2:
            phrase = f"{colour} {rng.choice(_FITS)} {noun}"
        elif rng.random() < 0.1:
            phrase = f"{noun} in {colour}"
        return phrase if noun.endswith("s") else f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"

    garments = [
        describe_garment(person.top_colour, person.top),
        describe_garment(person.bottom_colour, person.bottom),
    ]
    rng.shuffle(garments)
    if rng.random() < 0.85:
        garments.append(f"{person.shoes} shoes")
    subject = rng.choice(_SUBJECTS)
    if rng.random() < 0.7:
        subject += f" with {person.hair} hair"
    verb = rng.choice(("wears", "is wearing", "is dressed in"))
    caption = f"{subject} {verb} {', '.join(garments[:-1])} and {garments[-1]}"
    if person.carried and rng.random() < 0.85:
        connector = rng.choice((" and carries", ". They carry", ", carrying"))
        caption += f"{connector} {describe_garment(person.carried_colour, person.carried)}"
    if rng.random() < 0.4:
        caption += f", {rng.choice(_FILLERS)}"
    return f"{caption[0].upper()}{caption[1:]}."
