"""Loading of a cross-encoder from a checkpoint, from CLIP and BERT, or from a stored trial."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from harness.errors import InvalidInputError
from harness.model.original_names import StateDict, get_unwrapped_state
from harness.model.tensor_files import read_state_dict
from harness.model.weight_loading import LoadPlan

from ..parts.checkpoints.config import CLIP_STATISTICS
from ..parts.checkpoints.conversion import rename_tensors
from ..parts.checkpoints.layouts import detect_layout, infer_default_grid
from ..parts.checkpoints.positions import Grid, resample_grid
from .layouts import (
    CLASS_EMBEDDING,
    IMAGE_POSITIONS,
    PATCH_EMBEDDING,
    TEXT_POSITIONS,
    WORD_EMBEDDINGS,
    convert_names,
    is_third_party_layout,
    read_json_beside,
)
from .settings import BlipSettings

if TYPE_CHECKING:
    from .network import CrossEncoder

RELEASE_TRAINING_PREFIXES = (
    *("visual_encoder_m.", "vision_proj_m.", "text_encoder_m.", "text_proj_m."),
    *("image_queue", "text_queue", "idx_queue", "ptr_queue", "queue_ptr"),
    *("text_decoder.", "itm_local_head."),
)
"""The tensors of the releases that are not loaded, and that testing does not need."""
_TOKEN_TYPES = "text.embeddings.token_type_embeddings.weight"
_ADDED_TOKEN_COUNT = 2  # [DEC] and [ENC]


def is_added_to_clip_and_bert(name: str) -> bool:
    """Return whether the tensor `name` is needed for testing, and is in neither CLIP nor BERT."""
    is_head = name.startswith(("image.projection.", "text.projection.", "matching_head."))
    return is_head or ".crossattention." in name


def load_pretrained(model: CrossEncoder) -> list[str]:
    """Load `model.checkpoint`, or else CLIP and BERT. Return notes on a checkpoint's tensors."""
    settings = model.settings
    model_state = get_unwrapped_state(model)
    if path := settings.checkpoint_path:
        source = f"model.checkpoint ({path})"
        state = model.adapt_weights(read_state_dict(path), None)
    else:
        source = f"model.clip_weights ({settings.clip_weights}) with model.bert ({settings.bert})"
        state = _fit_tables(model, _read_clip(settings) | _read_bert(settings))
        # At first, the image adds nothing to BERT's states.
        state |= {
            name: torch.zeros_like(tensor) if ".crossattention.output.dense." in name else tensor
            for name, tensor in model_state.items()
            if is_added_to_clip_and_bert(name)
        }
    plan = LoadPlan.from_state_dict(model, state, model_state, source)
    head_names = [name for name in plan.unloaded_names if name.startswith("matching_head.")]
    if missing := plan.get_missing_names(model) + head_names:
        raise InvalidInputError(
            f"{source} lacks {len(missing)} tensors that testing needs, such as {missing[0]}. "
            f"Name complete weights, with the architecture of model.fusion ({settings.fusion})."
        )
    plan.load_into(model)
    return plan.create_notes(path.name) if path else []


def adapt_weights(
    model: CrossEncoder, state: StateDict, saved_settings: dict[str, Any] | None
) -> StateDict:
    """Return `state` with the names and table sizes of `model`."""
    if is_third_party_layout(state):
        path = model.settings.checkpoint_path
        processor = read_json_beside(path, "preprocessor_config.json") if path else {}
        preprocessing = {key.removeprefix("image_"): value for key, value in processor.items()}
        return _fit_tables(model, convert_names(state) | _get_pixel_statistics(preprocessing))
    if not saved_settings or "fusion" not in saved_settings:
        return _fit_tables(model, state)
    saved = BlipSettings.from_stored(saved_settings)
    _require_same_architecture(saved, model.settings)
    height, width = (side // saved.get_vision_config()["patch_size"] for side in saved.image_size)
    return _fit_tables(model, state, (height, width))


def _require_same_architecture(saved: BlipSettings, current: BlipSettings) -> None:
    """Raise if the towers differ, which their tensors' shapes do not always show."""
    saved_options, current_options = (
        {"fusion": settings.fusion}
        | {f"vision_config {key}": value for key, value in settings.get_vision_config().items()}
        | {f"text_config {key}": value for key, value in settings.get_text_config().items()}
        for settings in (saved, current)
    )
    for name, value in saved_options.items():
        if current_options[name] != value:
            raise InvalidInputError(
                f"train.init_from was trained with model.{name} {value}, and this model has "
                f"{current_options[name]}. Give it that trial's model.checkpoint, model.clip and "
                "model.fusion."
            )


def _get_pixel_statistics(preprocessing: dict[str, Any]) -> StateDict:
    """Return the image tower's buffers for the `mean` and `std` in `preprocessing`, or CLIP's."""
    return {
        f"image.{key}": torch.tensor(preprocessing.get(key, default)).expand(3)
        for key, default in CLIP_STATISTICS.items()
    }


def _read_clip(settings: BlipSettings) -> StateDict:
    """Return CLIP's image tower, without its projection."""
    clip = settings.clip_settings
    state = read_state_dict(clip.fetch_weights())
    if layout := detect_layout(state):
        state = rename_tensors(state, {}, layout, {})
    state = convert_names({k: v for k, v in state.items() if k.startswith("image.net.")})
    if not {CLASS_EMBEDDING, IMAGE_POSITIONS} <= state.keys():
        raise InvalidInputError(
            f"model.clip_weights: {settings.clip_weights} has no ViT of CLIP. The weights of BLIP, "
            "ALBEF and RaSa go under model.checkpoint."
        )
    state.pop("image.proj", None)
    return state | {
        CLASS_EMBEDDING: state[CLASS_EMBEDDING][None, None],
        IMAGE_POSITIONS: state[IMAGE_POSITIONS][None],
        f"{PATCH_EMBEDDING}.bias": torch.zeros_like(state[CLASS_EMBEDDING]),
        **_get_pixel_statistics(clip.get_preprocessing({})),
    }


def _read_bert(settings: BlipSettings) -> StateDict:
    state = read_state_dict(settings.bert_settings.fetch_bert_directory())
    return convert_names({f"text_encoder.{name}": tensor for name, tensor in state.items()})


def _fit_tables(model: CrossEncoder, state: StateDict, grid: Grid | None = None) -> StateDict:
    """Fit the embedding tables of `state` to `model`. `grid` is their patch grid, if known."""
    state = dict(state)
    if _TOKEN_TYPES in state and TEXT_POSITIONS in state:  # every token has type 0
        state[TEXT_POSITIONS] = state[TEXT_POSITIONS].float() + state.pop(_TOKEN_TYPES)[0]
    start = model.vocabulary.start
    for name in {WORD_EMBEDDINGS, "mlm_head.1.bias"} & state.keys():
        if len(state[name]) + _ADDED_TOKEN_COUNT == model.text.config.vocab_size:
            state[name] = torch.cat([state[name], state[name][[start] * _ADDED_TOKEN_COUNT]])
    if IMAGE_POSITIONS in state:
        state[IMAGE_POSITIONS] = _resample_positions(state[IMAGE_POSITIONS], grid, model.image.grid)
    return state


def _resample_positions(table: Tensor, source_grid: Grid | None, target_grid: Grid) -> Tensor:
    """Resample the position `table` [1, 1 + patches, d] to `target_grid`."""
    patch_count = table.shape[1] - 1
    source_grid = source_grid or infer_default_grid(patch_count)
    if source_grid is None:
        raise InvalidInputError(
            f"The weights have positions for {patch_count} patches, which is neither a square nor "
            "a 3:1 grid. Resample them to one before naming the file in the suite."
        )
    return resample_grid(table[0], source_grid, target_grid, "bicubic")[None]
