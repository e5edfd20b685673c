"""The `Benchmark` of each model family, at its paper's size."""

from pathlib import Path
from typing import Any

from harness.model.benchmark import Benchmark, Part

from ..baselines.irra_settings import IrraSettings
from ..baselines.zero_shot_settings import ZeroShotSettings
from ..cdgcn.presets import CdgcnBiGru
from ..cdgcn.settings import CdgcnSettings
from ..deaan.settings import DeaanSettings
from . import reference_cdgcn, reference_clip
from .suite_steps import SUITE_STEP_COUNTS

_CLIP_VOCABULARY_SIZE = 49_409


def _write_bert_config(directory: Path) -> dict[str, Any]:
    from transformers import BertConfig

    BertConfig().save_pretrained(directory)
    return {"model.bert": str(directory)}


DEAAN = Benchmark(
    "DEAAN",
    DeaanSettings,
    _CLIP_VOCABULARY_SIZE,
    reference_clip.compute_deaan_scores,
    reference_clip.compute_deaan_losses,
    cpu_batch_size=8,
    suite_steps=SUITE_STEP_COUNTS["deaan"],
)
IRRA = Benchmark(
    "IRRA",
    IrraSettings,
    _CLIP_VOCABULARY_SIZE,
    reference_clip.compute_global_scores,
    reference_clip.compute_irra_losses,
    cpu_batch_size=8,
    suite_steps=SUITE_STEP_COUNTS["irra"],
)
ZERO_SHOT = Benchmark(
    "Zero-shot CLIP", ZeroShotSettings, _CLIP_VOCABULARY_SIZE, reference_clip.compute_global_scores
)
CDGCN_BIGRU = Benchmark(
    "CDGCN with a BiGRU",
    CdgcnBiGru,
    8_000,
    reference_cdgcn.compute_scores,
    reference_cdgcn.compute_losses,
    plain_has_autocast=False,
    part=Part(
        "CDGCN's fine branch",
        reference_cdgcn.create_fast_fine_loss,
        reference_cdgcn.create_reference_fine_loss,
    ),
    suite_steps=SUITE_STEP_COUNTS["bigru"],
)
CDGCN = Benchmark(
    "CDGCN with BERT",
    CdgcnSettings,
    30_522,
    reference_cdgcn.compute_scores,
    reference_cdgcn.compute_losses,
    plain_has_autocast=False,
    files=_write_bert_config,
    suite_steps=SUITE_STEP_COUNTS["bert"],
)
