"""Flickr's layouts: one file with all captions, and a list of images for each split."""

from dataclasses import replace
from pathlib import Path

from harness.data.corpus import Corpus, Entry, assemble, clean_caption
from harness.data.dataset import find_entry
from harness.errors import InvalidInputError, MissingDataError

from .annotation_table import CAPTION_COLUMN_NAMES, IMAGE_COLUMN_NAMES
from .discovery import find_image_directories
from .files import read_lines
from .reader import ColumnMapping, iter_entries, read_annotation_table


def find_nested_entry(root: Path, *names: str) -> Path | None:
    """Find one of `names` in `root` or in a direct subdirectory, where archives are often unpacked."""
    if entry := find_entry(root, *names):
        return entry
    directories = sorted(root.glob("*/"))
    return next(filter(None, (find_entry(directory, *names) for directory in directories)), None)


def list_nested_entries(root: Path, *names: str) -> list[Path]:
    """Return the result of `find_nested_entry` for each of `names` that exists."""
    return [path for name in names if (path := find_nested_entry(root, name))]


def find_split_lists(root: Path, names: dict[str, str]) -> dict[str, Path]:
    """Return the path of each split's image list that exists. `names` maps splits to file names."""
    return {split: path for split, name in names.items() if (path := find_nested_entry(root, name))}


def read_with_split_lists(
    root: Path, path: Path, split_lists: dict[str, Path], required_files: str
) -> Corpus:
    """Read the captions in `path`, and assign images to splits in the order of `split_lists`.

    `required_files` describes the files that define the splits, for the error if they are missing.
    """
    table = read_annotation_table(path)
    image_column = table.require_column(*IMAGE_COLUMN_NAMES)
    columns = ColumnMapping(image_column, table.require_column(*CAPTION_COLUMN_NAMES))
    image_directory = next(
        iter(find_image_directories(path, table.columns[image_column], root)), root / "images"
    )
    if not split_lists and "split" in table.columns:
        return assemble(iter_entries(table, columns._replace(split="split")), image_directory)
    if not split_lists:
        raise MissingDataError(
            f"{path} does not say which images are in the official splits. Put {required_files} "
            "Or read it as the dataset `table`, which generates its own splits."
        )
    captions: dict[str, list[str]] = {}
    for entry in iter_entries(table, columns):
        cleaned = [clean_caption(caption, entry.place) for caption in entry.captions]
        captions.setdefault(entry.image.strip(), []).extend(cleaned)

    listed_entries = []
    for split, list_path in split_lists.items():
        listed_images: set[str] = set()
        for location, line in read_lines(list_path):
            name = line if "." in line else f"{line}.jpg"
            if name not in captions or name in listed_images:
                problem = (
                    "is listed twice" if name in listed_images else f"has no caption in {path.name}"
                )
                raise InvalidInputError(
                    f"{location}: {name} {problem}. Remove the line, or download both files again."
                )
            listed_images.add(name)
            listed_entries.append(Entry(location, split, name, captions[name]))
    if not listed_entries:
        raise InvalidInputError(
            f"{next(iter(split_lists.values()))} lists no image. Download it again."
        )
    unused_count = len(captions.keys() - {entry.image for entry in listed_entries})
    note = f"Images that have captions but are in no split: {unused_count}."
    return replace(
        assemble(listed_entries, image_directory), warnings=[note] if unused_count else []
    )
