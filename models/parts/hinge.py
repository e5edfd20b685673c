"""The bidirectional ranking loss (Faghri et al., 2017), summed over the batch.

Scores are [captions, images] with matches on the diagonal. `same` marks every pair of one
identity: another caption of the same image is never a negative.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.model import distributed
from harness.model.module import Texts

from .packing import Packing


def hinge(scores: Tensor, same: Tensor, margin: float, hardest: bool) -> Tensor:
    """Return the bidirectional hinge loss over all negatives, or only the `hardest` of each query."""
    positive = scores.diagonal()
    image_violations = (margin + scores - positive[:, None]).clamp(min=0).masked_fill(same, 0)
    caption_violations = (margin + scores - positive).clamp(min=0).masked_fill(same, 0)
    if hardest:
        return image_violations.max(1).values.sum() + caption_violations.max(0).values.sum()
    return image_violations.sum() + caption_violations.sum()


def mine_hardest_pairs(scores: Tensor, same: Tensor) -> tuple[Tensor, Tensor]:
    """Return the caption and image indices of the 3B pairs with a hardest-negative gradient.

    They are the B positives, each caption's hardest image, and each image's hardest caption.
    """
    negatives = scores.masked_fill(same, -torch.inf)
    diagonal = torch.arange(len(scores), device=scores.device)
    return torch.cat([diagonal, diagonal, negatives.argmax(0)]), torch.cat(
        [diagonal, negatives.argmax(1), diagonal]
    )


def compute_mined_hinge(scores: Tensor, same: Tensor, margin: float) -> Tensor:
    """Return the hardest-negative loss from the `scores` [3B] of the pairs of `mine_hardest_pairs`.

    The direct form is `hinge(..., hardest=True)` on the full score matrix.
    """
    positive = scores[: len(same)]
    negatives = scores[len(same) :].view(2, -1)
    return (margin + negatives - positive).clamp(min=0).masked_fill(same.all(1), 0).sum()


def compute_word_region_hinge(
    all_pairs: Callable[[Tensor, Packing, Tensor], Tensor],
    paired: Callable[[Tensor, Tensor, Tensor], Tensor],
    words: Tensor,
    texts: Texts,
    regions: Tensor,
    same: Tensor,
    margin: float,
    hardest: bool,
) -> Tensor:
    """Return `hinge` for an expensive word-region score.

    The direct form is `hinge(all_pairs(words, packing, regions), same, margin, hardest)`. With
    `hardest`, this form mines the negatives without autograd, and recomputes only 3B pairs with it.

    `words` and `regions` are this rank's, and each rank scores a shard of the pairs. `all_pairs`
    takes words, their packing and regions; `paired` takes words, their mask and each caption's
    regions.
    """
    regions = distributed.all_gather(regions)
    packing = Packing.of(texts.valid, texts.capacity)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not hardest):
        scores = distributed.all_gather(all_pairs(words, packing, regions))
    if not hardest:
        return hinge(scores, same, margin, False)
    captions, images = map(distributed.get_shard, mine_hardest_pairs(scores, same))
    words, valid = (
        distributed.all_gather(x).index_select(0, captions) for x in (words, packing.valid)
    )
    scores = paired(words, valid, regions.index_select(0, images))
    return compute_mined_hinge(distributed.all_gather(scores), same, margin)
