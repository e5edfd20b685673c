"""A process's progress, written to a file that its supervisor can read after a crash."""

import json
import os
import threading
from dataclasses import dataclass, replace

_RECORD_BYTES = 512


@dataclass(frozen=True)
class Position:
    step: str = ""
    """Such as `in epoch 3, step 17`. It is identical whenever a trial reaches the same step."""
    level: str | None = None
    """The fast-path level, while that level is being validated."""
    heartbeat_count: int = 0

    @classmethod
    def read(cls, file_descriptor: int) -> Position:
        try:
            return cls(*json.loads(os.pread(file_descriptor, _RECORD_BYTES, 0)))
        except ValueError:  # the file is empty or partly written
            return cls()


class _HeartbeatWriter:
    position = Position()
    file_descriptor: int | None = None

    def set_position(self, position: Position) -> None:
        self.position = position
        if self.file_descriptor is not None:
            text = json.dumps([position.step, position.level, position.heartbeat_count])
            os.pwrite(self.file_descriptor, text.encode().ljust(_RECORD_BYTES), 0)


_WRITER = _HeartbeatWriter()
_LOCK = threading.Lock()  # a second thread sends heartbeats, and must not restore an earlier step


def set_output_file(file_descriptor: int) -> None:
    _WRITER.file_descriptor = file_descriptor


def get_position() -> Position:
    return _WRITER.position


def report_step(step: str, level: str | None = None) -> None:
    """Record that the process has started `step`."""
    with _LOCK:
        _WRITER.set_position(Position(step, level, get_position().heartbeat_count + 1))


def send_heartbeat() -> None:
    """Record progress within a long step."""
    with _LOCK:
        _WRITER.set_position(
            replace(get_position(), heartbeat_count=get_position().heartbeat_count + 1)
        )
