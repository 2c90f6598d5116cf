"""`WS /v1/audio/speech/stream`, in vLLM-Omni's messages: text in as it is written, and audio out by the sentence."""

import asyncio
from dataclasses import replace
from typing import Any, Literal

from jaxaudio.server.errors import ApiError
from jaxaudio.server.fields import Fields
from jaxaudio.server.session import Session, Speech, Turn
from jaxaudio.server.settings import CONFIG_SECONDS
from jaxaudio.server.speech_request import from_openai


class _Config(Fields):
    """The fields of `session.config` that a request over HTTP lacks."""

    type: Literal["session.config"]
    stream_audio: bool | None = None
    split_granularity: Literal["sentence", "clause", "none"] = "sentence"
    word_timestamps: bool = False


class _Input(Fields):
    type: Literal["input.text", "input.done", "session.config", "session.close"]
    text: str = ""


class SpeechSocket(Session):
    frame_bytes = 1 << 20  # the most that Python's `websockets` takes by default
    upload_message = "session.config"
    _utterances = 0  # turns that have ended

    async def begin(self) -> None:
        try:
            async with asyncio.timeout(CONFIG_SECONDS):
                while (message := await self.receive()).get("type") != "session.config":
                    await self.send_error(
                        ApiError("The first message must have the type session.config.", param="type")
                    )
        except TimeoutError:
            raise ApiError(f"No session.config came within {CONFIG_SECONDS} s.", 408, "timeout") from None
        await self._configure(message)

    async def _configure(self, message: dict[str, Any]) -> None:
        """Check a config and read its voice. The previous config stays if this one is refused."""
        config = _Config.read(message, self.settings)
        if self.open_turn:
            raise ApiError("End this text with input.done before you send another session.config.", param="type")
        if "input" in message:
            raise ApiError("session.config takes no input. Send the text in input.text messages.", param="input")
        if message.get("stream_format") == "sse":
            raise ApiError("Audio comes in binary frames here. Leave stream_format out.", param="stream_format")
        if config.word_timestamps:
            raise ApiError("The server cannot time words.", code="unsupported_parameter", param="word_timestamps")
        body = {name: value for name, value in message.items() if name not in _Config.model_fields}
        stream = body.get("stream", False) if config.stream_audio is None else config.stream_audio
        # A word stands for the text that is still to come.
        call = self.speaker.read(from_openai, {"response_format": "wav", **body, "input": "a", "stream": stream})
        call.request = call.request.seeded()
        with self.speaker.pool.admitted(call.served):
            voice = await self.speaker.voice(call)
            await asyncio.to_thread(call.served.model.check, replace(call.request, voice=voice))
        self._call, self._split, self._voice = call, config.split_granularity, voice

    async def take(self, message: dict[str, Any]) -> None:
        given, turn, limit = _Input.read(message, self.settings), self.open_turn, self.settings.max_characters
        if given.type == "session.config":
            await self._configure(message)
        elif given.type == "session.close":
            if turn:
                self.cancel(turn)
            self.end()
        elif given.type == "input.done":
            (turn or self.add_turn(self._call, self._split, self._voice)).sentences.close()
        elif given.text:
            turn = turn or self.add_turn(self._call, self._split, self._voice)
            if turn.sentences.characters + len(given.text) > limit:
                refusal = f"The text is over the limit of {limit:,} characters. Send input.done before it gets so long."
                return self.end(ApiError(refusal, 413, "string_above_max_length", "text"))
            turn.sentences.take(given.text)

    async def send_error(self, error: ApiError) -> None:
        await self.send({"type": "error", "message": str(error), "code": error.code, "param": error.param})

    async def _send_about(self, speech: Speech, kind: str, **keys: Any) -> None:
        place = {"utterance_index": self._utterances, "sentence_index": speech.index}
        await self.send({"type": kind, **place, "sentence_text": speech.sentence.text.strip(), **keys})

    async def _start(self, speech: Speech) -> None:
        """Send `audio.start` as late as can be, since a sentence that is taken by word still grows."""
        call = speech.call
        await self._send_about(
            speech,
            "audio.start",
            format=call.shaping.format,
            sample_rate=call.shaping.rate_for(call.served.model.sample_rate),
            seed=call.request.seed,
            warnings=call.notes + call.served.warnings,
        )

    async def send_audio(self, turn: Turn, speech: Speech, content: bytes) -> None:
        if not speech.sent_bytes:
            await self._start(speech)
        await self.send(content)

    async def end_sentence(self, speech: Speech) -> None:
        if not speech.sent_bytes:
            await self._start(speech)
        if speech.failure:
            await self.send_error(speech.failure)
        outcome = {"total_bytes": speech.sent_bytes, "error": bool(speech.failure), "truncated": speech.truncated}
        await self._send_about(speech, "audio.done", **outcome)

    async def end_turn(self, turn: Turn, refusal: ApiError | None) -> None:
        if refusal:
            raise refusal
        count = turn.speech.index + 1 if turn.speech else 0
        await self.send({"type": "session.done", "utterance_index": self._utterances, "total_sentences": count})
        self._utterances += 1
