"""RDE: robust dual embedding."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model import distributed
from harness.model.batch_norm import apply_batch_norm
from harness.model.module import Batch, Features, Map, Texts, TrainingSet, cosine
from harness.model.spec import DataInfo

from ..parts.clip import get_joint_width
from ..parts.clip_model import ClipModel, build_image_tower, build_text_tower
from ..parts.losses import same_identity, tal
from ..parts.pooling import MaxPooling
from ..parts.selection import compute_selection_size, create_selection_maps, get_patch_mask, select
from ..parts.tower import TowerOutput, gather_tokens
from .division import classify_clean_pairs, combine_labels
from .rde_settings import RdeSettings

log = logging.getLogger("harness.models")
_BRANCHES = ("global", "selected")


class TokenBatchNorm(nn.Module):
    """`nn.BatchNorm1d` over the selected tokens of the global batch, with that layer's state dict."""

    affine = track_running_stats = True
    momentum = 0.1
    eps = 1e-5
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, batch_statistics: bool) -> None:
        super().__init__()
        self.batch_statistics = batch_statistics
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, x: Tensor, selected: Tensor) -> Tensor:
        """Normalize `x` [B, width, K]. `selected` [B, 1, K] is false on padding."""
        if self.training and self.batch_statistics:
            return apply_batch_norm(self, x, distributed.all_gather, selected)
        return F.batch_norm(x.float(), self.running_mean, self.running_var, self.weight, self.bias)


class SelectionEmbedding(nn.Module):
    """TSE: the maximum, over the most attended tokens, of a linear map plus a small MLP."""

    def __init__(self, input_width: int, size: int, settings: RdeSettings) -> None:
        super().__init__()
        self.size = size
        width = settings.selection_width
        self.linear = nn.Linear(input_width, width)
        self.first = nn.Linear(input_width, width // 2)
        self.norm = TokenBatchNorm(width // 2, settings.batch_statistics)
        self.second = nn.Linear(width // 2, width)
        self.pool = MaxPooling()

    def forward(self, encoded: TowerOutput, eligible: Tensor) -> Tensor:
        indices, selected = select(encoded.saliency, eligible, self.size)
        tokens = F.normalize(gather_tokens(encoded.tokens, indices).float(), dim=2)
        hidden = self.norm(self.first(tokens).mT, selected[:, None]).mT
        return self.pool(self.linear(tokens) + self.second(hidden.relu()), selected)


class Rde(ClipModel):
    """Global and token-selected embeddings, trained with TAL on the pairs classified as clean."""

    settings: RdeSettings
    clean: Tensor
    released_names = {
        "visul_emb_layer.fc.": "image_selection.linear.",
        "visul_emb_layer.mlp.layers.0.": "image_selection.first.",
        "visul_emb_layer.mlp.bns.0.": "image_selection.norm.",
        "visul_emb_layer.mlp.layers.1.": "image_selection.second.",
        "texual_emb_layer.linear.": "text_selection.linear.",
        "texual_emb_layer.mlp.layers.0.": "text_selection.first.",
        "texual_emb_layer.mlp.bns.0.": "text_selection.norm.",
        "texual_emb_layer.mlp.layers.1.": "text_selection.second.",
    }

    def __init__(self, settings: RdeSettings, data: DataInfo) -> None:
        super().__init__(settings)
        self.image = build_image_tower(settings)
        self.text = build_text_tower(settings, data.vocabulary)
        assert self.image.grid
        rows, columns = self.image.grid
        self.image_selection, self.text_selection = (
            SelectionEmbedding(
                get_joint_width(settings),
                compute_selection_size(settings.selection_ratio, token_count),
                settings,
            )
            for token_count in (rows * columns, settings.context_length - 2)
        )
        # Recomputed before every epoch, so it need not be saved.
        self.register_buffer("clean", torch.ones(sum(data.identity_pairs)), persistent=False)

    def rate_scale(self, parameter: str) -> float:
        if not self.is_pretrained(parameter):
            return self.settings.new_lr_scale
        return self.settings.bias_lr_scale if parameter.endswith("bias") else 1.0

    def decay_scale(self, parameter: str) -> float:
        return 0.0 if parameter.endswith("bias") else 1.0

    def encode_images(self, images: Tensor) -> Features:
        image = self.image(images)
        return {
            "global": image.pooled,
            "selected": self.image_selection(image, get_patch_mask(image)),
        }

    def encode_texts(self, texts: Texts) -> Features:
        text = self.text(texts)
        return {"global": text.pooled, "selected": self.text_selection(text, texts.content)}

    def score(self, texts: Features, images: Features) -> Tensor:
        global_scores, selected_scores = (
            cosine(texts[branch], images[branch]) for branch in _BRANCHES
        )
        return (global_scores + selected_scores) / 2

    def pair_losses(self, batch: Batch, images: Features, texts: Features) -> Features:
        """Return each branch's triplet alignment loss, [B] over the global batch."""
        is_match = same_identity(batch)
        settings = self.settings
        similarities = {
            branch: cosine(batch.gather(texts[branch]), batch.gather(images[branch]))
            for branch in _BRANCHES
        }
        return {
            branch: tal(similarity, is_match, settings.temperature, settings.tal_margin)
            for branch, similarity in similarities.items()
        }

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        """Sum the clean pairs' losses. A noisy pair remains a positive or a negative for the others."""
        clean = self.clean[batch.gather(batch.samples)]
        losses = self.pair_losses(batch, images, texts)
        return {"bge": (clean * losses["global"]).sum(), "tse": (clean * losses["selected"]).sum()}

    def inspect_training_set(self, epoch: int, training_set: TrainingSet) -> None:
        if not self.settings.division:
            return

        def compute_losses(batch: Batch) -> Features:
            random_labels = batch.uniform("division", 1)[:, 0] < 0.5
            losses = self.pair_losses(batch, *self.encode_batch(batch))
            return losses | {"random_labels": random_labels}

        outputs = {
            name: rows.cpu().numpy() for name, rows in training_set.map(compute_losses).items()
        }
        global_labels, selected_labels = (
            classify_clean_pairs(outputs[name], self.settings.mixture_fit) for name in _BRANCHES
        )
        clean = combine_labels(global_labels, selected_labels, outputs["random_labels"])
        self.clean.copy_(torch.from_numpy(clean))
        log.info(
            "Epoch %d: %d of %d pairs are classified as clean.", epoch + 1, clean.sum(), len(clean)
        )

    def explain(self, images: Tensor, texts: Texts) -> dict[str, list[Map]]:
        sizes = self.image_selection.size, self.text_selection.size
        return {
            "tokens": create_selection_maps(self.image(images), self.text(texts), texts, *sizes)
        }
