"""Tokenizers that also return the character span of each token."""

import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from harness.errors import InvalidInputError, format_error
from harness.model.hub import HubFileNotFoundError, fetch_hub_file, get_cached_revision
from harness.model.spec import HUB_PREFIX, OPEN_CLIP_PREFIX, Vocabulary
from harness.utils.cache import get_or_build_entry
from harness.utils.hashing import compute_digest


class Piece(NamedTuple):
    """A subword token, with its character span [`start`, `end`) in the caption."""

    text: str
    word: int
    """The index of the word that the piece belongs to."""
    start: int
    end: int


_OPTIONAL_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


class OpenClipTokenizer:
    def __init__(self, repository: str, digest: str = "", **options: Any) -> None:
        """`repository` may be a directory. Its `digest` only distinguishes the tokenizer's name."""
        from open_clip.tokenizer import HFTokenizer

        def fetch(directory: Path) -> None:
            """Download each file: loading by name requires a config that many repositories lack."""
            files = [fetch_hub_file(repository, "tokenizer.json")]
            for name in _OPTIONAL_FILES:
                with suppress(HubFileNotFoundError):
                    files.append(fetch_hub_file(repository, name))
            for file in files:
                (directory / file.name).write_bytes(file.read_bytes())
            HFTokenizer(str(directory), trust_remote_code=False)

        options["trust_remote_code"] = False
        try:
            directory = Path(repository)
            if not directory.is_absolute():
                key = compute_digest("open_clip", repository)
                directory = get_or_build_entry("tokenizers", key, fetch, is_download=True)
            self.wrapper = HFTokenizer(str(directory), split_special_tokens=True, **options)
        except (OSError, ValueError) as error:
            raise InvalidInputError(
                f"Cannot load the tokenizer {repository} ({format_error(error)})."
            ) from error

        self.tokenizer = self.wrapper.tokenizer

        # Infer the positions of the special tokens from a one-word caption.
        word_ids = self.wrapper.encode("a")
        token_ids = self.wrapper("a", context_length=len(word_ids) + 8)[0].tolist()
        word_position = token_ids.index(word_ids[0])
        self.end, *padding = token_ids[word_position + len(word_ids) :]
        if word_position > 1 or len(set(padding)) > 1:
            raise InvalidInputError(
                f"The tokenizer {repository} has more special tokens than a start and an end, "
                "which is not supported."
            )
        self.has_start = word_position == 1
        self.padding = padding[0]
        self.start = token_ids[0] if self.has_start else self.end

    def split(self, text: str) -> Iterator[Piece]:
        cleaned = self.wrapper.clean_fn(text)
        source_indices = _align_characters(cleaned, text)
        encoding = self.tokenizer(
            cleaned, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        pieces = _group_by_spaces(encoding.tokens(), encoding["offset_mapping"], cleaned)
        for piece, word, start, end in pieces:
            yield Piece(piece, word, source_indices[start], source_indices[max(start, end - 1)] + 1)

    def get_vocabulary(self) -> Vocabulary:
        """Return the vocabulary, with a mask token appended if it has none.

        T5's sentinel tokens are omitted, since the pretrained weights have no embeddings for them.
        """
        hf_tokenizer = self.tokenizer
        pieces = hf_tokenizer.convert_ids_to_tokens(list(range(len(hf_tokenizer))))
        while pieces[-1].startswith("<extra_id_"):
            pieces.pop()
        mask = _get_or_append_token(pieces, hf_tokenizer.mask_token_id, "[MASK]")
        unknown = mask if hf_tokenizer.unk_token_id is None else hf_tokenizer.unk_token_id
        return Vocabulary(pieces, self.start, self.end, mask, unknown, self.padding, self.has_start)


def _align_characters(cleaned: str, text: str) -> list[int]:
    """Map each index of `cleaned`, and its end, to an index of `text`.

    Cleaning lowercases and removes characters.
    """
    lowered = [character.lower()[0] for character in text]
    source_indices = []
    position = 0
    for character in cleaned.lower():
        if character != " ":
            with suppress(ValueError):
                position = lowered.index(character, position) + 1
        source_indices.append(max(position - 1, 0))
    return [*source_indices, len(text)]


SPECIAL_TOKENS = ["[SOS]", "[EOS]", "[MASK]", "[UNK]"]


class Tokenizer(Protocol):
    has_start: bool

    def split(self, text: str) -> Iterator[Piece]:
        """Yield the pieces of the cleaned caption `text`, without special tokens."""

    def get_vocabulary(self) -> Vocabulary: ...


def clean_text(caption: str) -> str:
    """Apply CLIP's text cleaning, but keep the letter case, which the parser relies on."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())


def build_compact_vocabulary(pieces: list[str]) -> Vocabulary:
    """Return a vocabulary of only the special tokens and `pieces`."""
    return Vocabulary(SPECIAL_TOKENS + sorted(set(pieces) - set(SPECIAL_TOKENS)), 0, 1, 2, 3)


class WordTokenizer:
    has_start = True

    def split(self, text: str) -> Iterator[Piece]:
        for word_index, match in enumerate(re.finditer(r"\w+|[^\w\s]", text)):
            yield Piece(match[0].lower(), word_index, *match.span())

    def get_vocabulary(self) -> Vocabulary:
        raise InvalidInputError("The `words` tokenizer has only a compact vocabulary.")


class ClipTokenizer:
    has_start = True

    def __init__(self) -> None:
        from open_clip.tokenizer import SimpleTokenizer

        self.bpe = SimpleTokenizer()
        self._split_word_cached = lru_cache(1 << 16)(self._split_word)

    def _split_word(self, word: str) -> list[tuple[str, int, int]]:
        """Return each piece of `word` with the indices of its first and last characters.

        BPE works on bytes, so it may split a multi-byte character.
        """
        character_indices = [
            index for index, character in enumerate(word) for _ in character.encode()
        ]
        encoded = "".join(self.bpe.byte_encoder[byte] for byte in word.encode())
        pieces = []
        offset = 0
        for piece in self.bpe.bpe(encoded).split(" "):
            size = len(piece.removesuffix("</w>"))
            pieces.append((piece, character_indices[offset], character_indices[offset + size - 1]))
            offset += size
        return pieces

    def split(self, text: str) -> Iterator[Piece]:
        lowered = text.lower()
        source_indices: Sequence[int] = range(len(text))
        if len(lowered) > len(text):  # lowercasing can lengthen a character
            source_indices = [
                index for index, character in enumerate(text) for _ in character.lower()
            ]
        for word_index, match in enumerate(self.bpe.pat.finditer(lowered)):
            word_start = match.start()
            for piece, first, last in self._split_word_cached(match[0]):
                yield Piece(
                    piece,
                    word_index,
                    source_indices[word_start + first],
                    source_indices[word_start + last] + 1,
                )

    def get_vocabulary(self) -> Vocabulary:
        """Return CLIP's vocabulary plus `[MASK]`, which no lowercased caption can produce."""
        pieces = [*self.bpe.encoder, "[MASK]"]
        mask = len(pieces) - 1
        return Vocabulary(pieces, self.bpe.sot_token_id, self.bpe.eot_token_id, mask, mask)


class UnpunctuatedClipTokenizer(ClipTokenizer):
    """CLIP's tokenizer, without the punctuation marks that TBPS-CLIP removes."""

    def split(self, text: str) -> Iterator[Piece]:
        return super().split(re.sub(r"""[.!"()*#:;~]""", " ", text))


class HuggingFaceTokenizer:
    """A transformers tokenizer. One that appends no end token gets its end-of-sequence token."""

    def __init__(self, name: str) -> None:
        self.tokenizer = tokenizer = _load_hugging_face_tokenizer(name)
        bert_ids = [
            getattr(tokenizer, f"{role}_token_id") for role in ("cls", "sep", "mask", "unk")
        ]
        self.is_bert_like = None not in bert_ids
        if self.is_bert_like:
            prefix, suffix = bert_ids[:1], bert_ids[1:2]
        else:  # infer the positions of the special tokens from a one-word caption
            encoding = tokenizer("a", return_special_tokens_mask=True)
            token_ids, is_special = encoding["input_ids"], encoding["special_tokens_mask"]
            prefix = token_ids[: is_special.index(0)]
            suffix = token_ids[len(prefix) + is_special.count(0) :]
        end_candidates = (*suffix[-1:], tokenizer.eos_token_id, tokenizer.pad_token_id)
        self.end = next((token_id for token_id in end_candidates if token_id is not None), None)
        self.start = prefix[0] if prefix else None
        self.has_start = bool(prefix)
        self.prefix_pieces = tokenizer.convert_ids_to_tokens(prefix[1:])
        self.suffix_pieces = tokenizer.convert_ids_to_tokens(suffix[:-1])

    def split(self, text: str) -> Iterator[Piece]:
        yield from (Piece(piece, -1, 0, 0) for piece in self.prefix_pieces)
        if self.tokenizer.is_fast:
            encoding = self.tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            pieces, spans = encoding.tokens(), encoding["offset_mapping"]
        else:
            pieces = self.tokenizer.tokenize(text)
            spans = _find_spans(pieces, text)
        if self.is_bert_like and self.tokenizer.is_fast:
            parts = zip(pieces, encoding.word_ids(), spans, strict=True)
            yield from (Piece(piece, word, *span) for piece, word, span in parts)
        else:  # `word_ids` may treat the whole caption as one word
            yield from _group_by_spaces(pieces, spans, text)
        yield from (Piece(piece, -2, len(text), len(text)) for piece in self.suffix_pieces)

    def get_vocabulary(self) -> Vocabulary:
        """Return the vocabulary, with an end and a mask token appended if it has none."""
        tokenizer = self.tokenizer
        pieces = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        end = _get_or_append_token(pieces, self.end, "[EOS]")
        mask = _get_or_append_token(pieces, tokenizer.mask_token_id, "[MASK]")
        start = end if self.start is None else self.start
        unknown = mask if tokenizer.unk_token_id is None else tokenizer.unk_token_id
        # Word augmentation samples the tokens that are not special, and BERT's include its padding.
        padding = None if self.is_bert_like else tokenizer.pad_token_id
        return Vocabulary(pieces, start, end, mask, unknown, padding, self.has_start)


def _load_hugging_face_tokenizer(name: str) -> Any:
    """Load the tokenizer in the directory or repository `name`, without running code from it."""
    from transformers import AutoTokenizer

    def load(source: str | Path, revision: str | None = None) -> Any:
        hf_tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, split_special_tokens=True, trust_remote_code=False
        )
        if len(hf_tokenizer) <= len(hf_tokenizer.all_special_ids):
            raise ValueError("its vocabulary file is missing")  # transformers makes an empty one
        return hf_tokenizer

    def fetch(directory: Path) -> None:
        load(name, get_cached_revision(name)).save_pretrained(directory)

    try:
        if Path(name).is_absolute():
            return load(name)
        # Loading by name queries the hub every time, and without a network retries for minutes.
        return load(get_or_build_entry("tokenizers", compute_digest(name), fetch, is_download=True))
    except (OSError, ValueError, TypeError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InvalidInputError(
                f"The tokenizer {name} needs its repository's own code, which is never run. Name a "
                "tokenizer that transformers implements."
            ) from error
        remedy = (
            "Save a tokenizer there with `save_pretrained`."
            if Path(name).is_absolute()
            else f"With a network, run `hf download {name}`; without one, name a directory that "
            "contains its files."
        )
        raise InvalidInputError(
            f"Cannot load the tokenizer {name} ({format_error(error)}). {remedy}"
        ) from error


def _get_or_append_token(pieces: list[str], token_id: int | None, piece: str) -> int:
    """Return `token_id`, or if it is None, append `piece` to `pieces` and return its id."""
    if token_id is not None:
        return token_id
    pieces.append(piece)
    return len(pieces) - 1


def _group_by_spaces(
    pieces: list[str], spans: Sequence[tuple[int, int]], text: str
) -> Iterator[Piece]:
    """Yield `pieces` with their `spans` in `text`, whose words are separated by spaces."""
    for piece, (start, end) in zip(pieces, spans, strict=True):
        if text[start:end].startswith(" "):  # a word's first piece includes the space
            start += 1
        yield Piece(piece, text.count(" ", 0, start), start, end)


def _find_spans(pieces: list[str], text: str) -> list[tuple[int, int]]:
    """Return the span of each of `pieces` in `text`, for a tokenizer that gives no offsets."""
    surfaces = [re.sub(r"^(▁|Ġ|##)|(</w>|@@)$", "", piece) for piece in pieces]
    indices = _align_characters("".join(surfaces), text)
    offsets = pairwise(accumulate(map(len, surfaces), initial=0))
    return [(indices[start], indices[max(start, end - 1)] + 1) for start, end in offsets]


@cache
def get_tokenizer(name: str) -> Tokenizer:
    """Return the built-in, open_clip or Hugging Face tokenizer `name`."""
    if name.startswith(OPEN_CLIP_PREFIX):
        return OpenClipTokenizer(**json.loads(name.removeprefix(OPEN_CLIP_PREFIX)))
    built_in: dict[str, Callable[[], Tokenizer]] = {
        "words": WordTokenizer,
        "clip": ClipTokenizer,
        "clip-unpunctuated": UnpunctuatedClipTokenizer,
    }
    return (
        built_in[name]()
        if name in built_in
        else HuggingFaceTokenizer(name.removeprefix(HUB_PREFIX))
    )
