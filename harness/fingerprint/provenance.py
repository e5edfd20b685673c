"""Detection of test images, or their identities, in the training data of a model's weights."""

from collections.abc import Sequence

import numpy as np

from harness.store.record import SplitProvenance
from harness.store.store import Store

PIXELS_SUFFIX = "pixels"


def digests_to_array(digests: Sequence[str]) -> np.ndarray:
    """Convert 16-digit hexadecimal `digests` to a uint64 array."""
    return np.frombuffer(bytes.fromhex("".join(digests)), ">u8").astype(np.uint64)


def _find_members(hashes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return which of `hashes` are among the millions of `candidates`, without sorting those.

    The hash 0, of a missing image, matches nothing.
    """
    sorted_hashes = np.sort(np.append(hashes, np.uint64(0)))
    nearest = sorted_hashes.take(np.searchsorted(sorted_hashes, candidates), mode="clip")
    return np.isin(hashes, candidates[nearest == candidates]) & (hashes != 0)


class LeakDetector:
    """Arrays of image hashes, from the data or from `stores`. With F as a split's fingerprint:

    F           The hash of each image's file or features.
    F-pixels    The hash of each image's decoded pixels, which a lossless copy keeps.
    F-TEST      The file hashes of those images of the split TEST whose identity is in F.
    """

    def __init__(self, store: Store) -> None:
        self.stores = [store]
        self.image_hashes: dict[str, np.ndarray] = {}
        self._missing_names: set[str] = set()
        self._leak_counts: dict[tuple[tuple[str, ...], str], int] = {}

    def get_hashes(self, name: str) -> np.ndarray | None:
        if name not in self.image_hashes and name not in self._missing_names:
            stored = (store.load_image_hashes(name) for store in self.stores)
            if (hashes := next((array for array in stored if array is not None), None)) is None:
                self._missing_names.add(name)
            else:
                self.image_hashes[name] = hashes
        return self.image_hashes.get(name)

    def add_hashes(self, name: str, digests: np.ndarray) -> None:
        self.image_hashes[name] = digests
        self._leak_counts.clear()

    def add_store(self, store: Store) -> None:
        self.stores.append(store)
        self._missing_names.clear()

    def count_leaks(
        self, provenance: Sequence[SplitProvenance], test_images: str, benchmark: str | None
    ) -> int:
        """Count the images of the split `test_images` that occur in `provenance`, or whose identity
        does.

        The splits of `benchmark` itself are ignored: their few duplicates affect every method
        equally.
        """
        splits = tuple(
            s.images
            for s in provenance
            if s.images and not (benchmark and s.benchmark == benchmark)
        )
        if (splits, test_images) not in self._leak_counts:
            pixels = f"{test_images}-{PIXELS_SUFFIX}"
            pairs = [(test_images, name) for s in splits for name in (s, f"{s}-{test_images}")]
            pairs += [(pixels, f"{split}-{PIXELS_SUFFIX}") for split in splits]
            arrays = (
                (self.get_hashes(target), self.get_hashes(source)) for target, source in pairs
            )
            hits = [_find_members(a, b) for a, b in arrays if a is not None and b is not None]
            self._leak_counts[splits, test_images] = int(np.any(hits, axis=0).sum())
        return self._leak_counts[splits, test_images]

    def get_unchecked_datasets(self, provenance: Sequence[SplitProvenance]) -> list[str]:
        """Return the datasets in `provenance` whose image hashes no store has."""
        names = (s.dataset for s in provenance if s.images and self.get_hashes(s.images) is None)
        return list(dict.fromkeys(names))

    def save_hashes(self, fingerprints: set[str]) -> None:
        """Store the known arrays that concern only the splits `fingerprints`."""
        for name, hashes in self.image_hashes.items():
            if set(name.split("-")) <= {*fingerprints, PIXELS_SUFFIX}:
                self.stores[0].save_image_hashes(name, hashes)
