"""Dataset roots of the form `hf://datasets/OWNER/NAME[@REVISION][/DIRECTORY]`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InvalidInputError, MissingDataError
from harness.model.hub import explain_failure

_SCHEME = "hf:"
_URI = re.compile(r"hf:/+datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_COMMIT = re.compile("[0-9a-f]{40}")


def is_hub_root(root: Path | str) -> bool:
    return str(root).lower().startswith(_SCHEME)


@dataclass(frozen=True)
class HubRoot:
    repository: str
    revision: str
    subpath: str

    @classmethod
    def parse(cls, root: Path) -> HubRoot:
        match = _URI.fullmatch(root.as_posix())
        if match is None or ".." in root.parts:
            raise InvalidInputError(
                f"The root {root.as_posix().replace(':/', '://', 1)} must have the form "
                "hf://datasets/OWNER/NAME, optionally followed by @REVISION and by /DIRECTORY."
            )
        return cls(match[1], match[2] or "main", match[3] or "")

    @property
    def name(self) -> str:
        """The name under which a store records the commit that `revision` first referred to."""
        return f"hf://datasets/{self.repository}@{self.revision}"

    def get_directory(self, commit: str) -> Path:
        """Return the local path of this root at `commit`, whether or not it has been downloaded."""
        from huggingface_hub import constants

        repository = f"datasets--{self.repository.replace('/', '--')}"
        return Path(
            constants.HF_HUB_CACHE, repository, "snapshots", commit, self.subpath
        ).absolute()

    def fetch(self, recorded_commits: Mapping[str, str], may_download: bool) -> str:
        """Return the commit of the local copy, which is downloaded if necessary and allowed.

        A commit in `recorded_commits` takes precedence over the hub's current one.
        """
        from huggingface_hub import snapshot_download

        revision = recorded_commits.get(self.name, self.revision)

        def download(is_local: bool) -> str:
            snapshot = snapshot_download(
                self.repository,
                repo_type="dataset",
                revision=revision,
                allow_patterns=[self.subpath, f"{self.subpath}/*"] if self.subpath else None,
                local_files_only=is_local,
            )
            return Path(str(snapshot)).name

        if _COMMIT.fullmatch(revision) or not may_download:
            try:
                return download(is_local=True)
            except (OSError, ValueError) as error:
                if not may_download:
                    raise MissingDataError(
                        f"{self.name} is not on this machine yet. `harness run` downloads it."
                    ) from error
        try:
            return download(is_local=False)
        except Exception as error:
            command = f"`hf download --repo-type dataset {self.repository} --revision {revision}`"
            raise InvalidInputError(
                f"Cannot fetch {self.name} from the Hugging Face hub: {explain_failure(error, command)}."
            ) from error
