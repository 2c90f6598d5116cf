"""Errors as OpenAI's clients expect them."""

import logging
import re
import traceback
from contextvars import ContextVar
from typing import Any

from jax.errors import JaxRuntimeError

from jaxaudio.errors import JaxAudioError

log = logging.getLogger(__name__)
request_id = ContextVar("request_id", default="-")
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_PATH_START = r"(?<![\w:/.~<-])[.~]*/(?=[^\s>])"
# From a path's first slash to its last. A folder's name may hold spaces, so this errs towards taking too much.
_FOLDERS = re.compile(rf"{_PATH_START}(?:(?:(?!\s\W?{_PATH_START})[^/:\n])*/)*")


class ApiError(JaxAudioError):
    """Clients try again after 408, 409, 429 and 5xx, so a request that can never succeed gets none of those."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_value", param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1" if self.status == 429 else "5"} if self.status in (429, 503) else {}


def without_paths(message: object) -> str:
    """Shorten each path in a message of the library's to its last name, so that a client may see it."""
    return _FOLDERS.sub("", str(message))


def log_fault(what: str, error: BaseException) -> None:
    """Log a traceback. A message may quote the user's text, so only those of the system and the device are shown."""
    lines, seen = [f"{request_id.get()} {what}\n"], []
    cause: BaseException | None = error
    while cause and cause not in seen:
        message = f": {str(cause)!r}" if isinstance(cause, OSError | MemoryError | JaxRuntimeError) else ""
        lines += ["Traceback:\n", *traceback.format_tb(cause.__traceback__), f"{type(cause).__name__}{message}\n"]
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    log.error("%s", "".join(lines).rstrip())


def as_api_error(error: BaseException) -> ApiError:
    """Return what the client is told. The traceback of a fault of ours goes to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, JaxAudioError):
        return ApiError(without_paths(error))
    log_fault("A request failed.", error)
    return ApiError("The server failed. Its log has the details.", 500, "internal_error")
