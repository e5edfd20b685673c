"""A temporary working directory for the benchmarks."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from harness.utils.cache import get_cache_root

REPOSITORY = Path(__file__).absolute().parents[1]


@contextmanager
def use_scratch_directory() -> Iterator[None]:
    """Change to a temporary directory, with a cache that contains only the parsers.

    The tests' support modules are made importable.
    """
    sys.path += [str(REPOSITORY), str(REPOSITORY / "tests")]
    parsers = get_cache_root() / "parsers"
    parsers.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("cache").mkdir()
        Path("cache/parsers").symlink_to(parsers)
        os.environ["HARNESS_CACHE"] = str(Path("cache").absolute())
        yield
