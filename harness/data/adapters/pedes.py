"""The person-search benchmarks: a JSON list of images, each with an identity and captions."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from harness.data.corpus import Corpus, Entry, assemble
from harness.data.dataset import Dataset, find_entry

from .discovery import find_annotation_files
from .reader import ColumnMapping, iter_entries, read_annotation_table


def _read_entries(path: Path) -> Iterator[Entry]:
    table = read_annotation_table(path)
    columns = ColumnMapping(
        image=table.require_column("file_path", "img_path"),
        caption=table.require_column("captions"),
        identity=table.require_column("id"),
        split=table.require_column("split"),
    )
    return iter_entries(table, columns)


class PersonSearch(Dataset):
    """The base class of person-search datasets. `annotations` lists the annotation file's names."""

    annotations: ClassVar[tuple[str, ...]]

    @property
    def people(self) -> bool:
        return True

    def read(self, root: Path) -> Corpus:
        path = self.find(root, *self.annotations)
        return assemble(_read_entries(path), find_entry(root, "imgs") or root / "imgs")

    def files_read(self, root: Path) -> list[Path]:
        return [self.find(root, *self.annotations)]


class CuhkPedes(PersonSearch):
    """CUHK-PEDES: person crops with about two descriptions each."""

    name = benchmark = "cuhk-pedes"
    annotations = ("reid_raw.json",)
    obtain = (
        "Its authors give it on request, for research: "
        "https://github.com/ShuangLI59/Person-Search-with-Natural-Language-Description."
    )
    official = {
        "train": (34_054, 68_126, 11_003),
        "val": (3_078, 6_158, 1_000),
        "test": (3_074, 6_156, 1_000),
    }


class IcfgPedes(PersonSearch):
    """ICFG-PEDES: person crops with one description each, and no validation split."""

    name = benchmark = "icfg-pedes"
    annotations = ("ICFG-PEDES.json", "ICFG_PEDES.json")
    obtain = "Its authors give it on request, for research: https://github.com/zifyloo/SSAN."
    official = {"train": (34_674, 34_674, 3_102), "test": (19_848, 19_848, 1_000)}


class RstpReid(PersonSearch):
    """RSTPReid: five crops of each person, with two descriptions each."""

    name = benchmark = "rstpreid"
    annotations = ("data_captions.json",)
    obtain = "Download it from https://github.com/NjtechCVLab/RSTPReid-Dataset."
    official = {
        "train": (18_505, 37_010, 3_701),
        "val": (1_000, 2_000, 200),
        "test": (1_000, 2_000, 200),
    }


class UFine6926(PersonSearch):
    """UFine6926: person crops with two long descriptions each, and no validation split."""

    name = benchmark = "ufine6926"
    annotations = ("train.json", "test.json")
    obtain = "Its authors give it on request: https://github.com/Zplusdragon/UFineBench."
    official = {"train": (18_577, 37_154, 4_926), "test": (7_629, 15_258, 2_000)}

    def read(self, root: Path) -> Corpus:
        files = self.files_read(root)
        return assemble((entry for file in files for entry in _read_entries(file)), files[0].parent)

    def files_read(self, root: Path) -> list[Path]:
        """Return the annotation files: one for each split, or one of any name for both."""
        files = [file for name in self.annotations if (file := find_entry(root, name))]
        if not files and root.exists():
            files = find_annotation_files(root)
        if not files:
            raise self.missing(root / self.annotations[-1])
        return files
