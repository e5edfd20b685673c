"""The fine-grained cross-dimensional semantic dependency branch (Eq. 1-7 and 12-14)."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parts.packing import Packing

_EPSILON = 1e-8
_BAND_ROWS = 128


class DimensionDependency(nn.Module):
    """The learned sparse dependencies between embedding dimensions (Eq. 1-6)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width))
        self.alpha = nn.Parameter(2.5 + 0.1 * torch.randn(width, 1))
        self.log_gamma = nn.Parameter(torch.tensor(4.0))

    def forward(self) -> Tensor:
        """Return the [d, d] dependency matrix A of Eq. 7, in fp32: bf16 would change it by 5%."""
        p = self.weight.sigmoid()  # Eq. 3
        threshold = p.mean(1, keepdim=True) + self.alpha * p.std(1, keepdim=True)  # Eq. 4
        # tanh is 1 long before the bound, which only keeps exp and its gradient finite.
        gate = (self.log_gamma.exp() * (p - threshold)).clamp(max=10).exp().tanh()  # Eq. 5
        return F.normalize(gate * p, dim=1)


class FineBranch(nn.Module):
    """Word-region matching with cross-dimensional dependencies.

    Shapes: G images of P regions, and N packed words that belong to T captions. `a` is the matrix
    A, or None without dependencies. The direct form of Eq. 7, for a word u and its attended region
    context c, is `z = A @ (u * c)` and `score = z.sum() / z.norm()`. The benchmarks'
    `compute_fine_scores` implements it.
    """

    def __init__(self, width: int, cross_dimension: bool) -> None:
        super().__init__()
        self.dependency = DimensionDependency(width) if cross_dimension else None
        self.log_lambda = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def compute_dependency_matrix(self) -> Tensor | None:
        """Return the dependency matrix A, or None if `model.cross_dimension` is false."""
        return self.dependency() if self.dependency else None

    def attention(self, products: Tensor, members: Tensor) -> Tensor:
        """Return Eq. 13's attention weights beta [G, P, N] for Eq. 12's `products` [G, P, N].

        `members` [T, N] is 1 where a word belongs to a caption. The direct form loops over the
        captions: `(lambda * F.normalize(logits, dim=words)).softmax(regions)`. Here two products
        with `members` give every caption's norms at once.
        """
        logits = F.leaky_relu(products.tanh() if self.dependency else products, 0.1)
        with torch.autocast(products.device.type, enabled=False):
            norms = (logits.square() @ members.mT @ members + _EPSILON**2).sqrt()
        # Padding belongs to no caption and has a norm near 0, so it gets a scale of 0.
        scale = self.log_lambda.exp() * members.sum(-2, keepdim=True)
        return (logits * scale / norms).softmax(1)

    def all_pairs(
        self, words: Tensor, packing: Packing, regions: Tensor, a: Tensor | None
    ) -> Tensor:
        """Return the [T, G] scores of Eq. 14, for `words` [T, L, d] and `regions` [G, P, d].

        The direct form is the mean of `z.sum() / z.norm()` over a caption's words, pair by pair.
        This form skips the padding and processes the images in blocks.
        """
        words = packing.pack(words)
        members = packing.get_membership_matrix()
        weighted_words = _weight_words(words, a)
        factors = _factorize_dependencies(a, len(words) * len(regions))
        word_scores = []
        # A CPU is fastest when a block stays in its cache, a GPU when kernels are few.
        max_block_elements = 1 << (21 if words.is_cpu else 27)
        for block in regions.split(max(1, max_block_elements // words.numel())):
            products = (block @ weighted_words.T).float()
            beta = self.attention(products, members)
            word_scores.append(
                _compute_word_scores(
                    products, beta, _compute_z_norms(words, beta.mT @ block, factors)
                )
            )
        with torch.autocast(words.device.type, enabled=False):
            return members @ torch.cat(word_scores).T / members.sum(1, keepdim=True)

    def compute_paired_attention(
        self, words: Tensor, valid: Tensor, regions: Tensor, a: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the products (Eq. 12) and beta (Eq. 13) of caption i and image i, each [B, P, L]."""
        products = (regions @ _weight_words(words, a).mT).float()
        return products, self.attention(products, valid[:, None].float())

    def paired(self, words: Tensor, valid: Tensor, regions: Tensor, a: Tensor | None) -> Tensor:
        """Return the [B] scores of Eq. 14 for caption i and image i: the diagonal of `all_pairs`."""
        products, beta = self.compute_paired_attention(words, valid, regions, a)
        packing = Packing.of(valid)
        factors = [] if a is None else [a]
        norms = _compute_z_norms(packing.pack(words), packing.pack(beta.mT @ regions), factors)
        word_scores = _compute_word_scores(
            products, beta, packing.unpack(norms).masked_fill(~valid, 1)
        )
        return (word_scores * valid).sum(1) / valid.sum(1)


def _weight_words(words: Tensor, a: Tensor | None) -> Tensor:
    """Scale `words` by A's column sums, which turns Eq. 12 into a dot product.

    The direct form for a word w and a region r, `(A @ (w * r)).sum()`, equals `(w * A.sum(0)) @ r`.
    """
    return words if a is None else words * a.sum(0)


def _factorize_dependencies(a: Tensor | None, vector_count: int) -> list[Tensor]:
    """Return row bands of a matrix R such that `(R @ x).norm()` equals the direct `(A @ x).norm()`.

    These norms are nearly all of the branch's arithmetic. With A = QR, the bands of the triangular
    R omit their leading zeros, which saves 44% of the work. The result is `[a]` if `vector_count`
    is too small to amortize the factorization, on a GPU, where it takes longer than the products,
    and if a gradient is required, since that of QR is unstable.
    """
    if a is None:
        return []
    is_qr_faster = a.is_cpu and len(a) > _BAND_ROWS and vector_count > 4 * len(a)
    if not is_qr_faster or (a.requires_grad and torch.is_grad_enabled()):
        return [a]
    r = torch.linalg.qr(a.detach(), mode="r").R
    return [
        r[start : start + _BAND_ROWS, start:].contiguous() for start in range(0, len(r), _BAND_ROWS)
    ]


def _compute_z_norms(words: Tensor, contexts: Tensor, factors: list[Tensor]) -> Tensor:
    """Return the norm of Eq. 7's z, whose direct form is `(A @ (word * context)).norm()`.

    Without `factors` it is the norm of the context. Otherwise `contexts` is modified in place.
    """
    compute_norm = partial(torch.linalg.vector_norm, dim=-1, dtype=torch.float32)
    if not factors:
        return compute_norm(contexts)
    products = contexts.mul_(words.to(contexts.dtype))
    return compute_norm(
        torch.stack(
            [compute_norm(products[..., -factor.shape[1] :] @ factor.T) for factor in factors], -1
        )
    )


def _compute_word_scores(products: Tensor, beta: Tensor, norms: Tensor) -> Tensor:
    """Return each word's score of Eq. 7, whose direct form is `z.sum() / z.norm()`.

    `z.sum()` is linear in the context, so it is the `beta`-weighted sum of Eq. 12's `products`.
    """
    return (beta * products).sum(1) / norms.clamp(min=_EPSILON)
