"""A benchmark harness for image-text retrieval. docs/python.md describes the names in `__all__`.

Names are imported at first use, so that the command line starts without PyTorch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

_NAMES_BY_MODULE = {
    "api": ["evaluate", "load", "plan", "report", "results", "run"],
    "api.outputs": ["FailedTrialsError", "PlanResult", "ReportResult"],
    "data.corpus": ["Corpus", "Entry", "assemble"],
    "data.dataset": ["Dataset"],
    "errors": ["InvalidInputError", "MissingDataError", "TrialError"],
    "inference.retriever": ["Retriever"],
    "model.benchmark": ["Benchmark"],
    "model.lora": ["apply_lora"],
    "model.lora_settings": ["LoraSettings"],
    "model.module": ["Batch", "Features", "Map", "Model", "Texts", "TrainingSet", "cosine"],
    "model.spec": ["DataInfo", "ModelSettings", "Needs", "Pixels", "Regions", "Vocabulary"],
    "settings": [
        "Before",
        "Count",
        "MayBeFile",
        "Positive",
        "TrainSettings",
        "UnitInterval",
        "Weight",
    ],
}
__all__ = [
    "Batch",
    "Before",
    "Benchmark",
    "Corpus",
    "Count",
    "DataInfo",
    "Dataset",
    "Entry",
    "FailedTrialsError",
    "Features",
    "InvalidInputError",
    "LoraSettings",
    "Map",
    "MayBeFile",
    "MissingDataError",
    "Model",
    "ModelSettings",
    "Needs",
    "Pixels",
    "PlanResult",
    "Positive",
    "Regions",
    "ReportResult",
    "Retriever",
    "Texts",
    "TrainSettings",
    "TrainingSet",
    "TrialError",
    "UnitInterval",
    "Vocabulary",
    "Weight",
    "apply_lora",
    "assemble",
    "cosine",
    "evaluate",
    "load",
    "plan",
    "report",
    "results",
    "run",
]

# PyTorch reads this as it is imported. Without it, some eager operations on a GPU go through Triton,
# which needs a C compiler and Python's headers.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")

if TYPE_CHECKING:
    from harness.api import evaluate, load, plan, report, results, run
    from harness.api.outputs import FailedTrialsError, PlanResult, ReportResult
    from harness.data.corpus import Corpus, Entry, assemble
    from harness.data.dataset import Dataset
    from harness.errors import InvalidInputError, MissingDataError, TrialError
    from harness.inference.retriever import Retriever
    from harness.model.benchmark import Benchmark
    from harness.model.lora import apply_lora
    from harness.model.lora_settings import LoraSettings
    from harness.model.module import Batch, Features, Map, Model, Texts, TrainingSet, cosine
    from harness.model.spec import DataInfo, ModelSettings, Needs, Pixels, Regions, Vocabulary
    from harness.settings import (
        Before,
        Count,
        MayBeFile,
        Positive,
        TrainSettings,
        UnitInterval,
        Weight,
    )
else:  # hidden from type checkers, which would otherwise accept any misspelled name

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
