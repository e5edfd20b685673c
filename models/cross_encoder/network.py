"""The cross-encoder of BLIP (Li et al., 2022) and RaSa (Bai et al., 2023).

A dual encoder selects candidates, and the text tower scores each again while it attends to the
image. RaSa's loss is

    0.5 contrast + matching + 0.5 relation + masked token + 0.5 replaced token

and BLIP's is `contrast + matching`. B is this rank's batch size, and L the captions' padded length.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from harness.model.lora import apply_lora
from harness.model.module import Batch, Features, Model, Texts, TrainingSet
from harness.model.original_names import StateDict
from harness.model.spec import DataInfo

from ..parts.packing import Packing
from . import weights
from .captions import CaptionEditor, CaptionTable, get_predicted_mask
from .layouts import IMAGE_POSITIONS
from .losses import (
    compute_class_losses,
    compute_distilled_losses,
    compute_global_mean,
    compute_logits,
    sample_negatives,
    sample_tokens,
)
from .momentum import MovingAverage, Queue
from .settings import TEMPERATURE_RANGE, BlipSettings
from .towers import ImageTower, TextTower, build_mlm_head

_RASA_HEADS = ("relation_head.", "replaced_token_head.")


class CrossEncoder(Model):
    alpha: Tensor
    """The current weight of the moving average's prediction in a target."""

    strict_modules = ("image.", "text.")
    always_stored = (IMAGE_POSITIONS,)
    dataset_specific = ("average.", "queue.", "alpha")
    training_only = (
        *dataset_specific,
        *_RASA_HEADS,
        *("mlm_head.", "temperature"),
        *weights.RELEASE_TRAINING_PREFIXES,
    )

    def __init__(self, settings: BlipSettings, data: DataInfo) -> None:
        super().__init__()
        self.settings = settings
        self.vocabulary = data.vocabulary
        self.ignored_tensors = settings.ignored_tensors or ()
        self.editor = CaptionEditor(data.vocabulary, settings.removed_punctuation)
        self.image = ImageTower(settings)
        self.text = TextTower(settings, data.vocabulary, self.image.width)
        cross_attention = [
            layer.crossattention for layer in self.text.layers[self.text.fusion_start :]
        ]
        new_layers = [self.text.projection, *(() if settings.checkpoint_path else cross_attention)]
        apply_lora(settings, "image", self.image, new_modules=[self.image.projection])
        apply_lora(settings, "text", self.text, new_modules=new_layers)
        width = self.text.config.hidden_size
        self.matching_head = nn.Linear(width, 2)

        self.temperature = nn.Parameter(torch.tensor(settings.initial_temperature))
        self.average = MovingAverage()
        self.queue = Queue(settings.queue_size, settings.embedding_width)
        self.register_buffer("alpha", torch.zeros(()))
        if settings.redraw_rate:
            self.captions = CaptionTable(data.identity_pairs, settings.context_length)
        if settings.relation_weight:
            self.relation_head = nn.Linear(width, 2)
        if settings.masked_token_weight:
            self.mlm_head = build_mlm_head(self.text)
        if settings.replaced_token_weight:
            self.replaced_token_head = nn.Linear(width, 2)

    # Retrieval

    def encode_images(self, images: Tensor) -> Features:
        return {"global": self.image(images)["global"]}

    def encode_texts(self, texts: Texts) -> Features:
        return self.text(self.editor.remove_punctuation(texts))

    def encode_rerank_images(self, images: Tensor) -> Features:
        return self.image(images)

    def rerank_pairs(self, texts: Features, images: Features) -> Tensor:
        """Return the logit of a match, for one image per caption or one image for all."""
        lengths = texts["lengths"]
        states = texts["states"][:, : int(lengths.max())]
        fused = self.text.fuse(states, lengths, images["tokens"], int(lengths.sum()))
        scores = self.matching_head(fused[:, 0])[:, 1]
        if self.settings.add_cosine:
            scores = scores + (texts["global"] * images["global"]).sum(1)
        return scores

    # Losses

    def encode_batch(self, batch: Batch) -> tuple[Features, Features]:
        """Return the towers' features, and those of their moving averages under `average_*`."""
        settings = self.settings
        captions, extras = batch.texts, {}
        if settings.redraw_rate:
            captions, extras["is_redrawn"] = self.captions.redraw(batch, settings.redraw_rate)
        second_view = batch.images
        if settings.average_flip:
            is_flipped = batch.uniform("average flip", 1)[..., None, None] < settings.average_flip
            second_view = torch.where(is_flipped, second_view.flip(3), second_view)
        average_images = self.average.call(self, self.image, second_view)
        average_texts = self.average.call(self, self.encode_texts, captions)
        return (
            self.image(batch.images) | {f"average_{k}": v for k, v in average_images.items()},
            self.encode_texts(captions) | {"average_global": average_texts["global"]} | extras,
        )

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        settings = self.settings
        contrast = self.compute_contrast_loss(batch, images, texts)
        matching, positives = self.compute_matching_loss(batch, images, texts)
        terms = {"contrast": settings.contrast_weight * contrast, "matching": matching}
        if settings.relation_weight:
            losses = compute_class_losses(self.relation_head(positives), texts["is_redrawn"])
            terms["relation"] = settings.relation_weight * batch.gather(losses).mean()
        own_captions = self.editor.remove_punctuation(batch.texts)  # never the redrawn ones
        if settings.masked_token_weight:
            loss = self.compute_masked_token_loss(batch, images, own_captions)
            terms["masked token"] = settings.masked_token_weight * loss
        if settings.replaced_token_weight:
            loss = self.compute_replaced_token_loss(batch, images, own_captions)
            terms["replaced token"] = settings.replaced_token_weight * loss
        return terms

    def get_temperature(self) -> Tensor:
        """Return the temperature within its range. Its gradient does not vanish at a bound."""
        excess = self.temperature - self.temperature.clamp(*TEMPERATURE_RANGE)
        return self.temperature - excess.detach()

    def compute_contrast_loss(self, batch: Batch, images: Features, texts: Features) -> Tensor:
        """Contrast each embedding with the moving average's, of the global batch and the queue.

        The hard target is uniform over the candidates of the same identity.
        """
        sides = {"images": images, "texts": texts}
        candidates = {
            name: self.queue.prepend(name, batch.gather(features["average_global"]))
            for name, features in sides.items()
        }
        identities = self.queue.prepend("identities", batch.gather(batch.identities))
        is_match = batch.identities[:, None] == identities
        hard_targets = is_match / is_match.sum(1, keepdim=True)
        directions = [("images", "texts"), ("texts", "images")]
        if self.settings.intra_modal:
            directions += [("images", "images"), ("texts", "texts")]
        losses = []
        for query_side, candidate_side in directions:
            logits, average_logits = (
                compute_logits(
                    sides[query_side][key], candidates[candidate_side], self.get_temperature()
                )
                for key in ("global", "average_global")
            )
            losses.append(
                compute_distilled_losses(logits, hard_targets, average_logits, self.alpha)
            )
        return batch.gather(torch.stack(losses, 1)).mean()

    def compute_matching_loss(
        self, batch: Batch, images: Features, texts: Features
    ) -> tuple[Tensor, Tensor]:
        """Classify each pair, its image with a hard negative caption, and the reverse.

        Return the loss, and the fused first token [B, d] of the positive pairs.
        """
        is_match = batch.identities[:, None] == batch.gather(batch.identities)

        @torch.no_grad()
        def draw_negatives(queries: Features, candidates: Features, purpose: str) -> Tensor:
            gathered = batch.gather(candidates["global"])
            logits = compute_logits(queries["global"], gathered, self.get_temperature())
            return sample_negatives(logits, is_match, batch.uniform(purpose, len(gathered)))

        def fuse(states: Tensor, lengths: Tensor, image_tokens: Tensor) -> Tensor:
            # The negatives' lengths are not known on the host, so only the padded size is a bound.
            capacity = batch.texts.capacity and states.shape[:2].numel()
            return self.text.fuse(states, lengths, image_tokens, capacity)[:, 0]

        negative_captions = draw_negatives(images, texts, "negative caption")
        negative_images = draw_negatives(texts, images, "negative image")
        # An image's own caption and its negative are consecutive, and share its keys and values.
        states, lengths = (
            torch.stack([rows, batch.gather(rows)[negative_captions]], 1).flatten(0, 1)
            for rows in (texts["states"], texts["lengths"])
        )
        with_own_image = fuse(states, lengths, images["tokens"]).unflatten(0, (-1, 2))
        with_negative_image = fuse(
            texts["states"], texts["lengths"], batch.gather(images["tokens"])[negative_images]
        )
        fused = torch.cat([with_own_image, with_negative_image[:, None]], 1)  # [B, 3, d]
        is_positive = (torch.arange(3, device=fused.device) == 0).expand(len(fused), 3)
        losses = compute_class_losses(self.matching_head(fused), is_positive)
        has_negative = ~is_match.all(1, keepdim=True)
        return compute_global_mean(batch, losses, is_positive | has_negative), fused[:, 0]

    def compute_masked_token_loss(self, batch: Batch, images: Features, texts: Texts) -> Tensor:
        """Predict the masked tokens of `texts`, with the image."""
        rate = self.settings.masked_token_rate
        masked, is_selected = self.editor.mask(batch, texts, rate, "masked token")
        logits = self.predict_tokens(masked, images["tokens"])
        soft_logits = self.average.call(self, self.predict_tokens, masked, images["average_tokens"])
        packing = Packing.of(texts.valid, texts.capacity)
        hard_targets = torch.zeros_like(logits, dtype=torch.float32)
        hard_targets.scatter_(1, packing.pack(texts.tokens)[:, None], 1)
        losses = compute_distilled_losses(logits, hard_targets, soft_logits, self.alpha)
        return compute_global_mean(batch, packing.unpack(losses), is_selected)

    def compute_replaced_token_loss(self, batch: Batch, images: Features, texts: Texts) -> Tensor:
        """Let the moving average rewrite the masked `texts`, and detect the tokens that changed."""
        rate = self.settings.replaced_token_rate
        masked, _ = self.editor.mask(batch, texts, rate, "replaced token")
        soft_logits = self.average.call(self, self.predict_tokens, masked, images["average_tokens"])
        packing = Packing.of(texts.valid, texts.capacity)
        uniform = packing.pack(batch.uniform("sampled token", texts.tokens.shape[1]))
        sampled = packing.unpack(sample_tokens(soft_logits, uniform))
        is_predicted = get_predicted_mask(texts)
        rewritten = texts._replace(tokens=torch.where(is_predicted, sampled, texts.tokens))
        logits = self.replaced_token_head(self.fuse_captions(rewritten, images["tokens"]))
        losses = compute_class_losses(logits, rewritten.tokens != texts.tokens)
        return compute_global_mean(batch, losses, is_predicted)

    def fuse_captions(self, texts: Texts, image_tokens: Tensor) -> Tensor:
        """Return the [B, L, d] states of `texts` after all layers, with `image_tokens` [B, N, d]."""
        states = self.text.compute_fusion_input(texts)
        return self.text.fuse(states, texts.lengths, image_tokens, texts.capacity)

    def predict_tokens(self, texts: Texts, image_tokens: Tensor) -> Tensor:
        """Return the [T, vocabulary] logits of the packed tokens of `texts`."""
        packing = Packing.of(texts.valid, texts.capacity)
        return self.mlm_head(packing.pack(self.fuse_captions(texts, image_tokens)))

    # Training state and weights

    def start_epoch(self, epoch: int) -> None:
        self.average.start(self)

    def inspect_training_set(self, epoch: int, training_set: TrainingSet) -> None:
        if self.settings.redraw_rate:
            self.captions.fill(training_set)

    def after_optimizer_step(self, epochs: float) -> None:
        self.average.update(self, self.settings.momentum)
        self.queue.advance()
        self.alpha.fill_(self.settings.distillation * min(1.0, epochs))

    def rate_scale(self, parameter: str) -> float:
        settings = self.settings
        is_added = parameter.startswith(_RASA_HEADS) or (
            settings.starts_from_clip and weights.is_added_to_clip_and_bert(parameter)
        )
        return settings.added_lr_scale if settings.pretrained and is_added else 1.0

    def decay_scale(self, parameter: str) -> float:
        return float(self.settings.decay_vectors or self.get_parameter(parameter).ndim != 1)

    def blocks(self) -> Iterable[nn.Module]:
        return [*self.image.layers, *self.text.layers]

    def load_pretrained(self) -> list[str]:
        return weights.load_pretrained(self) if self.settings.pretrained else []

    def adapt_weights(self, given: StateDict, settings: dict[str, Any] | None) -> StateDict:
        return weights.adapt_weights(self, given, settings)
