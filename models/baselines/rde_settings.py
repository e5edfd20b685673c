"""RDE's settings. The defaults are those of its release."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from harness.data.dataset import Dataset
from harness.model.spec import DataInfo
from harness.settings import Positive

from ..parts.settings import IRRA_OPTIMIZER, PERSON_SEARCH_RECIPE, ClipSettings

if TYPE_CHECKING:
    from harness.model.module import Model


class RdeSettings(ClipSettings):
    """RDE (Qin et al., 2024): two embeddings, and a division of the pairs into clean and noisy."""

    name = "rde"

    selection_ratio: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The fraction of the patches, and of the context's tokens, that the second embedding selects."""
    selection_width: Annotated[int, Field(ge=2)] = 1024
    """The width of the token-selected features."""
    batch_statistics: bool = False
    """Let batch norm use and update the batch's statistics. The paper's runs did not."""
    temperature: Positive = Field(0.015, title="Temperature τ")
    """Divides the cosines in the contrastive losses."""
    tal_margin: Positive = 0.1
    """The margin of the triplet alignment loss."""
    division: bool = Field(True, title="CCD")
    """Before each epoch, classify the pairs as clean or noisy, and exclude the noisy pairs' losses."""
    mixture_fit: Literal["quick", "close"] = "quick"
    """How tightly the division's Gaussian mixtures are fitted. The release uses `close` above 40% noise."""
    new_lr_scale: Positive = 100.0
    """The factor on train.lr for the modules that are not CLIP's."""
    bias_lr_scale: Positive = 2.0
    """The factor on train.lr for the biases of CLIP, and of the interaction encoder if any."""

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        overrides = {
            "model.resize_filter": "bilinear",
            "model.mixture_fit": "close" if dataset.name == "rstpreid" else "quick",
            "augment.words": 0.2,
            "augment.masked": 0.6,
            "augment.replaced": 0.2,
            "augment.unit": "token",
        }
        return PERSON_SEARCH_RECIPE | IRRA_OPTIMIZER | overrides

    def idle(self) -> set[str]:
        return super().idle() if self.division else super().idle() | {"mixture_fit"}

    def build(self, data: DataInfo) -> Model:
        from .rde import Rde

        return Rde(self, data)
