"""The routes that speak."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
from fastapi import Request, Response

from jaxaudio.audio.shaping import ShapedStream
from jaxaudio.models.speech import TRUNCATED, SpeechJob
from jaxaudio.server.errors import as_api_error
from jaxaudio.server.http import (
    MEDIA_TYPES,
    Form,
    Reply,
    WhileConnected,
    blaming,
    header_text,
    long_work,
    read_object,
    warning_header,
    warnings_into,
)
from jaxaudio.server.metrics import Metrics
from jaxaudio.server.model_pool import ModelPool, result_of
from jaxaudio.server.settings import Settings
from jaxaudio.server.speech_request import SpeechCall, from_form, from_openai
from jaxaudio.server.voices import KnownVoice, Voices, read_upload

Parts = AsyncGenerator[bytes, None]
_PART_BYTES = 1 << 16


class Speech:
    def __init__(self, pool: ModelPool, voices: Voices, metrics: Metrics, settings: Settings) -> None:
        self._pool, self._voices, self._metrics = pool, voices, metrics
        self._max_characters, self._lexicon = settings.max_characters, settings.lexicon

    async def openai(self, request: Request) -> Response:
        call = from_openai(await read_object(request), self._pool, self._voices, self._max_characters)
        return WhileConnected(partial(self._speak, call))

    async def pocket(self, form: Form) -> Response:
        return WhileConnected(partial(self._speak, from_form(form, self._pool, self._voices, self._max_characters)))

    async def _speak(self, call: SpeechCall, reply: Reply) -> None:
        if "lexicon" in call.served.model.settings:
            call.request = replace(call.request, lexicon=self._lexicon)
        with self._pool.admitted(call.served):
            job = await self._prepare(call)
            with self._metrics.counting_outcome(call.served, job), call.served.running(job) as news:
                parts = self._streamed(call, job, news) if call.stream else self._whole(call, job, news)
                async with aclosing(parts):
                    await self._send(call, job, parts, reply)

    async def _prepare(self, call: SpeechCall) -> SpeechJob:
        served, wanted = call.served, call.voice
        with self._voices.source_of(wanted) if isinstance(wanted, KnownVoice) else nullcontext(b"") as source:
            if not served.worker:  # a request that will be refused must not push another model out
                await asyncio.to_thread(served.model.check, replace(call.request, voice=source))
                await self._pool.load(served)
            with warnings_into(call.notes):
                if isinstance(wanted, KnownVoice):
                    with blaming("voice"):
                        voice = await asyncio.to_thread(served.model.voice, source)
                else:
                    voice = await read_upload(served, wanted, call.transcript, "voice_wav")
                return await asyncio.to_thread(served.model.prepare, replace(call.request, voice=voice), call.stream)

    async def _streamed(self, call: SpeechCall, job: SpeechJob, news: asyncio.Event) -> Parts:
        """Pieces stay in the job until the client has taken the last, so a slow reader pauses only its own stream."""
        served = call.served
        encoder = ShapedStream(call.shaping, served.model.sample_rate)
        done = False
        while not done:
            await news.wait()
            news.clear()
            done = job.done  # read first: a job that is done gains no more pieces
            if job.error:
                raise job.error
            if pieces := [job.pieces.popleft() for _ in range(len(job.pieces))]:
                assert served.worker
                served.worker.wake()
                samples = np.concatenate(pieces)
                self._metrics.count_audio(served, len(samples))
                yield await asyncio.to_thread(encoder.write, samples) if encoder.compresses else encoder.write(samples)
        yield encoder.close()

    async def _whole(self, call: SpeechCall, job: SpeechJob, news: asyncio.Event) -> Parts:
        audio = await result_of(job, news)
        self._metrics.count_audio(call.served, len(audio.samples))
        if audio.truncated:
            call.notes.append(TRUNCATED)
        yield await long_work(call.shaping.encode, audio.samples, audio.sample_rate, call.notes.append)

    async def _send(self, call: SpeechCall, job: SpeechJob, parts: Parts, reply: Reply) -> None:
        """The headers wait for the first audio, so that an early failure still gets its own status."""
        try:
            async for part in parts:
                if not reply.started:
                    self._metrics.first_audio.labels(call.served.name).observe(time.perf_counter() - call.arrived)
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
        await reply.write(_closing_events(job) if call.as_events else b"", is_last=True)


def _headers(call: SpeechCall, job: SpeechJob) -> dict[str, str]:
    model = call.served.model
    notes = call.notes + [f"{model.name} has random weights, so its audio is noise."] * model.is_noise
    return {
        "Content-Type": "text/event-stream" if call.as_events else MEDIA_TYPES[call.shaping.format],
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",  # nginx would hold the stream back
        "X-Model": header_text(call.served.name),
        "X-Voice": header_text(call.voice.id) if isinstance(call.voice, KnownVoice) else "voice_wav",
        "X-Seed": str(job.request.seed),
        "X-Sample-Rate": str(call.shaping.rate_for(model.sample_rate)),
    } | warning_header(notes)


def _event(content: object) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def _delta(audio: bytes) -> bytes:
    return _event({"type": "speech.audio.delta", "audio": base64.b64encode(audio).decode()})


def _closing_events(job: SpeechJob) -> bytes:
    read, made = int(job.input_tokens), int(job.output_tokens)
    usage = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
    cut_short = {"truncated": True} if job.truncated else {}
    return _event({"type": "speech.audio.done", "usage": usage, **cut_short}) + b"data: [DONE]\n\n"
