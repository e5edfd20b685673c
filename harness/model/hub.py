"""Downloading and locating files from the Hugging Face hub."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from harness.errors import InvalidInputError, format_error


class HubFileNotFoundError(InvalidInputError):
    """The repository has none of the files, or HF_HUB_OFFLINE is set and the cache has none."""


def find_cached_hub_file(repository: str, files: Sequence[str]) -> Path | None:
    """Return the cached path of the first of `files` that is in the cache, or None."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached_paths = [try_to_load_from_cache(repository, file) for file in files]
    except ValueError:  # an invalid name, which `fetch_hub_file` reports
        return None
    return next((Path(path) for path in cached_paths if isinstance(path, str)), None)


def fetch_hub_file(repository: str, files: str | Sequence[str], setting: str | None = None) -> Path:
    """Return the local path of the first of `files` that `repository` has, downloading if needed.

    A cached file takes precedence, so that no trial waits for the network. All files of a
    repository come from the revision in the cache. Error messages name `setting` as the way to use
    a local copy.
    """
    from huggingface_hub import constants, hf_hub_download

    files = [files] if isinstance(files, str) else files
    if cached_path := find_cached_hub_file(repository, files):
        return cached_path
    for file in files:
        try:
            revision = get_cached_revision(repository)
            return Path(hf_hub_download(repository, file, revision=revision))
        except Exception as error:
            if _is_missing_file(error):
                continue
            error_type = HubFileNotFoundError if constants.HF_HUB_OFFLINE else InvalidInputError
            explanation = explain_failure(error, f"`hf download {repository} {file}`")
            raise error_type(_format_failure(repository, file, explanation, setting)) from error
    explanation = (
        "the repository has no such file (HTTP 404). Check the name. If the file is newer than "
        f"this machine's copy of the repository, run `hf download {repository}`"
    )
    raise HubFileNotFoundError(
        _format_failure(repository, " or ".join(files), explanation, setting)
    )


def get_cached_revision(repository: str) -> str | None:
    """Return the commit that `main` points to in the cache."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    directory = repo_folder_name(repo_id=repository, repo_type="model")
    reference = Path(constants.HF_HUB_CACHE, directory, "refs", "main")
    return reference.read_text().strip() if reference.is_file() else None


def _get_status_code(error: BaseException | None) -> int | None:
    """Return the HTTP status of `error` or of its cause. The client reports most as a cache miss."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return _get_status_code(error.__cause__) if response is None else response.status_code


def _is_missing_file(error: Exception) -> bool:
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    is_repository_error = isinstance(error, RepositoryNotFoundError | RevisionNotFoundError)
    return _get_status_code(error) == HTTPStatus.NOT_FOUND and not is_repository_error


def explain_failure(error: Exception, download_command: str) -> str:
    """Return the cause of a failed download, and its remedy."""
    from huggingface_hub import errors

    status = _get_status_code(error)
    if isinstance(error, errors.HFValidationError):
        return "that is neither a valid repository name nor a local path. Check the name"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the revision in this machine's cache no longer exists. Run {download_command}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return (
            f"the repository does not exist, or is private or gated (HTTP {status}). Check the "
            "name, or get access and run `hf auth login`"
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "the hub's rate limit is reached (HTTP 429). Try again later, or run `hf auth login`"
    if status:
        return f"the hub answered with an error (HTTP {status}). Try again later"
    if isinstance(error, OSError) and error.errno:
        return f"{format_error(error)}. Check the cache directory, which HF_HOME sets"
    reason = format_error(error.__cause__ or error)
    return f"the hub is unreachable ({reason}). With a network, run {download_command}"


def _format_failure(repository: str, file: str, explanation: str, setting: str | None) -> str:
    alternative = f" Or set {setting} to the path of a local copy." if setting else ""
    return f"Cannot fetch {file} of {repository} from the Hugging Face hub: {explanation}.{alternative}"
