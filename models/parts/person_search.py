"""The base class of IRRA and DEAAN."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from harness.model.module import Map, Texts
from harness.model.spec import DataInfo

from .attention_maps import compute_grad_cam
from .clip import get_joint_width, get_text_sizes
from .clip_model import ClipModel, build_image_tower
from .losses import build_identity_classifier
from .mlm import MaskedLanguageModel
from .settings import PersonSearchSettings
from .tower import TowerOutput


class PersonSearchModel(ClipModel):
    """CLIP with an identity classifier and masked language modelling."""

    settings: PersonSearchSettings
    dataset_specific = ("classifier.",)
    released_names = {
        "cross_attn.": "mlm.cross_attention.",
        "cross_modal_transformer.resblocks.": "mlm.blocks.",
        "ln_pre_t.": "mlm.text_norm.",
        "ln_pre_i.": "mlm.image_norm.",
        "ln_post.": "mlm.final_norm.",
        "mlm_head.dense.": "mlm.head.0.",
        "mlm_head.ln.": "mlm.head.2.",
        "mlm_head.fc.": "mlm.head.3.",
    }

    def __init__(self, settings: PersonSearchSettings, data: DataInfo, text: nn.Module) -> None:
        super().__init__(settings)
        width = get_joint_width(settings)
        self.text = text
        self.image = build_image_tower(settings)
        heads = get_text_sizes(settings).heads if settings.encoder_heads else max(width // 64, 1)
        self.mlm = MaskedLanguageModel(
            width, heads, settings.interaction_layers, data.vocabulary, settings.mask_rate
        )
        if settings.interaction_init == "clip":
            self.mlm.initialize_like_clip()
        self.classifier = build_identity_classifier(width, len(data.identity_pairs))

    def rate_scale(self, parameter: str) -> float:
        return 1.0 if self.is_pretrained(parameter) else self.settings.new_lr_scale

    def blocks(self) -> Iterable[nn.Module]:
        return [*super().blocks(), *self.mlm.blocks]

    def attention_bias(self, texts: Texts) -> Tensor | None:
        """Return the [B, L, L] bias of the interaction encoder's attention logits, or None."""
        return None

    def explain(self, images: Tensor, texts: Texts) -> dict[str, list[Map]]:
        patches = self.image(images).tokens
        bias = self.attention_bias(texts)
        cam = compute_grad_cam(self.mlm, self.text, patches, texts, bias)
        return {"gradcam": [Map("Grad-CAM of the cross-attention", "words x patches", cam)]}

    def encode_with_masked(self, unmasked: Texts, masked: Texts) -> tuple[TowerOutput, TowerOutput]:
        """Encode `unmasked` and `masked` in one batch, which launches half the kernels of two passes."""
        tokens = torch.cat([unmasked.tokens, masked.tokens])
        capacity = unmasked.capacity
        concatenated = Texts(tokens, unmasked.lengths.repeat(2), capacity=capacity and 2 * capacity)
        return self.text(concatenated).split_batch()
