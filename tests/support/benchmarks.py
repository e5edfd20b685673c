"""The benchmarks of `harness doctor --speed`, at reduced sizes."""

from dataclasses import replace

from harness_models.speed import benchmarks, reference_clip

_ENCODERS = {"model.encoder_width": 16, "model.encoder_heads": 2, "model.encoder_layers": 1}
_CLIP = _ENCODERS | {"model.image_size": (32, 16), "model.interaction_layers": 1}
_CDGCN = {"model.joint_width": 16, "train.batch_size": 8}
SMALL = {
    "deaan": replace(benchmarks.DEAAN, words=100, settings=_CLIP),
    "irra": replace(benchmarks.IRRA, words=100, settings=_CLIP),
    "cdgcn-bigru": replace(benchmarks.CDGCN_BIGRU, words=100, settings=_CDGCN),
    "cdgcn": replace(benchmarks.CDGCN, words=100, settings=_CDGCN | _ENCODERS),
}
CUSTOM_BENCHMARK = SMALL["deaan"]


def _compute_perturbed_losses(model, batch):
    losses = reference_clip.compute_irra_losses(model, batch)
    return losses | {"id": 1.1 * losses["id"]}


WRONG = replace(SMALL["irra"], plain_losses=_compute_perturbed_losses)
