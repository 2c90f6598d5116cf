"""Addresses such as s3://bucket/name, and what their drivers' errors mean to a user."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxaudio.errors import JaxAudioError

logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # or it prints a traceback before our message
_PROTOCOL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)(?:://|::(?=.*://))")  # one letter would be a Windows drive
_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # by protocol
_KEY_ADVICE = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and what that key may do.",
    "gcs": "Check GOOGLE_APPLICATION_CREDENTIALS, or the machine's service account, and what that account may do.",
}
# The drivers are optional, so their errors are told by name.
_NO_KEY = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "GoogleAuthError"}
_NO_ANSWER = {
    "ConnectionError",
    "TimeoutError",
    "HTTPClientError",
    "IncompleteRead",
    "ResponseParserError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ChecksumError",
    "TransportError",
}
_BUSY_STATUSES = {408, 429, 500, 502, 503, 504}
_BUSY_CODES = {"RequestTimeout", "ConditionalRequestConflict", "IncompleteBody"}


def protocol_of(text: object) -> str | None:
    match = _PROTOCOL.match(text) if isinstance(text, str) else None
    return match[1].lower() if match else None


def is_address(text: object) -> bool:
    return protocol_of(text) is not None


def shown(text: object) -> str:
    """Without the password or signature that an address in it may have."""
    return _QUERY.sub(r"\1", _PASSWORD.sub("", str(text)))


def plain_form(address: str) -> str:
    """Equal for the ways to write one object's address, such as gs:// and gcs://, or behind a cache."""
    protocol, _, path = shown(address).rpartition("::")[2].partition("://")
    return f"{EXTRAS.get(protocol.lower(), protocol.lower())}://{path.strip('/')}"


def open_address(address: str, **options: Any) -> tuple[Any, str]:
    """The fsspec file system, and the path within it."""
    import fsspec

    protocol = protocol_of(address) or ""
    with explained(address):
        return fsspec.url_to_fs(protocol + address[len(protocol) :], **options)


@contextmanager
def explained(address: str, action: str = "read") -> Iterator[None]:
    """Turn whatever a driver raises into one message."""
    try:
        yield
    except JaxAudioError:
        raise
    except Exception as error:
        raise JaxAudioError(f"Cannot {action} {shown(address)}: {reason(error, address)}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def answer_in(error: BaseException) -> tuple[int | None, str]:
    """The HTTP status behind an error, and S3's code for it."""
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code", "")
        if isinstance(status := getattr(cause, "status", None) or getattr(cause, "code", None), int):
            return status, ""
    return (403 if str(error).startswith("Forbidden") else None), ""  # gcsfs gives that one as text alone


def may_pass(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    status, code = answer_in(error)
    return status in _BUSY_STATUSES or code in _BUSY_CODES or bool(_kinds(error) & _NO_ANSWER)


def reason(error: BaseException, address: str) -> str:
    """The cause and the remedy, as the end of a sentence."""
    extra = EXTRAS.get(protocol_of(address) or "", "")
    status, code = answer_in(error)
    said = " ".join(shown(error).split()).rstrip(".")[:300] or type(error).__name__
    if isinstance(error, ImportError):
        return f"its driver is missing. Install the `{extra}` extra: pip install 'jaxaudio[{extra}]'" if extra else said
    if code == "NoSuchBucket":
        return "there is no such bucket. Check its name, or create it."
    if may_pass(error):
        endpoint = os.environ.get("AWS_ENDPOINT_URL") if extra == "s3" else None
        setting = f" and AWS_ENDPOINT_URL ({shown(endpoint)})" if endpoint else ""
        return f"the server is not answering ({said}). Check the network{setting}."
    advice = _KEY_ADVICE.get(extra, "Check the credentials.")
    if _kinds(error) & _NO_KEY:
        return f"there is no key to use ({said}). {advice}"
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        return f"the server refused the key ({code or said}). {advice}"
    if isinstance(error, FileNotFoundError):
        return "there is no such bucket or file." if extra else "there is no such file."
    return f"{said}."
