"""The `test.*` settings. They belong to an evaluation, and are not part of a trained model."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from harness.errors import InvalidInputError
from harness.model.spec import ModelSettings, Needs, Pixels
from harness.settings import Before, Count, Positive, Settings

_Side = Annotated[int, Field(ge=1, le=4096, strict=True)]


def _expand_square_size(size: Any) -> Any:
    if isinstance(size, int):
        return (size, size)
    if size is None or (isinstance(size, list | tuple) and len(size) == 2):
        return size
    raise ValueError("Give a height and a width, such as [384, 128], or one number for a square")


_Size = Annotated[
    tuple[_Side, _Side] | None,
    BeforeValidator(_expand_square_size, json_schema_input_type=tuple[int, int] | int | None),
]


class EvaluationSettings(Settings):
    image_size: Annotated[_Size, Before(None), Field(title="Test image size")] = None
    """The height and width of test images. Position embeddings are resampled to fit."""
    normalization: Annotated[
        Literal["none", "nnn", "querybank"], Before("none"), Field(title="Normalisation")
    ] = "none"
    """Nearest-neighbour or querybank normalisation, from a bank of training queries."""
    bank_size: Annotated[Count, Before(10_000)] = 10_000
    """The maximum number of training captions, and of training images, in the bank."""
    nnn_neighbours: Annotated[Count, Before(128)] = 128
    """The number of an item's highest bank scores that are averaged to compute its bias."""
    nnn_weight: Annotated[Positive, Before(0.75)] = 0.75
    """The weight of the nearest-neighbour bias."""
    querybank_scale: Annotated[Positive, Before(20.0)] = 20.0
    """The inverse temperature of querybank normalisation."""
    rerank: Annotated[int, Field(ge=0, le=100_000, title="Re-ranked"), Before(0)] = 0
    """The number of top items of each query to re-rank with the model's `rerank_pairs`."""

    @property
    def needs_bank(self) -> bool:
        return self.normalization != "none"

    def idle(self) -> set[str]:
        names = set()
        if not self.needs_bank:
            names.add("bank_size")
        if self.normalization != "nnn":
            names |= {"nnn_neighbours", "nnn_weight"}
        if self.normalization != "querybank":
            names.add("querybank_scale")
        return names

    def notes(self) -> list[str]:
        """Return a note for each active setting.

        The text before a colon is printed in the table row.
        """
        notes = []
        if self.image_size:
            notes.append("tested at {}x{}".format(*self.image_size))
        bank = f"a bank of at most {self.bank_size:,} training queries"
        if self.normalization == "nnn":
            notes.append(
                f"nearest-neighbour normalisation: {self.nnn_weight:g} times the mean of the "
                f"{self.nnn_neighbours} best scores in {bank}"
            )
        if self.normalization == "querybank":
            notes.append(f"querybank normalisation: scale {self.querybank_scale:g}, {bank}")
        if self.rerank:
            notes.append(f"top {self.rerank} re-ranked")
        return notes

    def apply_to_model(self, model: ModelSettings) -> ModelSettings:
        """Return `model` with its `image_size` setting, if it has one, set to the test image size."""
        if self.image_size is None or "image_size" not in model.names():
            return model
        values = model.model_dump()
        height, width = self.image_size
        is_scalar_size = isinstance(values["image_size"], int) and height == width
        size = height if is_scalar_size else self.image_size
        try:
            return type(model).model_validate(values | {"image_size": size})
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InvalidInputError(
                f"test.image_size is {height}x{width}, which {model.name} does not support: {problem}."
            ) from error

    def get_model_needs(self, model: ModelSettings) -> Needs:
        """Return the input requirements of `model` at the test image size."""
        needs = self.apply_to_model(model).needs()
        if self.image_size is None:
            return needs
        if not isinstance(needs.images, Pixels):
            raise InvalidInputError(
                f"test.image_size needs pixels, and {model.name} reads region features."
            )
        height, width = self.image_size
        return replace(needs, images=replace(needs.images, height=height, width=width))
