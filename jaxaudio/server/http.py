"""Reading requests and sending replies: what the routes share."""

import asyncio
import json
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from fastapi import Depends, Request, Response
from starlette.datastructures import FormData
from starlette.types import Receive, Scope, Send

from jaxaudio.audio.shaping import Shaping
from jaxaudio.errors import JaxAudioError, JaxAudioWarning
from jaxaudio.files import decode_text
from jaxaudio.server.errors import ApiError, without_paths
from jaxaudio.server.settings import STALLED_READER_SECONDS

Result = TypeVar("Result")
MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "ulaw": "audio/PCMU",
    "alaw": "audio/PCMA",
}
SHAPING = {"sample_rate": int, "loudness": float}
_long_work = ThreadPoolExecutor(2, "long-work")
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def parse_object(content: bytes, label: str = "The body") -> dict[str, Any]:
    """A field that is null counts as absent."""
    try:
        body = json.loads(decode_text(content, label))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"{label} is not valid JSON: {error}.", code="invalid_json") from error
    if not isinstance(body, dict):
        raise ApiError(f"{label} must be a JSON object.", code="invalid_json")
    return {name: value for name, value in body.items() if value is not None}


async def read_object(request: Request) -> dict[str, Any]:
    return parse_object(await request.body())


def too_large(limit: int, label: str = "The request", param: str | None = None) -> ApiError:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    return ApiError(f"{label} is over the limit of {size}.", 413, "request_too_large", param)


async def _read_form(request: Request) -> AsyncIterator[FormData]:
    async with request.form(max_files=1, max_fields=16) as form:
        yield form


Form = Annotated[FormData, Depends(_read_form)]


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name the field that the block's errors are about."""
    try:
        yield
    except ApiError:
        raise
    except JaxAudioError as error:
        raise ApiError(without_paths(error), param=param) from error


def read_shaping(format: str, fields: Mapping[str, Any]) -> Shaping:
    """From JSON, a form or a query. In the last two, numbers come as text."""
    with blaming("response_format"):
        shaping = Shaping(format)
    for name, kind in SHAPING.items():
        value: Any = fields.get(name)
        if isinstance(value, str):
            with suppress(ValueError):
                value = kind(value) if value else None
        with blaming(name):
            shaping = replace(shaping, **{name: value})
    return shaping


def header_text(text: str) -> str:
    """Percent-encoded, so that a user's text can neither end the header nor fail to encode."""
    return quote(text.strip()[:500], safe=" /:,;.'()@", errors="replace").strip()


def warning_header(notes: list[str]) -> dict[str, str]:
    return {"X-Warning": header_text(" ".join(notes))} if notes else {}


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


async def long_work(function: Callable[..., Result], *arguments: Any) -> Result:
    """Cloning and whole-file encoding have threads of their own, so that streams never queue behind them."""
    return await asyncio.get_running_loop().run_in_executor(_long_work, copy_context().run, function, *arguments)


class _WarningRelay:
    def __init__(self) -> None:
        self._show = warnings.showwarning

    def __call__(self, message: Warning | str, *details: Any, **more: Any) -> None:
        collected = _collected.get()
        if collected is not None and isinstance(message, JaxAudioWarning):
            collected.append(without_paths(message))
        else:
            self._show(message, *details, **more)


@contextmanager
def warnings_into(notes: list[str]) -> Iterator[None]:
    """Send this request's warnings to its client. `warnings.catch_warnings` would mix those of all threads."""
    if not isinstance(warnings.showwarning, _WarningRelay):
        warnings.simplefilter("always", JaxAudioWarning)
        warnings.showwarning = _WarningRelay()
    token = _collected.set(notes)
    try:
        yield
    finally:
        _collected.reset(token)


class Reply:
    """A response sent in parts. A part that the client does not take in time raises `TimeoutError`."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = False

    async def start(self, headers: Mapping[str, str]) -> None:
        self.started = True
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, content: bytes, is_last: bool = False) -> None:
        if content or is_last:
            async with asyncio.timeout(STALLED_READER_SECONDS):
                await self._send({"type": "http.response.body", "body": content, "more_body": not is_last})


async def until_first(*works: Awaitable[None]) -> None:
    """Run them until one ends or fails, then cancel the rest and wait for them to clear up."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for error in [task.exception() for task in tasks if not task.cancelled()]:
        if error:
            raise error


class WhileConnected(Response):
    """Runs `produce`, and cancels it as soon as the client leaves, even if nothing has been sent yet."""

    def __init__(self, produce: Callable[[Reply], Awaitable[None]]) -> None:
        super().__init__()
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await until_first(self._produce(Reply(send)), until_gone())
