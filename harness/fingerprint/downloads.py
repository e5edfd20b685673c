"""Identity of weights from the hub, whose content may change under the same name.

They enter an id by name, so planning needs no download. A store records the first hash of each
name, and a machine with a different copy gets different ids.
"""

from functools import cached_property

from harness.errors import TrialError
from harness.model.spec import ModelSettings
from harness.store.store import Store
from harness.utils.hashing import compute_content_digest


def _hash_local_copies(settings: ModelSettings) -> dict[str, str]:
    return {
        name: compute_content_digest(path) for name, path in settings.hub_copies().items() if path
    }


class DownloadTracker:
    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def _stored_digests(self) -> dict[str, str]:
        return self.store.load_download_digests()

    def get_digests(self, settings: ModelSettings) -> tuple[dict[str, str], dict[str, str]]:
        """Return the hashes of this machine's copies, and the subset that differs from the store's."""
        local_digests = _hash_local_copies(settings)
        changed = {
            name: file_digest
            for name, file_digest in local_digests.items()
            if self._stored_digests.get(name, file_digest) != file_digest
        }
        return local_digests, changed


def verify_downloads(
    settings: ModelSettings, expected: dict[str, str], store: Store
) -> dict[str, str]:
    """Return the hashes of the hub files that a trial loaded, and record new ones in `store`.

    Raise `TrialError` if one differs from its hash in `expected`, or else from that in `store`.
    """
    local_digests = _hash_local_copies(settings)
    stored_digests = store.load_download_digests() if local_digests else {}
    for name, file_digest in local_digests.items():
        planned_digest = expected.get(name) or stored_digests.get(name, file_digest)
        if file_digest != planned_digest:
            raise TrialError(
                f"This machine's copy of {name} is not the one that the trial was planned with: "
                "it has changed on the hub. Give all machines the same copy with `hf download`, "
                "and run the suite again. Different weights get different trial ids."
            )
        if name not in stored_digests:
            store.save_download_digest(name, file_digest)
    return local_digests
