"""The tiny model, at one step a second for as long as the file `$THROTTLE_FILE` exists."""

import os
import time
from pathlib import Path

from harness.fingerprint.code.tracing import suspend_tracing

from .tiny import Tiny, TinySettings


class ThrottledSettings(TinySettings):
    name = "throttled"

    def build(self, data):
        return Throttled(self, data)


class Throttled(Tiny):
    def losses(self, batch):
        with suspend_tracing():  # the file is not an input of the trial
            is_throttled = Path(os.environ["THROTTLE_FILE"]).exists()
        time.sleep(is_throttled)
        return super().losses(batch)
