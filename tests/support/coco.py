"""Synthetic captions with COCO's 5K test ids, and reference metrics from `eccv_caption`."""

import json
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "failed to import")
    from eccv_caption import Metrics

_DEPTH = 50  # no query has more matches


@cache
def get_reference_metrics():
    return Metrics()


def get_test_ids():
    """Return the caption ids and the image ids, with five captions per image."""
    captions = get_reference_metrics().coco_ids
    return captions, np.array(
        [get_reference_metrics().coco_gts["t2i"][caption][0] for caption in captions[::5]]
    )


def write_annotations(root, order=None):
    """Write Karpathy's file with the images in `order`. Return the ids in file order."""
    captions, images = get_test_ids()
    order = np.arange(len(images)) if order is None else order
    captions = captions.reshape(-1, 5)[order]
    images = images[order]
    entries = [
        {
            "filepath": "val2014",
            "filename": f"{image}.jpg",
            "split": "test",
            "cocoid": image,
            "sentids": caption_ids,
            "sentences": [
                {"raw": f"caption {caption_id}", "sentid": caption_id} for caption_id in caption_ids
            ],
        }
        for image, caption_ids in zip(images.tolist(), captions.tolist(), strict=True)
    ]
    Path(root).mkdir(parents=True, exist_ok=True)
    Path(root, "dataset_coco.json").write_text(json.dumps({"images": entries}))
    return captions.ravel(), images


def compute_reference_metrics(scores, captions, images):
    """Return the reference metrics in percent, by protocol and (direction, metric name)."""

    def retrieve_top_ids(rows, queries, gallery):
        best = torch.from_numpy(rows).topk(_DEPTH).indices.numpy()
        return dict(zip(queries.tolist(), gallery[best].tolist(), strict=True))

    ranked = {
        "t2i": retrieve_top_ids(scores, captions, images),
        "i2t": retrieve_top_ids(scores.T, images, captions),
    }
    eccv = get_reference_metrics().eccv_metrics(ranked, "all")
    metrics = {
        "eccv": {"mAP@R": eccv["eccv_map_at_r"], "R-P": eccv["eccv_rprecision"]},
        "cxc": {},
    }
    for k in (1, 5, 10):
        metrics["eccv"][f"R@{k}"] = get_reference_metrics().eccv_recalls(ranked, "all", k)
        metrics["cxc"][f"R@{k}"] = get_reference_metrics().cxc_recalls(ranked, "all", k)
    return {
        protocol: {
            (direction, name): 100 * value[direction]
            for name, value in protocol_metrics.items()
            for direction in ranked
        }
        for protocol, protocol_metrics in metrics.items()
    }
