"""Files on the Hugging Face hub, addressed as `hf://<owner>/<repo>/<path>[@<revision>]`."""

import logging
import re
from pathlib import Path

from jaxaudio.errors import JaxAudioError

log = logging.getLogger(__name__)
_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)/(?P<path>[^@]+)(?:@(?P<revision>[\w./-]+))?")


class HubError(JaxAudioError):
    """The hub refused a file or could not be reached."""


class NotOnHub(HubError):
    """The repository answered, and has no such file."""


def is_address(name: str) -> bool:
    return name.startswith("hf://")


def _parse(address: str) -> tuple[str, str, str | None]:
    match = _ADDRESS.fullmatch(address)
    if not match or ".." in match["path"].split("/"):
        raise JaxAudioError(f"{address} is not a hub address of the form hf://owner/repo/path@revision.")
    return match["repo"], match["path"], match["revision"]


def cached(address: str) -> Path | None:
    """The file, if it was downloaded before. Makes no request."""
    from huggingface_hub import try_to_load_from_cache

    repo, path, revision = _parse(address)
    found = try_to_load_from_cache(repo, path, revision=revision)
    if found is not None and not isinstance(found, str):
        raise NotOnHub(f"{repo} has no file {path}.")
    return Path(found) if found else None


def fetch(address: str) -> Path:
    """The cached file, or else a download of it."""
    if found := cached(address):
        return found
    from huggingface_hub import errors, hf_hub_download

    repo, path, revision = _parse(address)
    log.info("Downloading %s from %s", path, repo)
    try:
        return Path(hf_hub_download(repo, path, revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise NotOnHub(f"{repo} has no file {path}.") from error
    except Exception as error:  # the client passes on whatever its transport raised
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = f"the hub answered {status}" if status else f"the hub cannot be reached ({type(cause).__name__})"
        raise HubError(
            f"Cannot download {path} from {repo}: {reason}. If the repository is gated, accept its terms at "
            f"https://huggingface.co/{repo} and run `hf auth login`. To try jaxaudio offline, use --model starter."
        ) from error
