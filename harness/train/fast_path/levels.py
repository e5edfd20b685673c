"""The optimization levels of a training step. All of them give the same result."""

from enum import StrEnum

from harness.settings import TrainSettings


class FastPathLevel(StrEnum):
    COMPILED_GRAPH = "compiled graph"
    GRAPH = "graph"
    ENCODER_GRAPH = "encoder graph"
    """Compiled blocks, with a graph of the augmentation and `Model.encode_batch` alone."""
    MICRO_BATCH_GRAPH = "micro-batch graph"
    """That graph for one micro-batch, without compilation. Both passes replay it."""
    COMPILED_BLOCKS = "compiled blocks"
    EAGER = "eager"

    @property
    def is_compiled(self) -> bool:
        return self not in (
            FastPathLevel.GRAPH,
            FastPathLevel.MICRO_BATCH_GRAPH,
            FastPathLevel.EAGER,
        )

    @property
    def captures_only_encoders(self) -> bool:
        return self in (FastPathLevel.ENCODER_GRAPH, FastPathLevel.MICRO_BATCH_GRAPH)

    @property
    def is_captured(self) -> bool:
        return self not in (FastPathLevel.COMPILED_BLOCKS, FastPathLevel.EAGER)


def compute_micro_batch_count(train: TrainSettings, world_size: int) -> int:
    """Return the minimum number of equal parts of a rank's batch that fit `train.micro_batch`."""
    pair_count = train.batch_size // world_size
    max_size = min(pair_count, train.micro_batch or pair_count)
    return next(pair_count // size for size in range(max_size, 0, -1) if pair_count % size == 0)


def get_supported_levels(
    train: TrainSettings, is_gpu: bool, world_size: int
) -> list[FastPathLevel]:
    """Return the levels that `train` supports, fastest first.

    A CUDA graph cannot capture collectives, ZeRO's hooks or activation checkpointing.
    """
    if not (is_gpu and train.capture):
        return [FastPathLevel.EAGER]
    if compute_micro_batch_count(train, world_size) > 1:
        # Compiled blocks would run different kernels in the two passes, which must agree.
        graph_levels = [] if train.activation_checkpointing else [FastPathLevel.MICRO_BATCH_GRAPH]
        return [*graph_levels, FastPathLevel.EAGER]
    if train.activation_checkpointing:
        return [FastPathLevel.COMPILED_BLOCKS, FastPathLevel.EAGER]
    if world_size > 1 or train.zero_stage:
        return [FastPathLevel.ENCODER_GRAPH, FastPathLevel.COMPILED_BLOCKS, FastPathLevel.EAGER]
    return [FastPathLevel.COMPILED_GRAPH, FastPathLevel.GRAPH, FastPathLevel.EAGER]
