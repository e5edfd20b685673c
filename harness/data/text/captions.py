"""Tokenized captions and their dependency distances, as arrays."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from harness.data.arrays import write_array_blocks
from harness.model.spec import NO_PATH_DISTANCE, Vocabulary

from .parser import compute_piece_distances, parse_texts
from .tokenizers import (
    SPECIAL_TOKENS,
    ClipTokenizer,
    Piece,
    WordTokenizer,
    clean_text,
    get_tokenizer,
)

_ARRAY_FIELDS = ("tokens", "words", "lengths")
_START, _END, _UNKNOWN = 0, 1, 3
"""Indices into `SPECIAL_TOKENS`. The end token is also the padding."""
_BLOCK_SIZE = 1 << 14


@dataclass(frozen=True)
class TokenizedCaptions:
    """Tokenized captions.

    They are independent of any vocabulary, so all models read the same arrays.
    """

    pieces: list[str]
    tokens: np.ndarray
    """[N, L], indices into `pieces`, whose first entries are the special tokens."""
    words: np.ndarray
    """[N, L]: the index of the first token of each token's word."""
    lengths: np.ndarray
    truncated_count: int
    piece_counts: np.ndarray | None = None
    """The number of occurrences of each of `pieces` in `tokens`, if they were counted."""

    def count_pieces(self) -> np.ndarray:
        if self.piece_counts is None:
            return np.bincount(np.ravel(self.tokens), minlength=len(self.pieces))
        return self.piece_counts

    def map_token_ids(self, vocabulary: Vocabulary) -> np.ndarray:
        """Return the id in `vocabulary` of each of `pieces`."""
        id_by_piece = {piece: index for index, piece in enumerate(vocabulary.pieces)}
        special_ids = [vocabulary.start, vocabulary.end, vocabulary.mask, vocabulary.unknown]
        ordinary_ids = [
            id_by_piece.get(piece, vocabulary.unknown) for piece in self.pieces[len(special_ids) :]
        ]
        return np.array(special_ids + ordinary_ids, np.int64)

    def compute_unknown_fraction(self, vocabulary: Vocabulary) -> float:
        """Return the fraction of tokens that `vocabulary` lacks, excluding start and end tokens."""
        counts = self.count_pieces()[2:]
        return float(
            counts[self.map_token_ids(vocabulary)[2:] == vocabulary.unknown].sum() / counts.sum()
        )

    def save(self, directory: Path) -> None:
        for name in _ARRAY_FIELDS:
            np.save(directory / f"{name}.npy", getattr(self, name))
        _write_summary(directory, self.pieces, self.truncated_count, self.count_pieces())

    @classmethod
    def load(cls, directory: Path) -> TokenizedCaptions:
        pieces, truncated_count, counts = json.loads((directory / "pieces.json").read_text())
        tokens, words, lengths = (
            np.load(directory / f"{name}.npy", mmap_mode="r") for name in _ARRAY_FIELDS
        )
        return cls(pieces, tokens, words, lengths, truncated_count, np.array(counts))


def _write_summary(
    directory: Path, pieces: list[str], truncated_count: int, counts: np.ndarray
) -> None:
    (directory / "pieces.json").write_text(json.dumps([pieces, truncated_count, counts.tolist()]))


def concatenate_captions(part_directories: list[Path], directory: Path) -> None:
    """Write the concatenation of saved `TokenizedCaptions` to `directory`, a block at a time."""
    index_by_piece: dict[str, int] = {}
    mappings, part_counts, part_lengths = [], [], []
    truncated_count = 0
    for part in map(TokenizedCaptions.load, part_directories):
        indices = [index_by_piece.setdefault(piece, len(index_by_piece)) for piece in part.pieces]
        mappings.append(np.array(indices))
        part_counts.append(part.count_pieces())
        part_lengths.append(np.array(part.lengths))
        truncated_count += part.truncated_count
    lengths = np.concatenate(part_lengths)
    width = int(lengths.max())

    def iter_blocks(name: str) -> Iterator[np.ndarray]:
        padding = np.full(width, _END) if name == "tokens" else np.arange(width)
        for part_directory, mapping in zip(part_directories, mappings, strict=True):
            values = np.load(part_directory / f"{name}.npy", mmap_mode="r")
            for start in range(0, len(values), _BLOCK_SIZE):
                rows = values[start : start + _BLOCK_SIZE]
                block = np.tile(padding, (len(rows), 1))
                block[:, : rows.shape[1]] = mapping[rows] if name == "tokens" else rows
                yield block

    for name, max_value in (("tokens", len(index_by_piece)), ("words", width)):
        dtype = np.min_scalar_type(max_value)
        write_array_blocks(
            directory / f"{name}.npy", dtype, (len(lengths), width), iter_blocks(name)
        )
    np.save(directory / "lengths.npy", lengths)
    counts = np.bincount(np.concatenate(mappings), np.concatenate(part_counts)).astype(np.int64)
    _write_summary(directory, list(index_by_piece), truncated_count, counts)


def _clean_caption(caption: str) -> str:
    """Return `clean_text(caption)`, without its cost for plain text, which it would not change."""
    is_plain = caption.isascii() and caption.isprintable() and "&" not in caption
    return " ".join(caption.split()) if is_plain else clean_text(caption)


def _create_encoder(
    tokenizer_name: str, index_by_piece: dict[str, int]
) -> Callable[[str], list[int]]:
    """Return a function from a cleaned caption to codes, which adds new pieces to `index_by_piece`.

    A code is twice the piece's index, plus 1 if the piece continues a word.
    """
    tokenizer = get_tokenizer(tokenizer_name)

    def encode(text: str) -> list[int]:
        codes = []
        previous_word = None
        for piece in tokenizer.split(text):
            index = index_by_piece.setdefault(piece.text, len(index_by_piece))
            codes.append(2 * index + (piece.word == previous_word))
            previous_word = piece.word
        return codes

    if not isinstance(tokenizer, ClipTokenizer | WordTokenizer):
        return encode
    encode_word = lru_cache(None)(encode)  # these tokenizers treat each word on its own
    return lambda text: [*chain.from_iterable(map(encode_word, text.split()))]


def tokenize_captions(
    captions: Iterable[str], tokenizer_name: str, context_length: int
) -> TokenizedCaptions:
    """Tokenize `captions`, truncating each to `context_length` tokens including special tokens.

    A caption that is empty after cleaning gets one unknown token.
    """
    index_by_piece = {piece: index for index, piece in enumerate(SPECIAL_TOKENS)}
    encode = _create_encoder(tokenizer_name, index_by_piece)
    max_pieces = context_length - (2 if get_tokenizer(tokenizer_name).has_start else 1)
    all_codes, piece_counts = array("i"), array("q")
    for caption in captions:
        caption_codes = encode(_clean_caption(caption)) or [2 * _UNKNOWN]
        piece_counts.append(len(caption_codes))
        all_codes.fromlist(caption_codes[:max_pieces])
    lengths = np.minimum(piece_counts, max_pieces) + 2
    positions = np.arange(lengths.max(), dtype=np.int16)
    codes = np.full((len(lengths), len(positions)), 2 * _END, np.int32)
    codes[:, 0] = 2 * _START
    codes[(positions > 0) & (positions < lengths[:, None] - 1)] = all_codes
    words = np.maximum.accumulate(np.where(codes & 1, 0, positions), axis=1)

    # A piece that occurs only past the truncation must not enter a compact vocabulary.
    is_used = np.bincount(codes.ravel() >> 1, minlength=len(index_by_piece)) > 0
    is_used[: len(SPECIAL_TOKENS)] = True
    pieces = [piece for piece, used in zip(index_by_piece, is_used, strict=True) if used]
    tokens = (np.cumsum(is_used, dtype=np.int32) - 1)[codes >> 1]
    truncated_count = int((np.asarray(piece_counts) > max_pieces).sum())
    return TokenizedCaptions(pieces, tokens, words, lengths, truncated_count)


def create_default_distances(count: int, width: int) -> np.ndarray:
    """Return uint8 [count, width, width], in which no path joins two different tokens."""
    distances = np.where(np.eye(width, dtype=bool), 0, NO_PATH_DISTANCE).astype(np.uint8)
    return np.tile(distances, (count, 1, 1))


def fill_distances(
    out: np.ndarray, captions: Sequence[str], tokenizer_name: str, parser: str | None
) -> None:
    """Write the dependency distances of `captions` to `out`, a uint8 array [N, L, L].

    Special tokens and padding are at distance `NO_PATH_DISTANCE` from every other token.
    """
    width = out.shape[1]
    out[:] = create_default_distances(1, width)
    tokenizer = get_tokenizer(tokenizer_name)
    texts = [_clean_caption(caption) or "." for caption in captions]
    for row, doc in enumerate(parse_texts(texts, parser)):
        pieces = [*tokenizer.split(texts[row])] or [Piece(SPECIAL_TOKENS[_UNKNOWN], 0, 0, 0)]
        pieces = pieces[: width - 2]
        body = slice(1, len(pieces) + 1)
        out[row, body, body] = compute_piece_distances(pieces, texts[row], doc)
