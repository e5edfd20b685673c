"""Dependency parses, as distances between a caption's tokens (DEAAN, Eq. 3)."""

import re
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from harness.errors import InvalidInputError, format_error
from harness.model.spec import NO_PATH_DISTANCE
from harness.utils.cache import get_or_build_entry
from harness.utils.conda import fetch_package
from harness.utils.console import print_message
from harness.utils.hashing import compute_content_digest

from .tokenizers import Piece

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc

_DEFAULT_PIPELINE = "en_core_web_sm"
_DEFAULT_VERSION = "3.8.0"
_MAX_PARSED_CHARACTERS = 5_000
_MISSING_SPACE = re.compile(r"(?<=[^\W\d_]{2}[.!?;,])(?=[^\W\d_])")


def get_parser_version(name: str | None) -> str:
    """Return the parser's identifier in ids and cache keys, without importing spaCy or downloading."""
    if name is None:
        return f"{_DEFAULT_PIPELINE} {_DEFAULT_VERSION}"
    if Path(name).is_absolute():
        return compute_content_digest(Path(name))
    try:
        return f"{name} {metadata.version(name)}"
    except metadata.PackageNotFoundError, ValueError:
        raise InvalidInputError(
            f"data.parser: {name} is neither an installed spaCy pipeline nor a directory."
        ) from None


def _fetch_default_pipeline(directory: Path) -> None:
    print_message(
        f"Fetching the spaCy pipeline {_DEFAULT_PIPELINE} {_DEFAULT_VERSION} from conda-forge"
    )
    try:
        fetch_package(f"spacy-model-{_DEFAULT_PIPELINE}=={_DEFAULT_VERSION}", "noarch", directory)
    except Exception as error:
        raise InvalidInputError(
            f"Cannot fetch the spaCy pipeline {_DEFAULT_PIPELINE} from conda-forge ({format_error(error)}). Run once "
            f"with a network, or install it (`python -m spacy download {_DEFAULT_PIPELINE}`) and set "
            f"data.parser to {_DEFAULT_PIPELINE} or to its directory."
        ) from error


@cache
def load_pipeline(name: str | None) -> Language:
    """Load the spaCy pipeline `name`. If it is None, download and load the default pipeline."""
    import spacy

    if name is None:
        package = get_or_build_entry(
            "parsers",
            f"{_DEFAULT_PIPELINE}-{_DEFAULT_VERSION}",
            _fetch_default_pipeline,
            is_download=True,
        )
        name = str(next(package.rglob("config.cfg")).parent)
    try:
        language = spacy.load(name, exclude=["ner", "lemmatizer", "tagger", "attribute_ruler"])
    except (OSError, ValueError) as error:
        raise InvalidInputError(
            f"Cannot load the spaCy pipeline {name}: {format_error(error)}"
        ) from error
    if not language.has_pipe("parser"):
        raise InvalidInputError(f"The spaCy pipeline {name} has no dependency parser.")
    return language


def parse_texts(texts: list[str], name: str | None) -> Iterator[Doc]:
    """Parse `texts`, after inserting any missing space between punctuation and the next word."""
    spaced = (_MISSING_SPACE.sub(" ", text[:_MAX_PARSED_CHARACTERS]) for text in texts)
    return load_pipeline(name).pipe(spaced, batch_size=128)


def align_pieces_to_words(pieces: list[Piece], text: str, doc: Doc) -> np.ndarray:
    """Return, for each of `pieces`, the index of the word of `doc` that it overlaps most."""
    inserted_spaces = np.array([match.start() for match in _MISSING_SPACE.finditer(text)], int)
    inserted_spaces += np.arange(len(inserted_spaces))
    starts = np.array([word.idx for word in doc])
    starts -= np.searchsorted(inserted_spaces, starts)
    ends = starts + [len(word) for word in doc]
    spans = np.array([(piece.start, piece.end) for piece in pieces])
    return (np.minimum(spans[:, 1:], ends) - np.maximum(spans[:, :1], starts)).argmax(1)


def tree_distances(heads: list[int]) -> np.ndarray:
    """Return the number of arcs between every two words. In `heads`, a root is its own head."""
    ancestors = np.eye(len(heads), dtype=np.float32)  # [i, j]: j is i or one of its ancestors
    for word in range(len(heads)):
        node = word
        while heads[node] != node:
            node = heads[node]
            ancestors[word, node] = 1
    depth = ancestors.sum(1)
    common_ancestors = ancestors @ ancestors.T
    arcs = np.minimum(depth[:, None] + depth - 2 * common_ancestors, NO_PATH_DISTANCE)
    return np.where(common_ancestors > 0, arcs, NO_PATH_DISTANCE).astype(np.uint8)


def compute_piece_distances(pieces: list[Piece], text: str, doc: Doc) -> np.ndarray:
    """Return the dependency distances [pieces, pieces] between the words of `pieces`."""
    words = align_pieces_to_words(pieces, text, doc)
    return tree_distances([word.head.i for word in doc])[np.ix_(words, words)]
