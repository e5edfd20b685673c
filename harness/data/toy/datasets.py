"""Generated datasets. They are written in real layouts and read by the real adapters."""

import json
from pathlib import Path
from random import Random
from typing import Annotated

import numpy as np
from pydantic import Field

from harness.data.adapters.karpathy import CAPTIONS_PER_IMAGE
from harness.data.adapters.pedes import PersonSearch
from harness.data.adapters.precomp import Precomputed
from harness.data.corpus import Corpus
from harness.data.dataset import Dataset
from harness.settings import UnitInterval
from harness.utils.cache import get_or_build_entry
from harness.utils.hashing import compute_digest, compute_file_digest

from .people import Person, generate_caption, sample_population
from .views import generate_region_features, render_person

Size = Annotated[int, Field(ge=0, le=20_000)]


class _Generated(Dataset):
    origin = "generated"

    seed: Annotated[int, Field(ge=0)] = 0
    """The seed for the people, their images and their captions."""
    train: Size = 600
    """The number of training identities."""
    val: Size = 50
    """The number of validation identities."""
    test: Size = 100
    """The number of test identities. None of them occurs in another split."""
    twins: UnitInterval = 0.3
    """The fraction of identities that have a twin, with the colours of top and bottom swapped."""

    def write_files(self, directory: Path, people: dict[str, list[Person]], rng: Random) -> None:
        raise NotImplementedError

    def generate_files(self) -> Path:
        """Generate the dataset unless it is cached, and return its directory."""

        def build(directory: Path) -> None:
            rng = Random(self.seed)
            sizes = {"test": self.test, "val": self.val, "train": self.train}
            people = sample_population(
                rng, {name: size for name, size in sizes.items() if size}, self.twins
            )
            # A separate generator makes the test split independent of the size of train.
            self.write_files(directory, people, Random(f"captions {self.seed}"))

        code = [compute_file_digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
        settings = self.model_dump(exclude=set(Dataset.model_fields))
        return get_or_build_entry("generated", compute_digest(self.name, settings, code), build)


class ToyPedes(_Generated, PersonSearch):
    """Generated: drawn figures in coloured clothes, for person search."""

    name = "toy-pedes"
    annotations = ("captions.json",)

    views: Annotated[int, Field(ge=1, le=20)] = 3
    """The number of images of each identity. Each image has two captions."""

    def read(self, root: Path) -> Corpus:
        return super().read(self.generate_files())

    def write_files(self, directory: Path, people: dict[str, list[Person]], rng: Random) -> None:
        from PIL import Image

        (directory / "imgs").mkdir()
        noise_rng = np.random.default_rng(self.seed)
        entries = []
        for split, members in people.items():
            for index, person in enumerate(members):
                for view in range(self.views):
                    # BMP has no compressor whose version could change the fingerprint.
                    identity = f"{split}-{index}"
                    file = f"{split}-{index}-{view}.bmp"
                    Image.fromarray(render_person(person, noise_rng)).save(
                        directory / "imgs" / file
                    )
                    captions = [generate_caption(person, rng) for _ in range(2)]
                    entries.append(
                        {"split": split, "id": identity, "file_path": file, "captions": captions}
                    )
        (directory / self.annotations[0]).write_text(json.dumps(entries))


class ToyRegions(_Generated, Precomputed):
    """Generated: the same kind of people as 8 region features of width 64."""

    name = "toy-regions"

    def read(self, root: Path) -> Corpus:
        return super().read(self.generate_files())

    def write_files(self, directory: Path, people: dict[str, list[Person]], rng: Random) -> None:
        noise_rng = np.random.default_rng(self.seed)
        for split, members in people.items():
            stem = "dev" if split == "val" else split
            np.save(
                directory / f"{stem}_ims.npy",
                np.stack([generate_region_features(member, noise_rng) for member in members]),
            )
            captions = [
                generate_caption(member, rng)
                for member in members
                for _ in range(CAPTIONS_PER_IMAGE)
            ]
            (directory / f"{stem}_caps.txt").write_text("\n".join(captions))
