"""A recording inside a JSON request, as vLLM-Omni's clients send it: `ref_audio`, with its `ref_text`."""

import base64
import re
from functools import partial
from typing import Any

from fastapi import Request

from jaxaudio.server.errors import ApiError
from jaxaudio.server.http import long_work, parse_object, too_large
from jaxaudio.server.settings import MAX_JSON_BYTES, Settings
from jaxaudio.server.voices import Upload

_VALUE_START = re.compile(rb'"ref_audio"\s*:\s*"')
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


def _check_size(content: bytes | bytearray, label: str) -> None:
    """Only the recording may be large. Other JSON of that size would parse into many times as much."""
    recording = 0
    if value := _VALUE_START.search(content, 0, MAX_JSON_BYTES):
        end = content.find(b'"', value.end())
        recording = (len(content) if end < 0 else end) - value.end()
    if len(content) - recording > MAX_JSON_BYTES:
        raise too_large(MAX_JSON_BYTES, f"{label}, apart from any ref_audio,")


async def parse_with_reference(content: bytes, label: str) -> dict[str, Any]:
    if len(content) <= MAX_JSON_BYTES:
        return parse_object(content, label)
    _check_size(content, label)
    return await long_work(parse_object, content, label)


async def read_with_reference(request: Request) -> dict[str, Any]:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) - len(chunk) <= MAX_JSON_BYTES < len(content):  # without waiting for the rest
            _check_size(content, "The body")
    return await parse_with_reference(bytes(content), "The body")


def _decoded(url: str, start: int, limit: int) -> bytes:
    try:
        content = base64.b64decode("".join(url[start:].split()), validate=True)
    except ValueError as error:
        raise ApiError(f"ref_audio is not valid base64: {error}.", param="ref_audio") from error
    if len(content) > limit:
        raise too_large(limit, "ref_audio", "ref_audio")
    return content


def read_reference(url: object, transcript: str | None, settings: Settings) -> Upload:
    if not isinstance(url, str) or not (head := _DATA_URL.match(url)):
        message = "ref_audio must be a data URL, as in data:audio/wav;base64,… The server opens no paths or addresses."
        raise ApiError(message, param="ref_audio")
    return Upload(partial(_decoded, url, head.end(), settings.max_upload_mib << 20), transcript, "ref_audio")
