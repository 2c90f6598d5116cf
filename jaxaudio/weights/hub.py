"""Files on the Hugging Face hub, addressed as `hf://<owner>/<repo>/<path>[@<revision>]`."""

import logging
import re
import ssl
from pathlib import Path

from jaxaudio.errors import JaxAudioError

log = logging.getLogger(__name__)
_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)/(?P<path>[^@]+)(?:@(?P<revision>[\w./-]+))?")


class HubError(JaxAudioError):
    """A file could not be downloaded."""


class NotOnHub(HubError):
    """The repository answered, and has no such file."""


def is_address(name: str) -> bool:
    return name.startswith("hf://")


def parse(address: str) -> tuple[str, str, str | None]:
    """The repository, the path in it, and the revision if there is one."""
    match = _ADDRESS.fullmatch(address)
    if not match or ".." in match["path"].split("/"):
        raise JaxAudioError(f"{address} is not a hub address of the form hf://owner/repo/path@revision.")
    return match["repo"], match["path"], match["revision"]


def cached(address: str) -> Path | None:
    """The file, if it was downloaded before. Makes no request."""
    from huggingface_hub import try_to_load_from_cache

    repo, path, revision = parse(address)
    found = try_to_load_from_cache(repo, path, revision=revision)
    if found is not None and not isinstance(found, str):
        raise NotOnHub(f"{repo} has no file {path}.")
    return Path(found) if found else None


def fetch(address: str) -> Path:
    """The cached file, or else a download of it."""
    if found := cached(address):
        return found
    from huggingface_hub import errors, hf_hub_download

    repo, path, revision = parse(address)
    log.info("Downloading %s from %s", path, repo)
    try:
        return Path(hf_hub_download(repo, path, revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise NotOnHub(f"{repo} has no file {path}.") from error
    except Exception as error:  # the client passes on whatever its transport raised
        raise HubError(f"Cannot download {path} from {repo}: {_explain(error, repo, revision)}") from error


def _explain(error: BaseException, repo: str, revision: str | None) -> str:
    """Why a download failed, and what to do about it."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # "not cached either", around the request's own error
        error = error.__cause__ or error
    page, starter = f"https://huggingface.co/{repo}", "To try jaxaudio without a download, use --model starter."
    match error:
        case errors.OfflineModeIsEnabled():
            return f"it is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE. {starter}"
        case errors.GatedRepoError():
            return f"the repository is gated. Accept its terms at {page} and run `hf auth login`. {starter}"
        case errors.RepositoryNotFoundError():
            return "there is no such repository, or it is private. Check the name; if private, run `hf auth login`."
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision or 'main'}. Choose a branch, tag or commit listed at {page}."
        case errors.HFValidationError():
            return f"that is not a repository's name. {error}"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            if status in (401, 403):
                return f"the hub refused access ({status}). Check HF_TOKEN, or run `hf auth login`. {starter}"
            return f"the hub answered {status}. Try again later. {starter}"
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError | ssl.SSLError):
            folder = constants.HF_HUB_CACHE
            return f"the cache {folder} cannot be written ({error.strerror}). Mend that, or set HF_HUB_CACHE."
    reason = f"{type(error).__name__}: {error}"
    return f"the transfer failed ({reason}). Check the connection, and any proxy or HF_ENDPOINT. {starter}"
