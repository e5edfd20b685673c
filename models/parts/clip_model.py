"""The base class of the models on a backbone's two towers, and the loading of their weights."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from harness.errors import InvalidInputError
from harness.model.lora import apply_lora, merge_lora_weights
from harness.model.module import Features, Library, Model, Texts
from harness.model.original_names import get_unwrapped_state, record_original_names
from harness.model.spec import Vocabulary
from harness.model.tensor_files import BASE_DIGESTS_KEY, read_saved_settings, read_state_dict
from harness.model.weight_loading import LoadPlan, summarize_modules

from .backbones import get_backbone
from .checkpoints.conversion import StateDict, merge_text_positions, rename_tensors, resize_tensors
from .checkpoints.layouts import (
    SECOND_TEXT_POSITIONS,
    TEXT_POSITIONS,
    TOWER_PREFIXES,
    detect_layout,
)
from .clip import ImageTower, TextTower, encode_pooled
from .open_clip_towers import WrappedImageTower, WrappedTextTower
from .settings import ClipSettings
from .tower import PixelTower, Tower
from .transformers_towers import (
    TransformersImageTower,
    TransformersTextTower,
    read_dual_encoder_state,
)

_STATISTICS_KEYS = {"image.mean": "mean", "image.std": "std"}
_ARCHITECTURE_SETTINGS = ("clip", "encoder_heads")


def build_image_tower(settings: ClipSettings) -> PixelTower:
    backbone = settings.backbone
    wrapper_class = TransformersImageTower if backbone.transformers_type else WrappedImageTower
    tower = (ImageTower if backbone.has_standard_vision else wrapper_class)(settings)
    record_original_names(tower, "image")
    apply_lora(settings, "image", tower.net)
    return tower


def build_text_tower(settings: ClipSettings, vocabulary: Vocabulary) -> Tower:
    backbone = settings.backbone
    wrapper_class = TransformersTextTower if backbone.transformers_type else WrappedTextTower
    is_packed = backbone.has_standard_text and vocabulary.has_start
    tower = (TextTower if is_packed else wrapper_class)(settings, vocabulary)
    record_original_names(tower, "text")
    apply_lora(settings, "text", tower.net)
    return tower


def _is_moved_directory(saved_name: str, name: str) -> bool:
    """Return whether the backbone `saved_name` is a directory that is gone, named like `name`."""
    saved = Path(saved_name)
    return saved.is_absolute() and not saved.exists() and saved.name == Path(name).name


class ClipModel(Model):
    """A dual encoder that loads third-party CLIP checkpoints. A subclass sets `image` and `text`."""

    image: PixelTower
    text: nn.Module

    strict_modules = TOWER_PREFIXES
    always_stored = ("*.positional_embedding", "*.pos_embed")
    training_only = (
        *("classifier.", "mlm.", "logit_scale", "logit_bias", "sigmoid_", "soft_share"),
        # IRRA's and CoCa's heads, and the layers that RDE builds but never calls.
        *("cross_attn.", "cross_modal_transformer.", "ln_pre_t.", "ln_pre_i.", "ln_post."),
        *("mlm_head.", "base_model.logit_scale", "text_decoder.", "visul_emb_layer.linear."),
        *("visul_emb_layer.mlp.bns.1.", "texual_emb_layer.mlp.bns.1."),
    )

    released_names: ClassVar[dict[str, str]] = {}
    """Maps the heads' name prefixes in the method's released checkpoints to this model's."""

    def __init__(self, settings: ClipSettings) -> None:
        super().__init__()
        self.settings = settings
        self.ignored_tensors = settings.ignored_tensors or ()

    def encode_images(self, images: Tensor) -> Features:
        return {"global": encode_pooled(self.image, images)}

    def encode_texts(self, texts: Texts) -> Features:
        return {"global": encode_pooled(self.text, texts)}

    def _find_towers(self) -> dict[str, Tower]:
        """Return the towers by their current paths, which a wrapper around one changes."""
        towers: dict[str, Tower] = {}
        for name in ("image", "text"):
            layers = getattr(self, name).named_modules(prefix=name)
            candidates = ((path, layer) for path, layer in layers if isinstance(layer, Tower))
            towers |= islice(candidates, 1)
        return towers

    def blocks(self) -> Iterable[nn.Module]:
        return [block for tower in self._find_towers().values() for block in tower.blocks()]

    def export_towers(self, library: Library, directory: Path, vocabulary: Vocabulary) -> list[str]:
        from .export.to_open_clip import write_open_clip
        from .export.to_transformers import write_transformers
        from .export.towers import TowerExport

        towers = list(self._find_towers().values())
        if len(towers) < 2 or not isinstance(towers[0], PixelTower):
            raise InvalidInputError(
                f"--format {library} holds the two towers of model.clip, and this model replaces "
                "one with another encoder. Leave --format out to export the whole model."
            )
        export = TowerExport(self, self.settings, vocabulary)
        if library == "open_clip":
            return write_open_clip(export, directory)
        return write_transformers(export, towers[0], directory)

    def is_pretrained(self, parameter: str) -> bool:
        """Return whether the parameter named `parameter` is loaded from `model.clip_weights`."""
        return parameter.startswith(
            (*TOWER_PREFIXES, *(f"{path}.net." for path in self._find_towers()))
        )

    def load_pretrained(self) -> list[str]:
        settings = self.settings
        if not settings.pretrained:
            return []
        path = settings.fetch_weights()
        is_generic = settings.backbone.transformers_type
        state = read_dual_encoder_state(path) if is_generic else read_state_dict(path)
        if BASE_DIGESTS_KEY in state:
            raise InvalidInputError(
                f"model.clip_weights: {path} holds only the weights that its trial trained. Name "
                "the trial as train.init_from, or the weights file of its `harness export`."
            )
        state = merge_lora_weights(state)
        adapted_state = self.adapt_weights(state, read_saved_settings(path))
        target_names = [
            name
            for name in get_unwrapped_state(self)
            if self.is_pretrained(name) or name in _STATISTICS_KEYS
        ]
        plan = LoadPlan.from_state_dict(self, adapted_state, target_names, "model.clip_weights")
        if missing := plan.get_missing_names(self):
            raise InvalidInputError(
                f"model.clip_weights lacks {summarize_modules(missing)} of {settings.clip}, such as "
                f"{missing[0]}. Name its architecture as model.clip. To load a part, use "
                "train.init_from."
            )
        plan.load_into(self)
        layout = detect_layout(state)
        source = f"{path.name}, in {layout.title}" if layout else path.name
        notes = plan.create_notes(f"{source}, as {settings.clip}")
        return [] if settings.get_hub_weights() else notes

    def adapt_weights(self, given: StateDict, settings: dict[str, Any] | None) -> StateDict:
        model_state = get_unwrapped_state(self)
        if settings and _is_moved_directory(settings.get("clip", ""), self.settings.clip):
            settings = settings | {"clip": self.settings.clip}
        layout = detect_layout(given)
        if layout:
            given = rename_tensors(given, model_state, layout, self.released_names)
            given |= self._get_pixel_statistics(layout.preprocessing, model_state)
        elif self.settings.backbone.transformers_type and not settings:
            given = given | self._get_pixel_statistics({}, model_state)
        elif (
            settings
            and "clip" in settings
            and any(name.startswith(TOWER_PREFIXES) for name in given)
        ):
            self._require_saved_architecture(settings)
        first_table_positions = self.settings.first_table_positions
        has_two_tables = {TEXT_POSITIONS, SECOND_TEXT_POSITIONS} <= given.keys()
        if (
            has_two_tables
            and first_table_positions is not None
            and SECOND_TEXT_POSITIONS not in model_state
        ):
            given = merge_text_positions(given, first_table_positions)
        towers = self._find_towers().values()
        grid = next((tower for tower in towers if isinstance(tower, PixelTower)), self.image).grid
        trained_image_size = self._get_trained_image_size(settings)
        return resize_tensors(given, model_state, grid, self.settings, trained_image_size, layout)

    def _require_saved_architecture(self, saved_settings: dict[str, Any]) -> None:
        changes = {name: saved_settings.get(name) for name in _ARCHITECTURE_SETTINGS}
        saved = self.settings.model_copy(update=changes)
        self.settings.require_architecture(
            f"the stored {saved.clip}", saved.backbone.quick_gelu, saved.get_tower_options()
        )

    def _get_trained_image_size(
        self, saved_settings: dict[str, Any] | None
    ) -> tuple[int, int] | None:
        """Return the image size of the weights being loaded, or None if nothing states it."""
        if not saved_settings:
            return self.settings.weights_image_size
        size = saved_settings.get("image_size") or saved_settings.get("weights_image_size")
        name = saved_settings.get("clip")
        return size or (get_backbone(name).image_size if name else None)

    def _get_pixel_statistics(
        self, layout_preprocessing: dict[str, Any], model_state: StateDict
    ) -> StateDict:
        """Return the pixel mean and std of the weights, or those in `model_state` if unknown."""
        preprocessing = self.settings.get_preprocessing(layout_preprocessing)
        return {
            name: torch.tensor(preprocessing[key]) if key in preprocessing else model_state[name]
            for name, key in _STATISTICS_KEYS.items()
        }
