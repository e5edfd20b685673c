"""A trial's curves and settings as TensorBoard events in the store."""

import re
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.store.directory import Directory
from harness.store.formatting import format_setting_value, format_short_settings
from harness.store.record import Epoch, Record, flatten_metrics
from harness.store.store import Store

from .base import Point

_EVENT_FILE_PATTERN = re.compile(r"events\.out\.tfevents\.(\d+)(?:\.(\d+))?")
_MAX_NAME_BYTES = 180
_STEP_LOSS_PREFIX = "loss by step/"
_RECORD_HEADER = struct.Struct("<Q4x")  # the payload's size, and a checksum of that size
_RECORD_FOOTER_BYTES = 4


@dataclass(frozen=True)
class StepLosses:
    step: int
    time: float
    losses: dict[str, float]


def get_epoch_scalars(point: Epoch) -> dict[str, float]:
    scalars = {f"loss/{name}": value for name, value in point.losses.items()}
    scalars |= {"train/learning rate": point.lr, "train/seconds an epoch": point.seconds}
    if point.val:
        scalars |= {
            f"validation/{name}": value for name, value in flatten_metrics(point.val).items()
        }
    return scalars


def get_run_settings(record: Record) -> dict[str, Any]:
    """Return the labels and settings of `record`, each as a number, a boolean or a string."""
    settings = {"variant": record.variant, "dataset": record.dataset, "seed": record.seed}
    return settings | {
        key: value if isinstance(value, int | float) else format_setting_value(value)
        for key, value in record.config.items()
    }


def _list_event_files(directory: Directory) -> dict[str, tuple[int, int]]:
    """Return the last epoch and the last step of each event file in `directory`, by file name."""
    matches = (_EVENT_FILE_PATTERN.fullmatch(name) for name in directory.list_names())
    return {match[0]: (int(match[1]), int(match[2] or 0)) for match in matches if match}


def _get_run_directory(store: Store, record: Record, swept: Mapping[str, Any]) -> Directory:
    """Return the run directory of `record`. An existing one is found by its trial id suffix."""
    runs = store.root / "tensorboard"
    if existing_name := next(
        (name for name in runs.list_names() if name.endswith(record.trial)), None
    ):
        return runs / existing_name
    description = ", ".join(
        filter(None, [record.variant, format_short_settings(swept), record.dataset])
    )
    label = re.sub(r"[^\w+=,.() -]+", "_", description).lstrip(".")
    label = label.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return runs / f"{label}, seed {record.seed}, {record.trial}"


def export_events(
    store: Store,
    record: Record,
    swept: Mapping[str, Any] | None,
    steps: Sequence[StepLosses] = (),
) -> None:
    """Write the epochs and `steps` that are not exported yet. The first file also has the settings.

    Each call adds a file, because S3 cannot append. TensorBoard reads a run's files in name order.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    def create_event(step: int, wall_time: float, scalars: dict[str, float]) -> Any:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        return Event(wall_time=wall_time, step=step, summary=Summary(value=values))

    directory = _get_run_directory(store, record, swept or {})
    written = _list_event_files(directory)
    epoch, step = max(written.values(), default=(0, 0))
    points = store.load_curve(record)[epoch:]
    steps = [step_losses for step_losses in steps if step_losses.step > step]
    if not points and not steps:
        return
    events = []
    if not written:
        events.append(Event(wall_time=time.time(), summary=hparams_pb(get_run_settings(record))))
    for step_losses in steps:
        losses = {f"{_STEP_LOSS_PREFIX}{name}": value for name, value in step_losses.losses.items()}
        events.append(create_event(step_losses.step, step_losses.time, losses))
    events += [create_event(point.epoch, time.time(), get_epoch_scalars(point)) for point in points]
    suffix = f"{epoch + len(points):06d}.{steps[-1].step if steps else step:012d}"
    with directory.open_for_writing(f"events.out.tfevents.{suffix}") as path:
        writer = RecordWriter(path.open("wb"))
        for new_event in events:
            writer.write(new_event.SerializeToString())
        writer.close()


def read_step_points(store: Store, record: Record, after_step: int) -> Iterator[Point]:
    """Yield the exported losses of `record` for the steps above `after_step`, in order."""
    from tensorboard.compat.proto.event_pb2 import Event

    directory = _get_run_directory(store, record, {})
    names = [name for name, (_, step) in _list_event_files(directory).items() if step > after_step]
    for content in filter(None, directory.read_all(names)):
        for event in map(Event.FromString, _iter_records(content)):
            values = event.summary.value
            losses = {v.tag: v.simple_value for v in values if v.tag.startswith(_STEP_LOSS_PREFIX)}
            if losses and event.step > after_step:
                yield Point("step", event.step, event.wall_time, losses)


def _iter_records(content: bytes) -> Iterator[bytes]:
    """Yield the payloads of a TFRecord file. TensorBoard's reader needs a path, and is much slower."""
    offset = 0
    while offset < len(content):
        (size,) = _RECORD_HEADER.unpack_from(content, offset)
        start = offset + _RECORD_HEADER.size
        yield content[start : start + size]
        offset = start + size + _RECORD_FOOTER_BYTES
