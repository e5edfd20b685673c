"""The entry point of the shared fork server's processes. Only that server may import this module."""

import atexit
import ctypes
import json
import os
import signal
import sys
import traceback

from harness.worker import child

from .fake_gpu_site.fake_gpus import install_fake_gpus
from .processes import ARGUMENTS_VARIABLE, TAG_VARIABLE

_getenv = ctypes.CDLL(None).getenv
_getenv.restype = ctypes.c_void_p
_INITIAL_TAG_ADDRESS = _getenv(TAG_VARIABLE.encode())
_TAG_LENGTH = len(os.environ[TAG_VARIABLE])
_serve_calls = child.serve
_exit = os._exit  # a worker replaces it


def _publish_tag():
    """Copy the tag into the initial environment, which is what `psutil.Process.environ` reads."""
    if tag := os.environ.get(TAG_VARIABLE):
        ctypes.memmove(_INITIAL_TAG_ADDRESS, tag.encode(), _TAG_LENGTH)


def _run_cli(arguments):
    from harness.cli import main

    assert "ray" not in sys.modules, "Ray was imported before its environment was set"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the server ignores it
    sys.argv = ["harness", *arguments]
    main()


def _run_process(*descriptors):
    """Run the CLI or a worker. Exit without finalization, which would copy the server's memory."""
    _publish_tag()
    status = 0
    try:
        if arguments := os.environ.pop(ARGUMENTS_VARIABLE, None):
            _run_cli(json.loads(arguments))
        else:
            if "FAKE_GPU_COUNT" in os.environ:
                install_fake_gpus()
            _serve_calls(*descriptors)
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    _exit(status)


child.serve = _run_process
