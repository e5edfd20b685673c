"""Experiment tracking.

An attempt writes its curves to the store, where TensorBoard reads them. The sweep's driver copies
them from there to the suite's `trackers`, so no trial ever waits for one.
"""

from .attempt import AttemptTracker
from .events import export_events
from .sync import require_trackers, sync_trackers

__all__ = ["AttemptTracker", "export_events", "require_trackers", "sync_trackers"]
