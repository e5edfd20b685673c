"""WebDataset's tar shards, as img2dataset writes them. The images are read from the shards in place."""

import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from harness.data.corpus import Corpus, Entry, assemble
from harness.data.dataset import UserDataset
from harness.data.image_files import ArchiveMember
from harness.errors import InvalidInputError, MissingDataError, suggest_name
from harness.utils.console import track_progress
from harness.utils.hashing import compute_integer_digest
from harness.utils.tasks import map_tasks

from .discovery import infer_shard_split, sort_naturally
from .files import parse_json
from .reader import normalize_identity, parse_captions

_IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "bmp")
_SHARD_PATTERNS = ("*.tar", "*/*.tar", "*/*/*.tar")
_MIN_PARALLEL_BYTES = 50_000_000


@dataclass(frozen=True)
class _Options:
    """The settings that indexing needs. Other processes can load it without a plug-in's code."""

    caption_column: str | None
    identity_column: str | None
    caption_lines: bool | None


@dataclass
class _ShardIndex:
    entries: list[Entry] = field(default_factory=list)
    incomplete_keys: list[str] = field(default_factory=list)
    """The samples that lack an image or a caption."""
    multiline_count: int = 0


def _get_sample_key(member: tarfile.TarInfo) -> str:
    """Return the member's name up to the first dot of its base name."""
    directory, name = posixpath.split(member.name)
    return posixpath.join(directory, name.partition(".")[0])


def _iter_members(path: Path, file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yield the visible files of the archive `file`. Raise `InvalidInputError` if it is incomplete."""
    member = None
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.isreg() and not posixpath.basename(member.name).startswith("."):
                    yield member
            # `tarfile` stops silently at a missing or damaged header.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
                return
    except tarfile.TarError:
        if member is None:
            raise InvalidInputError(
                f"{path} is not an uncompressed tar archive. Decompress it, or download it again."
            ) from None
    position = f" after {member.name}" if member else ""
    raise InvalidInputError(f"The shard {path} is cut off or damaged{position}. Download it again.")


def _get_metadata_field(metadata: Any, name: str, setting: str, location: str) -> Any:
    fields = metadata if isinstance(metadata, dict) else {}
    if name not in fields:
        raise InvalidInputError(
            f"{location}: {setting} is {name}, but the sample's .json has no such key. "
            f"{suggest_name(name, fields)}"
        )
    return fields[name]


def _index_shard(options: _Options, shard: tuple[Path, str]) -> _ShardIndex:
    """Return the entries of `shard`, which is a path and the name of its split."""
    path, split = shard
    index = _ShardIndex()
    directory = path.parent
    with path.open("rb") as file:

        def read_member(member: tarfile.TarInfo) -> bytes:
            file.seek(member.offset_data)
            return file.read(member.size)

        def read_text(member: tarfile.TarInfo) -> str:
            try:
                return read_member(member).decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise InvalidInputError(f"{path}, {member.name}: this is not UTF-8.") from error

        # `tar` stores a directory's files in any order, so a sample's members may be apart.
        samples: dict[str, dict[str, tarfile.TarInfo]] = {}
        for key, members in groupby(_iter_members(path, file), _get_sample_key):
            samples.setdefault(key, {}).update({m.name[len(key) + 1 :].lower(): m for m in members})
        for key, sample in samples.items():
            location = f"{path}, sample {key}"
            uses_text = "txt" in sample and not options.caption_column
            metadata = {}
            if "json" in sample and (options.identity_column or not uses_text):
                metadata = parse_json(read_text(sample["json"]), location)
            if uses_text:
                lines = read_text(sample["txt"]).strip().split("\n")
                index.multiline_count += len(lines) > 1
                captions = lines if options.caption_lines else [" ".join(lines)]
            else:
                name = options.caption_column or (
                    "captions" if "captions" in metadata else "caption"
                )
                if options.caption_column:
                    _get_metadata_field(metadata, name, "data.caption_column", location)
                cell = metadata.get(name) if isinstance(metadata, dict) else None
                captions = parse_captions(cell or [], name, location)
            captions = [caption for caption in captions if caption.strip()]
            image = next((sample[name] for name in _IMAGE_EXTENSIONS if name in sample), None)
            if not (image and captions):
                index.incomplete_keys.append(key)
                continue
            identity = None
            if name := options.identity_column or "":
                value = _get_metadata_field(metadata, name, "data.identity_column", location)
                if (identity := normalize_identity(value)) is None:
                    raise InvalidInputError(
                        f"{location}: {name} is {value!r:.60}, not an identity."
                    )
            digest = compute_integer_digest(read_member(image))
            member = ArchiveMember(image.name, image.offset_data, image.size, digest)
            index.entries.append(
                Entry(location, split, path.name, captions, identity, directory, member=member)
            )
    return index


class WebDataset(UserDataset):
    """Tar shards in which a sample's files share a name: 000.jpg, 000.txt and optionally 000.json."""

    name = "webdataset"
    obtain = "It is your own directory of .tar shards, as img2dataset writes them."

    caption_column: str | None = None
    """The key of a sample's .json that holds its captions. By default they come from its .txt, or
    else from `captions` or `caption`.
    """
    identity_column: str | None = None
    """The key of a sample's .json that holds its identity. By default each image is its own."""
    caption_lines: bool | None = None
    """Whether each line of a .txt is a caption. It must be set if most have several lines."""

    def files_read(self, root: Path) -> list[Path]:
        if not root.exists():
            raise self.missing(root)
        if root.is_file():
            return [root]
        for pattern in _SHARD_PATTERNS:
            if shards := [path for path in root.glob(pattern) if not path.name.startswith(".")]:
                return sort_naturally(shards)
        raise MissingDataError(
            f"{root} contains no .tar shards. Decompress any .tar.gz: images are read in place."
        )

    def read(self, root: Path) -> Corpus:
        paths = self.files_read(root)
        shards = [(path, infer_shard_split(path, root) or "train") for path in paths]
        options = _Options(self.caption_column, self.identity_column, self.caption_lines)
        is_large = len(paths) > 1 and sum(p.stat().st_size for p in paths) > _MIN_PARALLEL_BYTES
        indices = (map_tasks if is_large else map)(partial(_index_shard, options), shards)
        incomplete_count = 0

        def iter_entries() -> Iterator[Entry]:
            nonlocal incomplete_count
            progress = track_progress(indices, f"Indexing the shards of {root}", len(shards))
            for index, (path, split) in zip(progress, shards, strict=True):
                self._validate_index(index, path, split)
                incomplete_count += len(index.incomplete_keys)
                yield from index.entries

        corpus = assemble(iter_entries(), root)
        if not corpus.splits:
            raise InvalidInputError(
                f"No sample of {root} has both an image ({', '.join(_IMAGE_EXTENSIONS)}) and a "
                "caption. If the captions are in the .json files, set data.caption_column."
            )
        note = f"Training samples left out for lack of an image or a caption: {incomplete_count:,}."
        advice = "Shards are training data, unless their names or directories say val or test."
        return replace(corpus, warnings=[note] if incomplete_count else [], split_advice=advice)

    def _validate_index(self, index: _ShardIndex, path: Path, split: str) -> None:
        if index.incomplete_keys and split != "train":
            raise InvalidInputError(
                f"{path}, sample {index.incomplete_keys[0]}: it lacks an image or a caption, and a "
                f"{split} split skips nothing. Complete the sample, or remove it."
            )
        if self.caption_lines is None and index.multiline_count > len(index.entries) / 2:
            raise InvalidInputError(
                f"{path}: most of its .txt files have several lines. Set data.caption_lines to "
                "true if each line is a caption, or to false if each file is one caption."
            )
