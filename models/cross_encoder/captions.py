"""Changes to tokenized captions: removal of punctuation, masking, and RaSa's redrawing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model.module import Batch, Features, Texts, TrainingSet
from harness.model.rng import draw_tokens
from harness.model.spec import Vocabulary


def get_valid_mask(lengths: Tensor, width: int) -> Tensor:
    """Return the [B, `width`] mask that is false on padding."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def get_predicted_mask(texts: Texts) -> Tensor:
    """Return the [B, L] mask of the tokens that a loss may predict: all but the first."""
    return F.pad(texts.valid[:, 1:], (1, 0))


class CaptionEditor(nn.Module):
    is_punctuation: Tensor
    ordinary_ids: Tensor

    def __init__(self, vocabulary: Vocabulary, punctuation: str) -> None:
        super().__init__()
        self.mask_id = vocabulary.mask
        marks = set(punctuation)
        is_punctuation = torch.tensor([piece in marks for piece in vocabulary.pieces])
        self.register_buffer("is_punctuation", is_punctuation, persistent=False)
        self.register_buffer("ordinary_ids", torch.tensor(vocabulary.ordinary()), persistent=False)

    def remove_punctuation(self, texts: Texts) -> Texts:
        """Return `texts` without the punctuation marks, each of which is a token for BERT."""
        is_removed = self.is_punctuation[texts.tokens] & texts.content
        order = is_removed.byte().argsort(dim=1, stable=True)
        lengths = texts.lengths - is_removed.sum(1)
        return texts._replace(tokens=texts.tokens.gather(1, order), lengths=lengths)

    def mask(self, batch: Batch, texts: Texts, rate: float, purpose: str) -> tuple[Texts, Tensor]:
        """Select each token with probability `rate`. Return the new captions and the selection.

        Of the selected tokens, 80% are masked, 10% are replaced at random and 10% are kept.
        """
        width = texts.tokens.shape[1]
        draws = batch.uniform(purpose, width) / rate
        is_selected = get_predicted_mask(texts) & (draws < 1)
        random_ids = draw_tokens(batch.uniform(f"{purpose} ids", width), self.ordinary_ids)
        tokens = torch.where(is_selected & (draws < 0.9), random_ids, texts.tokens)
        tokens = tokens.masked_fill(is_selected & (draws < 0.8), self.mask_id)
        return texts._replace(tokens=tokens), is_selected


class CaptionTable(nn.Module):
    """All training captions, sorted by identity. It is filled before every epoch, and not saved."""

    tokens: Tensor
    lengths: Tensor
    counts: Tensor
    starts: Tensor

    def __init__(self, identity_pairs: list[int], context_length: int) -> None:
        super().__init__()
        counts = torch.tensor(identity_pairs, dtype=torch.long)
        buffers = {
            "tokens": torch.zeros(sum(identity_pairs), context_length, dtype=torch.int32),
            "lengths": torch.zeros(sum(identity_pairs), dtype=torch.long),
            "counts": counts,
            "starts": counts.cumsum(0) - counts,
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def _pad_tokens(self, texts: Texts) -> Tensor:
        """Return the tokens of `texts`, padded with zeros to the table's width."""
        padding = self.tokens.shape[1] - texts.tokens.shape[1]
        return F.pad(texts.tokens * texts.valid, (0, padding))

    def fill(self, training_set: TrainingSet) -> None:
        def read_captions(batch: Batch) -> Features:
            tokens = self._pad_tokens(batch.texts)
            return {"tokens": tokens, "lengths": batch.texts.lengths, "identity": batch.identities}

        rows = training_set.map(read_captions)
        order = rows["identity"].argsort(stable=True)
        self.tokens.copy_(rows["tokens"][order])
        self.lengths.copy_(rows["lengths"][order])

    def redraw(self, batch: Batch, rate: float) -> tuple[Texts, Tensor]:
        """Redraw each caption with probability `rate` from those of its identity.

        Return the captions, and a [B] mask of those that now have another text.
        """
        texts = batch.texts
        chance, choice = batch.uniform("redraw", 2).unbind(1)
        offsets = (choice.double() * self.counts[batch.identities]).long()
        rows = self.starts[batch.identities] + offsets
        is_redrawn = (chance < rate) & (self.lengths[rows] > 0)  # an unfilled table has none
        original = self._pad_tokens(texts)
        tokens = torch.where(is_redrawn[:, None], self.tokens[rows], original)
        lengths = torch.where(is_redrawn, self.lengths[rows], texts.lengths)
        redrawn = Texts(tokens, lengths, capacity=texts.capacity and tokens.numel())
        return redrawn, (tokens != original).any(1)
