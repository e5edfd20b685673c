"""DEAAN's settings. The defaults are the paper's."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from harness.model.spec import DataInfo, Needs
from harness.settings import Count, Positive, Weight

from ..parts.settings import PersonSearchSettings

if TYPE_CHECKING:
    from harness.model.module import Model


class DeaanSettings(PersonSearchSettings):
    """DEAAN: CLIP with dependency-guided masked language modelling and token selection."""

    name = "deaan"

    text_encoder: Literal["clip", "bilstm", "ran"] = "clip"
    """The network that reads the caption."""
    dair: bool = Field(True, title="DAIR")
    """DAIR: bias the interaction encoder's attention by the dependency parse. False means lambda 0."""
    bitc: bool = Field(True, title="RATS w/ BITC")
    """RATS w/ BITC: the RE loss on the global features. If false, InfoNCE is used."""
    tsitc: bool = Field(True, title="RATS w/ TSITC")
    """RATS w/ TSITC: the token-selected branch."""
    lambda_: Weight = Field(0.3, alias="lambda", title="Dependency weight λ")
    """The weight of the dependency mask in Eq. 6."""
    sigma: Positive = 1.2
    """The width of the Gaussian in Eq. 4."""
    kappa: Annotated[float, Field(gt=0, le=1, title="Selection ratio κ")] = 0.4
    """The selection ratio in Eq. 11."""
    smoothing: Weight = 0.1
    """The paper's alpha in Eq. 14."""
    selection_width: Annotated[int, Field(ge=2)] = 1024
    """The width of the token-selected features."""
    gamma_mlm: Weight = 1.0
    """The weight of masked language modelling in Eq. 17."""
    gamma_bitc: Weight = 0.5
    """The weight of the global contrast in Eq. 17."""
    gamma_tsitc: Weight = 0.5
    """The weight of the token-selected contrast in Eq. 17."""
    test_score: Literal["both", "global"] = "both"
    """Rank by the mean of the global and token-selected cosines, or by the global one alone."""
    ran_window: Count = 16
    """Tokens in each window of the RAN text encoder."""

    @classmethod
    def recipe(cls, dataset: object) -> dict[str, Any]:
        augmentation = {"augment.words": 0.2, "augment.masked": 0.6, "augment.replaced": 0.2}
        return super().recipe(dataset) | augmentation

    @property
    def uses_parses(self) -> bool:
        return self.dair and self.lambda_ > 0

    def idle(self) -> set[str]:
        names = super().idle() | {"dair"}  # implied by whether `lambda` is in the id
        if not self.uses_parses:
            names |= {"lambda", "sigma"}
        if not self.tsitc:
            names |= {"kappa", "selection_width", "gamma_tsitc", "test_score"}
        if not self.tsitc and not self.bitc:
            names.add("smoothing")
        if self.text_encoder != "ran":
            names.add("ran_window")
        return names

    def needs(self) -> Needs:
        return replace(super().needs(), parses=self.uses_parses)

    def has_fixed_weights(self) -> bool:
        scores_selected_tokens = self.tsitc and self.test_score == "both"
        return self.pretrained and self.text_encoder == "clip" and not scores_selected_tokens

    def build(self, data: DataInfo) -> Model:
        from .network import Deaan

        return Deaan(self, data)
