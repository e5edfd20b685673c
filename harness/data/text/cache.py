"""Tokenized captions and their parses in the cache. Large inputs are divided into parallel tasks."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from harness.data.arrays import write_array_blocks
from harness.model.spec import Needs
from harness.utils.cache import get_or_build_entry
from harness.utils.hashing import compute_content_digest, compute_digest
from harness.utils.tasks import map_chunks
from harness.versions import PREPARATION_VERSION

from .captions import (
    TokenizedCaptions,
    concatenate_captions,
    create_default_distances,
    fill_distances,
    tokenize_captions,
)
from .parser import get_parser_version

_TOKENIZED_PER_TASK = 100_000
_PARSED_PER_TASK = 5120  # a multiple of the parser's batch size, so the division changes no parse
_DISTANCES_FILE = "distances.npy"


def get_tokenizer_key(needs: Needs) -> str:
    name = needs.tokenizer
    return compute_content_digest(Path(name)) if Path(name).is_absolute() else name


@dataclass(frozen=True)
class CachedText:
    """The cache directories of some captions."""

    tokens_directory: Path
    parses_directory: Path | None

    def get_shape(self) -> tuple[int, int]:
        """Return the number of captions and their padded width."""
        return np.load(self.tokens_directory / "tokens.npy", mmap_mode="r").shape

    def load(self) -> tuple[TokenizedCaptions, np.ndarray | None]:
        """Return the tokens and, if they were parsed, the dependency distances."""
        text = TokenizedCaptions.load(self.tokens_directory)
        if self.parses_directory is None:
            return text, None
        return text, np.load(self.parses_directory / _DISTANCES_FILE, "r")

    @classmethod
    def concatenate(cls, parts: list[CachedText]) -> CachedText:
        token_directories = [part.tokens_directory for part in parts]
        key = compute_digest([directory.name for directory in token_directories])
        text = cls(
            get_or_build_entry("captions", key, partial(concatenate_captions, token_directories)),
            None,
        )
        parse_directories = [part.parses_directory for part in parts if part.parses_directory]
        if not parse_directories:
            return text
        row_count, width = text.get_shape()

        def iter_blocks() -> Iterator[np.ndarray]:
            for directory in parse_directories:
                distances = np.load(directory / _DISTANCES_FILE, "r")
                part_width = distances.shape[1]
                for start in range(0, len(distances), _PARSED_PER_TASK):
                    rows = distances[start : start + _PARSED_PER_TASK]
                    block = create_default_distances(len(rows), width)
                    block[:, :part_width, :part_width] = rows
                    yield block

        def build(directory: Path) -> None:
            shape = (row_count, width, width)
            write_array_blocks(directory / _DISTANCES_FILE, np.uint8, shape, iter_blocks())

        key = compute_digest([directory.name for directory in parse_directories])
        return cls(text.tokens_directory, get_or_build_entry("parses", key, build))


def _parse_captions(
    width: int, tokenizer: str, parser: str | None, captions: Sequence[str]
) -> np.ndarray:
    distances = np.empty((len(captions), width, width), np.uint8)
    fill_distances(distances, captions, tokenizer, parser)
    return distances


def prepare_text(
    digest: str,
    get_captions: Callable[[], Sequence[str]],
    needs: Needs,
    parser: str | None,
    title: str,
) -> CachedText:
    """Tokenize, and parse if `needs` says so, the captions that `digest` identifies."""

    def build_tokens(directory: Path) -> None:
        tokenize = partial(
            tokenize_captions, tokenizer_name=needs.tokenizer, context_length=needs.context_length
        )
        part_directories: list[Path] = []
        for part in map_chunks(
            tokenize, get_captions(), _TOKENIZED_PER_TASK, f"Tokenizing {title}"
        ):
            part_directories.append(directory / "parts" / str(len(part_directories)))
            part_directories[-1].mkdir(parents=True)
            part.save(part_directories[-1])
        concatenate_captions(part_directories, directory)
        shutil.rmtree(directory / "parts")

    def build_parses(directory: Path) -> None:
        row_count, width = text.get_shape()
        parse = partial(_parse_captions, width, needs.tokenizer, parser)
        blocks = map_chunks(parse, get_captions(), _PARSED_PER_TASK, f"Parsing {title}")
        write_array_blocks(directory / _DISTANCES_FILE, np.uint8, (row_count, width, width), blocks)

    key = compute_digest(
        PREPARATION_VERSION, digest, get_tokenizer_key(needs), needs.context_length
    )
    text = CachedText(get_or_build_entry("captions", key, build_tokens), None)
    if not needs.parses:
        return text
    parses_key = compute_digest(key, get_parser_version(parser))
    return CachedText(text.tokens_directory, get_or_build_entry("parses", parses_key, build_parses))
