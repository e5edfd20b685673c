"""Person-search pretraining sets: millions of crops with generated captions, all for training."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from harness.data.corpus import Corpus, Entry, assemble
from harness.data.dataset import Dataset, find_entry
from harness.errors import InvalidInputError
from harness.settings import Patterns

from .discovery import sort_naturally
from .files import stream_json
from .reader import normalize_identity, parse_numbers


def _get_field(record: Any, key: str, expected_type: Any, location: str) -> Any:
    value = record.get(key) if isinstance(record, dict) else None
    items = value if isinstance(value, list) else ()
    if not isinstance(value, expected_type) or not all(isinstance(item, str) for item in items):
        problem = "is missing" if value is None else f"is {value!r:.60}"
        raise InvalidInputError(
            f"{location}: {key} {problem}. Read a file of another layout as the dataset `table`."
        )
    return value


class PretrainingSet(Dataset):
    """The base class of pretraining sets, which have only a training split."""

    @property
    def people(self) -> bool:
        return True

    def _assemble(self, entries: Iterator[Entry], image_directory: Path, path: Path) -> Corpus:
        """Assemble `entries`, which are read from `path`, leaving out their empty captions."""
        empty_count = 0

        def iter_entries() -> Iterator[Entry]:
            nonlocal empty_count
            for entry in entries:
                captions = [caption for caption in entry.captions if caption.strip()]
                empty_count += len(entry.captions) - len(captions)
                if captions:
                    yield entry._replace(captions=captions)

        corpus = assemble(iter_entries(), image_directory)
        if not corpus.splits:
            raise InvalidInputError(f"{path} has no captions. Download it again.")
        note = f"Captions left out as empty or failed: {empty_count:,}."
        return replace(corpus, warnings=[note] if empty_count else [])


class SynthPedes(PretrainingSet):
    """SYNTH-PEDES: 4.8 million crops of 312,321 people, with generated captions."""

    name = "synth-pedes"
    obtain = "Download it, for research, from https://github.com/Zplusdragon/PLIP."

    prompt_captions: bool = False
    """Also train on each image's `prompt_caption`, a sentence made from a template."""

    def files_read(self, root: Path) -> list[Path]:
        return [self.find(root, "synthpedes_dataset.json", "synthpedes-dataset.json")]

    def read(self, root: Path) -> Corpus:
        (path,) = self.files_read(root)
        return self._assemble(self._iter_entries(path), root, path)

    def _iter_entries(self, path: Path) -> Iterator[Entry]:
        keys = ("captions", "prompt_caption") if self.prompt_captions else ("captions",)
        for number, record in enumerate(stream_json(path), 1):
            location = f"{path}, entry {number}"
            yield Entry(
                location,
                "train",
                _get_field(record, "file_path", str, location),
                [caption for key in keys for caption in _get_field(record, key, list, location)],
                normalize_identity(_get_field(record, "id", int | str, location)),
            )


class Mals(PretrainingSet):
    """MALS: 1.5 million generated pictures of people, with captions and 27 attributes (`label`)."""

    name = "mals"
    obtain = "Download it, for research, from https://github.com/Shuyu-XJTU/APTM."

    def files_read(self, root: Path) -> list[Path]:
        directory = self.find(root, "gene_attrs")
        if files := sort_naturally(directory.glob("g_*_attrs.json")):
            return files
        raise self.missing(directory / "g_4x_attrs.json")

    def read(self, root: Path) -> Corpus:
        files = self.files_read(root)
        return self._assemble(self._iter_entries(files, root), root, files[0].parent)

    def _iter_entries(self, files: list[Path], root: Path) -> Iterator[Entry]:
        names = {entry.name for entry in root.iterdir()}
        for path in files:
            for number, record in enumerate(stream_json(path), 1):
                location = f"{path}, entry {number}"
                image = _get_field(record, "image", str, location)
                # The groups' directories may be beside gene_crop/ instead of in it.
                beside = image.removeprefix("gene_crop/")
                yield Entry(
                    location,
                    "train",
                    beside if beside.partition("/")[0] in names else image,
                    [_get_field(record, "caption", str, location)],
                    columns={"label": parse_numbers(record.get("label"))},
                )


_CAPTION_FILES = ("Ts-qwen", "Ts-shikra", "Td-qwen", "Td-shikra")
_IMAGE_DIRECTORIES = ("LUPerson_images/LUPerson-MLLM", "LUPerson_images", "LUPerson-MLLM", "images")


def _is_failed_generation(caption: str) -> bool:
    return "<" in caption or "description]" in caption


class LupersonMllm(PretrainingSet):
    """LUPerson-MLLM: a million crops, each with four captions from multimodal language models."""

    name = "luperson-mllm"
    obtain = (
        "The captions are at https://github.com/WentaoTan/MLLM4Text-ReID, and the images come from "
        "LUPerson, on request."
    )

    caption_files: Patterns = _CAPTION_FILES
    """The caption files to read, without `.json`."""

    def files_read(self, root: Path) -> list[Path]:
        directory = find_entry(root, "caption", "captions") or root / "captions"
        return [self.find(directory, f"{name}.json") for name in self.caption_files]

    def read(self, root: Path) -> Corpus:
        files = self.files_read(root)
        candidates = [root / name for name in _IMAGE_DIRECTORIES]
        image_directory = next(filter(Path.is_dir, candidates), candidates[0])
        return self._assemble(self._iter_entries(files), image_directory, root)

    def _iter_captions(self, files: list[Path]) -> Iterator[tuple[str, str, str]]:
        """Yield the location, the image's base name and the text of each caption in `files`."""
        for path in files:
            for key, caption in stream_json(path, is_mapping=True):
                if not isinstance(caption, str):
                    raise InvalidInputError(
                        f"{path}: {key} has {caption!r:.60} instead of a caption."
                    )
                yield str(path), posixpath.basename(key.replace("\\", "/")), caption

    def _iter_entries(self, files: list[Path]) -> Iterator[Entry]:
        """Yield each caption. As in the release, one of the image's `Ts` captions replaces a failed one."""
        failures = []
        for location, image, caption in self._iter_captions(files):
            if _is_failed_generation(caption):
                failures.append((location, image))
            else:
                yield Entry(location, "train", image, [caption])
        substitutes: dict[str, list[str]] = {image: [] for _, image in failures}
        static_files = [path for path in files if failures and path.name.lower().startswith("ts-")]
        for _, image, caption in self._iter_captions(static_files):
            if image in substitutes and not _is_failed_generation(caption):
                substitutes[image].append(caption)
        rng = Random(0)
        for location, image in failures:
            choices = substitutes[image] or [""]
            yield Entry(location, "train", image, [choices[int(rng.random() * len(choices))]])


class WebPerson(PretrainingSet):
    """WebPerson: up to 5 million crops from the web, with two generated captions each."""

    name = "webperson"
    obtain = "See https://github.com/Multimodal-Representation-Learning-MRL/GA-DMS."

    annotations: str = "100w.json"
    """The name of the annotation file. The default is the subset of a million images."""

    def files_read(self, root: Path) -> list[Path]:
        return [self.find(root, self.annotations)]

    def read(self, root: Path) -> Corpus:
        (path,) = self.files_read(root)
        return self._assemble(self._iter_entries(path), root / "images", path)

    def _iter_entries(self, path: Path) -> Iterator[Entry]:
        for number, element in enumerate(stream_json(path), 1):
            location = f"{path}, entry {number}"
            for image, record in element.items() if isinstance(element, dict) else [("", None)]:
                texts = (_get_field(record, key, str, location) for key in ("caption1", "caption2"))
                # The release deletes this misspelt line break.
                yield Entry(location, "train", image, [text.replace("/n", "") for text in texts])
