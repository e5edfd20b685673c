"""A t-SNE plot of the embeddings, with k-means clusters (CDGCN's Figure 6)."""

import numpy as np
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.manifold import TSNE

from harness.errors import InvalidInputError
from harness.inference.gallery import Gallery
from harness.model.module import Features
from harness.reporting.document import Figure
from harness.reporting.plots.style import PAGE_WIDTH, PRIMARY_COLOUR, create_figure, render_figure

_MAX_IMAGES = 1000
_MAX_CLUSTERS = 40


def _pool_features(features: Features) -> np.ndarray:
    """Return the normalized global feature or, for a model that has only tokens, their mean."""
    if "global" in features:
        vectors = features["global"]
    elif {"tokens", "valid"} <= features.keys():
        vectors = (features["tokens"] * features["valid"][:, :, None]).sum(1)
    else:
        raise InvalidInputError(
            "t-SNE needs a model whose features include `global`, or `tokens` and `valid`."
        )
    return F.normalize(vectors, dim=1).cpu().numpy()


def _project_to_2d(vectors: np.ndarray) -> np.ndarray:
    return TSNE(perplexity=min(30, len(vectors) / 3), random_state=0).fit_transform(vectors)


def draw_tsne(gallery: Gallery) -> Figure:
    captioned, first_captions = np.unique(gallery.split.caption_images, return_index=True)
    image_indices = captioned[:_MAX_IMAGES]
    captions = first_captions[:_MAX_IMAGES]
    if len(image_indices) < 4:
        raise InvalidInputError("t-SNE needs at least four images.")
    model_scorer = gallery.retriever.model_scorer
    images = _pool_features(gallery.get_image_features(image_indices))
    blocks = np.array_split(captions, -(-len(captions) // model_scorer.block_size))
    texts = np.concatenate(
        [_pool_features(model_scorer.encode_texts(gallery.reader, block)) for block in blocks]
    )
    image_points = _project_to_2d(images)
    joint_points = _project_to_2d(np.concatenate([images, texts]))
    clusters = KMeans(min(_MAX_CLUSTERS, max(2, len(images) // 10)), random_state=0).fit(
        image_points
    )
    with create_figure(PAGE_WIDTH, 3.3) as figure:
        left, right = figure.subplots(1, 2, subplot_kw={"xticks": [], "yticks": []})
        left.scatter(*image_points.T, c=clusters.labels_ % 20, cmap="tab20", s=7, vmin=0, vmax=19)
        for number, centre in enumerate(clusters.cluster_centers_, 1):
            left.annotate(str(number), centre, ha="center", va="center", weight="bold")
        left.set_title(
            f"t-SNE of {len(images):,} images, in {clusters.n_clusters} k-means clusters"
        )
        right.scatter(*joint_points[: len(images)].T, s=7, color=PRIMARY_COLOUR, label="images")
        right.scatter(
            *joint_points[len(images) :].T,
            s=7,
            color="#e08214",
            marker="x",
            lw=0.7,
            label="captions",
        )
        right.set_title("The images with one caption each")
        right.legend(frameon=True)
        for axes in (left, right):
            axes.set(xlabel="t-SNE 1", ylabel="t-SNE 2")
        return render_figure(figure, "t-SNE of the features", "tsne")
