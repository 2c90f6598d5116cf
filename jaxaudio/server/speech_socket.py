"""`WS /v1/audio/speech/stream`: text in as it is written, and audio out a sentence at a time."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from jaxaudio.errors import NothingToSay
from jaxaudio.models.speech import SpeechJob, Voice
from jaxaudio.server.errors import ApiError, as_api_error
from jaxaudio.server.http import parse_object, too_large, until_first
from jaxaudio.server.reference import parse_with_reference
from jaxaudio.server.sentences import Sentence, Sentences
from jaxaudio.server.settings import CONFIG_SECONDS, IDLE_SECONDS, MAX_MESSAGE_BYTES, STALLED_READER_SECONDS
from jaxaudio.server.speaker import Speaker
from jaxaudio.server.speech_request import SpeechCall, from_openai

_LULL_SECONDS = 0.5
_FRAME_BYTES = 1 << 20  # the most that Python's `websockets` takes by default
_CLOSE_CODES = {413: 1009, 429: 1013, 500: 1011, 503: 1013}  # RFC 6455's, by status
_REFUSED = 1008


class _Socket:
    """A client that has left or stalled raises `WebSocketDisconnect`."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket, self._is_gone = websocket, False

    async def receive(self) -> str | None:
        """None for a binary frame."""
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            self._is_gone = True
            raise WebSocketDisconnect
        return message.get("text")

    async def _send(self, message: dict[str, Any]) -> None:
        if self._is_gone:
            raise WebSocketDisconnect
        try:
            async with asyncio.timeout(STALLED_READER_SECONDS):
                await self._websocket.send(message)
        # uvicorn raises the last once it has closed a connection itself, as it does after a broken frame.
        except (WebSocketDisconnect, TimeoutError, RuntimeError) as error:
            self._is_gone = True
            raise WebSocketDisconnect from error

    async def event(self, kind: str, **keys: Any) -> None:
        await self._send({"type": "websocket.send", "text": json.dumps({"type": kind, **keys})})

    async def audio(self, content: bytes) -> None:
        for start in range(0, len(content), _FRAME_BYTES):
            await self._send({"type": "websocket.send", "bytes": content[start : start + _FRAME_BYTES]})

    async def error(self, error: ApiError) -> None:
        await self.event("error", message=str(error), code=error.code, param=error.param)

    async def close(self, code: int) -> None:
        await self._send({"type": "websocket.close", "code": code})


def _content(frame: str | None) -> bytes:
    if frame is None:
        raise ApiError("Send JSON in text frames, not binary ones.", code="invalid_json")
    return frame.encode()


async def _read_config(socket: _Socket) -> dict[str, Any]:
    while True:
        try:
            config = await parse_with_reference(_content(await socket.receive()), "The message")
            if config.pop("type", None) == "session.config":
                return config
            raise ApiError("The first message must have the type session.config.", param="type")
        except ApiError as error:
            await socket.error(error)


def _as_body(config: dict[str, Any]) -> dict[str, Any]:
    """The same request over HTTP, with a word for the text that is still to come."""
    if "input" in config:
        raise ApiError("session.config takes no input. Send the text in input.text messages.", param="input")
    if config.get("stream_format") == "sse":
        raise ApiError("Audio comes in binary frames here. Leave stream_format out.", param="stream_format")
    stream = config.pop("stream_audio", config.get("stream", False))
    if not isinstance(stream, bool):
        raise ApiError("stream_audio must be true or false.", param="stream_audio")
    return {"response_format": "wav", **config, "input": "a", "stream": stream}


class _Session:
    """Reading goes on while sentences are spoken, so a client that leaves is noticed at once."""

    def __init__(self, speaker: Speaker, socket: _Socket, call: SpeechCall) -> None:
        self._speaker, self._socket, self._call = speaker, socket, call
        call.request = call.request.seeded()
        self._by_word = call.stream and call.served.model.takes_streamed_text and not call.request.force_seconds
        self._sentences = Sentences(speaker.settings.lexicon, self._by_word)
        self._characters = self._spoken = 0
        self._has_all_text = False
        self._cut_off: ApiError | None = None  # what ended the text before the client did
        self._has_voice = False
        self._speaking: Sentence | None = None
        self._last_message = self._last_busy = time.monotonic()

    async def run(self) -> None:
        try:
            await until_first(self._read(), self._speak_all(), self._watch())
        finally:
            self._end_text()  # a model's thread may be waiting for more
        if self._cut_off:
            raise self._cut_off
        await self._socket.event("session.done", total_sentences=self._spoken)

    def _end_text(self, cause: ApiError | None = None) -> None:
        if not self._has_all_text:
            self._has_all_text, self._cut_off = True, cause
            self._sentences.close()

    async def _read(self) -> None:
        while True:
            frame = await self._socket.receive()
            self._last_message = time.monotonic()
            try:
                self._take(_content(frame))
            except ApiError as error:
                await self._socket.error(error)
            await asyncio.sleep(0)  # a burst of messages is in memory already, and would hold the loop

    def _take(self, content: bytes) -> None:
        if self._cut_off:
            return
        if len(content) > MAX_MESSAGE_BYTES:
            raise too_large(MAX_MESSAGE_BYTES, "The message")
        message = parse_object(content, "The message")
        kind, text, limit = message.get("type"), message.get("text", ""), self._speaker.settings.max_characters
        if self._has_all_text:
            raise ApiError("input.done has ended this session's text. Open another for more.", param="type")
        if kind == "input.done":
            return self._end_text()
        if kind != "input.text":
            raise ApiError(f"The type must be input.text or input.done, not {kind!r:.60}.", param="type")
        if not isinstance(text, str):
            raise ApiError("text must be text.", param="text")
        self._characters += len(text)
        if self._characters > limit:
            refusal = f"The session's text is over the limit of {limit:,} characters. Open another for the rest."
            return self._end_text(ApiError(refusal, 413, "string_above_max_length", "text"))
        self._sentences.take(text)

    async def _watch(self) -> None:
        """For a client that falls silent, and a server that stops."""
        looked_at = None
        while True:
            await asyncio.sleep(_LULL_SECONDS / 5)
            if self._speaker.pool.state == "stopping":
                self._end_text(ApiError("The server is stopping.", 503, "stopping"))
            if self._has_all_text:
                continue
            now = time.monotonic()
            if not self._has_voice or (self._speaking and self._speaking.is_whole):
                self._last_busy = now  # the client is waiting for us
            if now - max(self._last_message, self._last_busy) > IDLE_SECONDS:
                raise ApiError(f"No message came for {IDLE_SECONDS} s. End the text with input.done.", 408, "timeout")
            if now - self._last_message > _LULL_SECONDS and looked_at != self._last_message:
                looked_at = self._last_message
                self._sentences.take_lull()

    async def _speak_all(self) -> None:
        voice = await self._speaker.voice(self._call)
        await asyncio.to_thread(self._call.served.model.check, replace(self._call.request, voice=voice))
        self._has_voice = True
        while sentence := await self._sentences.ready.get():
            self._speaking = sentence
            await self._speak(sentence, voice)
            self._speaking = None

    async def _speak(self, sentence: Sentence, voice: Voice) -> None:
        request = replace(self._call.request, text=sentence.pieces() if self._by_word else sentence.text)
        notes = [] if self._spoken else list(self._call.notes)
        call = replace(self._call, request=request, notes=notes, arrived=sentence.arrived)
        job: SpeechJob | None = None
        sent, failure = None, None
        try:
            job = await self._speaker.prepare(call, voice)
            async with self._speaker.speaking(call, job) as parts:
                async for part in parts:
                    if sent is None:  # as late as can be, since a sentence that is taken by word still grows
                        await self._start(call, sentence)
                    await self._socket.audio(part)
                    sent, self._last_busy = (sent or 0) + len(part), time.monotonic()
        except WebSocketDisconnect:
            raise
        except NothingToSay:  # its letters were all markup
            pass
        except Exception as error:
            failure = as_api_error(error)
        if sent is None:
            await self._start(call, sentence)
        if failure:
            await self._socket.error(failure)
        outcome = {"total_bytes": sent or 0, "error": bool(failure), "truncated": bool(job and job.truncated)}
        await self._socket.event("audio.done", **self._named(sentence), **outcome)
        self._spoken += 1

    def _named(self, sentence: Sentence) -> dict[str, Any]:
        return {"sentence_index": self._spoken, "sentence_text": sentence.text.strip()}

    async def _start(self, call: SpeechCall, sentence: Sentence) -> None:
        await self._socket.event(
            "audio.start",
            **self._named(sentence),
            format=call.shaping.format,
            sample_rate=call.shaping.rate_for(call.served.model.sample_rate),
            seed=call.request.seed,
            warnings=call.notes + call.served.warnings,
        )


async def _serve(speaker: Speaker, socket: _Socket) -> None:
    try:
        async with asyncio.timeout(CONFIG_SECONDS):
            call = speaker.read(from_openai, _as_body(await _read_config(socket)))
    except TimeoutError:
        raise ApiError(f"No session.config came within {CONFIG_SECONDS} s.", 408, "timeout") from None
    with speaker.pool.admitted(call.served):
        await _Session(speaker, socket, call).run()


async def run_session(speaker: Speaker, websocket: WebSocket) -> None:
    await websocket.accept()
    socket, code = _Socket(websocket), 1000
    with suppress(WebSocketDisconnect):
        try:
            await _serve(speaker, socket)
        except WebSocketDisconnect:
            raise
        except Exception as error:
            refusal = as_api_error(error)
            await socket.error(refusal)
            code = _CLOSE_CODES.get(refusal.status, _REFUSED)
        await socket.close(code)
