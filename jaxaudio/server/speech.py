"""The HTTP routes that speak."""

import base64
import json
import logging
from functools import partial

from fastapi import Request, Response

from jaxaudio.models.speech import TRUNCATED, SpeechJob
from jaxaudio.server.errors import as_api_error, request_id
from jaxaudio.server.http import MEDIA_TYPES, Form, Reply, WhileConnected, header_text, warning_header
from jaxaudio.server.reference import read_with_reference
from jaxaudio.server.speaker import Parts, Speaker
from jaxaudio.server.speech_request import SpeechCall, from_form, from_openai
from jaxaudio.server.voices import KnownVoice

log = logging.getLogger(__name__)
_PART_BYTES = 1 << 16


class Speech:
    def __init__(self, speaker: Speaker) -> None:
        self._speaker = speaker

    async def openai(self, request: Request) -> Response:
        return WhileConnected(partial(self._speak, self._speaker.read(from_openai, await read_with_reference(request))))

    async def pocket(self, form: Form) -> Response:
        return WhileConnected(partial(self._speak, self._speaker.read(from_form, form)))

    async def _speak(self, call: SpeechCall, reply: Reply) -> None:
        with self._speaker.pool.admitted(call.served):
            job = await self._speaker.prepare(call)
            async with self._speaker.speaking(call, job) as parts:
                await self._send(call, job, parts, reply)

    async def _send(self, call: SpeechCall, job: SpeechJob, parts: Parts, reply: Reply) -> None:
        """The headers wait for the first audio, so that an early failure still gets its own status."""
        try:
            async for part in parts:
                if not reply.started:
                    length = {} if call.stream or call.as_events else {"Content-Length": str(len(part))}
                    await reply.start(_headers(call, job) | length)
                for start in range(0, len(part), _PART_BYTES):
                    content = part[start : start + _PART_BYTES]
                    await reply.write(_delta(content) if call.as_events else content)
        except TimeoutError:
            return  # the reader has stalled; an unfinished response closes its connection
        except Exception as error:
            if not (reply.started and call.as_events):
                raise
            return await reply.write(_event({"type": "error", **as_api_error(error).body}), is_last=True)
        if call.stream and job.truncated and not call.as_events:
            # The headers have gone, so the only sign left that every HTTP client reports is an unfinished response.
            return log.warning("%s %s Its response is left unfinished.", request_id.get(), TRUNCATED)
        await reply.write(_closing_events(job) if call.as_events else b"", is_last=True)


def _headers(call: SpeechCall, job: SpeechJob) -> dict[str, str]:
    return {
        "Content-Type": "text/event-stream" if call.as_events else MEDIA_TYPES[call.shaping.format],
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",  # nginx would hold the stream back
        "X-Model": header_text(call.served.name),
        "X-Voice": header_text(call.voice.id) if isinstance(call.voice, KnownVoice) else call.voice.param,
        "X-Seed": str(job.request.seed),
        "X-Sample-Rate": str(call.shaping.rate_for(call.served.model.sample_rate)),
    } | warning_header(call.notes + call.served.warnings)


def _event(content: object) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def _delta(audio: bytes) -> bytes:
    return _event({"type": "speech.audio.delta", "audio": base64.b64encode(audio).decode()})


def _closing_events(job: SpeechJob) -> bytes:
    read, made = int(job.input_tokens), int(job.output_tokens)
    usage = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
    cut_short = {"truncated": True} if job.truncated else {}
    return _event({"type": "speech.audio.done", "usage": usage, **cut_short}) + b"data: [DONE]\n\n"
