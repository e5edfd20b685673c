"""The base class of the models that match words to regions."""

from collections.abc import Iterable

from torch import nn

from harness.errors import InvalidInputError
from harness.model.module import Model
from harness.model.original_names import get_unwrapped_state
from harness.model.spec import DataInfo
from harness.model.weight_loading import LoadPlan

from ..parts.region_settings import RegionSettings
from .encoders import Bert, BiGru


class RegionModel(Model):
    """A region encoder and a text encoder, with a schedule for hardest-negative mining."""

    strict_modules = ("text.bert.",)

    def __init__(self, settings: RegionSettings, data: DataInfo, image: nn.Module) -> None:
        super().__init__()
        self.settings = settings
        self.ignored_tensors = settings.ignored_tensors or ()
        self.uses_hardest_negatives = False
        self.image = image
        encoder_class = Bert if settings.text_encoder == "bert" else BiGru
        self.text: Bert | BiGru = encoder_class(settings, data.vocabulary)

    def _find_text_encoder(self) -> tuple[str, Bert | BiGru | None]:
        """Return the encoder and its current path, which a wrapper around it changes."""
        layers = self.text.named_modules(prefix="text")
        encoders = ((path, layer) for path, layer in layers if isinstance(layer, Bert | BiGru))
        return next(encoders, ("text", None))

    def load_pretrained(self) -> None:
        _, encoder = self._find_text_encoder()
        state = get_unwrapped_state(self)
        text_state = {
            name.removeprefix("text."): tensor
            for name, tensor in state.items()
            if name.startswith("text.")
        }
        if encoder is None or not (tensors := encoder.read_pretrained(text_state)):
            return
        setting = "model.bert" if isinstance(encoder, Bert) else "model.glove"
        plan = LoadPlan.from_state_dict(
            self, {f"text.{name}": tensor for name, tensor in tensors.items()}, state, setting
        )
        if missing := plan.get_missing_names(self):
            raise InvalidInputError(
                f"{setting} lacks {len(missing)} of BERT's tensors, such as {missing[0]}. "
                "Name complete weights, or load a part with train.init_from."
            )
        plan.load_into(self)

    def rate_scale(self, parameter: str) -> float:
        path, _ = self._find_text_encoder()
        return self.settings.bert_lr_scale if parameter.startswith(f"{path}.bert.") else 1.0

    def blocks(self) -> Iterable[nn.Module]:
        _, encoder = self._find_text_encoder()
        return encoder.get_blocks() if isinstance(encoder, Bert) else [self.image]

    def start_epoch(self, epoch: int) -> bool:
        used_hardest = self.uses_hardest_negatives
        self.uses_hardest_negatives = epoch >= self.settings.all_negatives_epochs
        return used_hardest != self.uses_hardest_negatives
