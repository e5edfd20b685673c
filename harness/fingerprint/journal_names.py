"""The name of a search's journal. It excludes the budget, so a larger budget resumes the search."""

from dataclasses import dataclass
from typing import NamedTuple

from harness.store.record import Record
from harness.utils.hashing import compute_digest

from . import legacy
from .settings import EffectiveSettings


class SearchDefinition(NamedTuple):
    space: str
    algorithm: str
    scheduler: str
    seed: int


@dataclass(frozen=True)
class JournalName:
    first_record: Record
    """The search trial at the lowest value of every searched setting."""
    settings: EffectiveSettings
    definition: SearchDefinition

    @property
    def _parts(self) -> list[str]:
        label = compute_digest(self.first_record.target.name)[:6]
        search_keys = [self.settings.compute_search_key(), compute_digest(*self.definition)]
        return [*search_keys, label, self.first_record.version, self.first_record.data]

    def __str__(self) -> str:
        return "-".join(self._parts)

    def find_candidates(self, names: list[str], is_data_missing: bool) -> list[str]:
        """Return the journals among `names` that may hold this search under another code version.

        The caller must confirm a candidate by matching its search trials.
        """
        settings, definition, label, version, data = self._parts
        candidates = []
        for name in names:
            parts = ["", "", *name.partition("+")[0].split("-")][-5:]
            *stored_keys, stored_label, stored_version, stored_data = parts
            if stored_keys[0]:
                is_match = stored_keys[1] == definition and (
                    stored_keys[0] == settings or stored_version != version
                )
            else:
                is_match = stored_keys[1] == legacy.compute_search_key(
                    self.first_record, self.definition
                )
            if is_match and (stored_label == label if is_data_missing else stored_data == data):
                candidates.append(name)
        # Without the data, matches on several datasets are ambiguous.
        data_keys = {name.partition("+")[0].rpartition("-")[2] for name in candidates}
        return candidates if len(data_keys) == 1 else []
