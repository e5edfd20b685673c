"""Tests of which processes of a trial outlive SIGTERM."""

import os
import signal
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from harness.data.image_sources import DecodePool
from harness.sweep.ray.signals import block_sigterm
from harness.worker.calls import IsolatedCaller

IMAGES = np.arange(40, dtype=np.uint8).reshape(40, 1, 1, 1)
BATCHES = np.arange(40).reshape(20, 2)
TERMINATE_CHILDREN = """
import multiprocessing, signal, subprocess, time

forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
forked.start()
executed = subprocess.Popen(["sleep", "60"])
while forked.is_alive() or executed.poll() is None:
    forked.terminate(), executed.terminate()
    time.sleep(0.05)
assert forked.exitcode == executed.returncode == -signal.SIGTERM
"""


def test_worker_ignores_sigterm_and_can_terminate_its_children():
    with closing(IsolatedCaller(30)) as call:
        with block_sigterm():  # as under Ray
            pid = call(os.getpid)
        os.kill(pid, signal.SIGTERM)
        call(partial(exec, TERMINATE_CHILDREN, {}))
        assert call(os.getpid) == pid


def signal_decoder(pool, signal_number):
    """Decode one batch, and send `signal_number` to a decoder that is known to be initialized."""
    next(pool)
    os.kill(pool.executor.submit(os.getpid).result(), signal_number)


def test_decoder_ignores_sigterm():
    with closing(DecodePool(IMAGES, BATCHES, 2)) as pool:
        signal_decoder(pool, signal.SIGTERM)
        assert np.array_equal([*pool], IMAGES[BATCHES[1:]])


def test_decode_pool_closes_after_decoder_is_killed():
    with closing(DecodePool(IMAGES, np.tile(BATCHES, (1000, 1)), 2)) as pool:
        decoders = list(pool.executor._processes.values())
        signal_decoder(pool, signal.SIGKILL)
        with pytest.raises(BrokenProcessPool):
            list(pool)
    assert [decoder.exitcode for decoder in decoders] == [-signal.SIGKILL] * 2
