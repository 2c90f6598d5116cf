"""What both WebSockets share: a client's messages are read while its turns are spoken, one after another."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from starlette.websockets import WebSocket, WebSocketDisconnect

from jaxaudio.errors import JaxAudioError, NothingToSay
from jaxaudio.models.speech import Voice
from jaxaudio.server.errors import ApiError, as_api_error
from jaxaudio.server.http import too_large
from jaxaudio.server.reference import parse_with_reference
from jaxaudio.server.sentences import Sentence, Sentences
from jaxaudio.server.settings import IDLE_SECONDS, MAX_MESSAGE_BYTES, MAX_TURNS, STALLED_READER_SECONDS
from jaxaudio.server.speaker import Speaker
from jaxaudio.server.speech_request import SpeechCall

_LULL_SECONDS = 0.5
_CLOSE_CODES = {413: 1009, 429: 1013, 500: 1011, 503: 1013}  # RFC 6455's, by status
_NORMAL, _REFUSED = 1000, 1008


@dataclass
class Speech:
    """One sentence of a turn, and what has come of speaking it."""

    sentence: Sentence
    call: SpeechCall
    index: int
    sent_bytes: int = 0
    has_ended: bool = False
    truncated: bool = False
    failure: ApiError | None = None


@dataclass(eq=False)
class Turn:
    """One text of a conversation. It holds a place in its model's queue while it is the one being spoken."""

    call: SpeechCall
    sentences: Sentences
    voice: Voice | None  # None leaves it to be read when the turn is spoken
    speech: Speech | None = None  # the latest
    is_loading: bool = True
    is_cut_off: bool = False  # the session ended before the client had ended the text
    task: asyncio.Task[None] = field(init=False)

    @property
    def awaits_text(self) -> bool:
        """Whether it can do nothing more until the client writes."""
        is_speaking = self.speech and self.speech.sentence.is_whole and not self.speech.has_ended
        return not (self.is_loading or is_speaking or self.sentences.is_closed)


class Session(ABC):
    """A subclass reads and writes the messages of one protocol."""

    frame_bytes: ClassVar[int]  # the most audio in one message
    upload_message: ClassVar[str | None] = None  # the type of message that may hold a recording
    seconds_between_turns: ClassVar[float | None] = None  # how long a client may be silent, if not IDLE_SECONDS

    def __init__(self, speaker: Speaker, websocket: WebSocket) -> None:
        self.speaker, self.settings, self.websocket = speaker, speaker.settings, websocket
        self.turns: list[Turn] = []  # those that have not ended, oldest first
        self._tasks, self._floor = asyncio.TaskGroup(), asyncio.Lock()
        self._is_gone = self._is_ending = self._is_taking = False
        self._cause: ApiError | None = None
        self._last_message = self._last_busy = time.monotonic()

    @abstractmethod
    async def begin(self) -> None:
        """Open the conversation. An error ends the session."""

    @abstractmethod
    async def take(self, message: dict[str, Any]) -> None:
        """Act on a client's message. An error is sent to the client, and the session goes on."""

    @abstractmethod
    async def send_error(self, error: ApiError) -> None: ...

    @abstractmethod
    async def send_audio(self, turn: Turn, speech: Speech, content: bytes) -> None: ...

    async def end_sentence(self, speech: Speech) -> None:  # noqa: B027  (a protocol may have no message for it)
        """Tell the client that a sentence has been spoken, or has failed."""

    @abstractmethod
    async def end_turn(self, turn: Turn, refusal: ApiError | None) -> None:
        """Tell the client that a turn has been spoken, or was refused. An error ends the session."""

    async def serve(self) -> None:
        offered = self.websocket.scope["subprotocols"]  # a browser that offers any insists on one of them
        await self.websocket.accept(next(iter(offered), None))
        try:
            async with self._tasks:
                await self.begin()
                self._last_busy = time.monotonic()
                reading = self._tasks.create_task(self._read())
                await self._watch()
                async with self._floor:  # its waiters are served in order, so every turn has ended
                    reading.cancel()
        except* WebSocketDisconnect:
            pass
        except* Exception as errors:
            self._cause = as_api_error(errors.exceptions[0])
        with suppress(WebSocketDisconnect):
            if self._cause:
                await self.send_error(self._cause)
            code = _CLOSE_CODES.get(self._cause.status, _REFUSED) if self._cause else _NORMAL
            await self._send("close", code=code)

    async def receive(self) -> dict[str, Any]:
        """Return the next message that is a JSON object within the size limit. The others get an error."""
        while (frame := await self.websocket.receive())["type"] != "websocket.disconnect":
            self._last_message = time.monotonic()
            try:
                if frame.get("text") is None:
                    raise ApiError("Send JSON in text frames, not binary ones.", code="invalid_json")
                message = await parse_with_reference(content := frame["text"].encode(), "The message")
                if len(content) > MAX_MESSAGE_BYTES and message.get("type", "") != self.upload_message:
                    raise too_large(MAX_MESSAGE_BYTES, "The message")
                return message
            except JaxAudioError as error:
                await self.send_error(as_api_error(error))
            finally:
                await asyncio.sleep(0)  # a burst of messages is in memory already, and would hold the loop
        self._is_gone = True
        raise WebSocketDisconnect

    async def send(self, content: bytes | dict[str, Any]) -> None:
        """Send a binary frame or a JSON message. A client that has left or stalled raises `WebSocketDisconnect`."""
        frame = {"bytes": content} if isinstance(content, bytes) else {"text": json.dumps(content)}
        await self._send("send", **frame)

    async def _send(self, kind: str, **keys: Any) -> None:
        if self._is_gone:
            raise WebSocketDisconnect
        try:
            async with asyncio.timeout(STALLED_READER_SECONDS):
                await self.websocket.send({"type": f"websocket.{kind}", **keys})
        # uvicorn raises the last once it has closed a connection itself, as it does after a broken frame.
        except (WebSocketDisconnect, TimeoutError, RuntimeError) as error:
            self._is_gone = True
            raise WebSocketDisconnect from error

    @property
    def open_turn(self) -> Turn | None:
        """The turn whose text is still arriving."""
        return next((turn for turn in self.turns[-1:] if not turn.sentences.is_closed), None)

    def add_turn(self, call: SpeechCall, split: str, voice: Voice | None = None) -> Turn:
        """Queue a turn, whose text goes into its `sentences`."""
        if len(self.turns) >= MAX_TURNS:
            raise ApiError(f"The session has {MAX_TURNS} turns waiting already. Wait for one.", 429, "queue_full")
        by_word = call.stream and call.served.model.traits.takes_streamed_text and not call.request.force_seconds
        turn = Turn(call, Sentences(self.settings.lexicon, by_word, split), voice)
        turn.task = self._tasks.create_task(self._speak_turn(turn))
        turn.task.add_done_callback(lambda _: self._forget(turn))
        self.turns.append(turn)
        return turn

    def cancel(self, turn: Turn) -> None:
        """Stop a turn. Nothing more of it is sent."""
        turn.task.cancel()
        self._forget(turn)

    def _forget(self, turn: Turn) -> None:
        turn.sentences.close()  # a model's thread may be waiting for more
        self.turns = [each for each in self.turns if each is not turn]

    def end(self, cause: ApiError | None = None) -> None:
        """Take no more messages, and close the connection once the text so far has been spoken."""
        self._is_ending, self._cause = True, cause
        if turn := self.open_turn:
            turn.is_cut_off = True
            turn.sentences.close()

    async def _read(self) -> None:
        while True:  # even when the session is ending, so that a client that leaves is noticed at once
            message = await self.receive()
            self._is_taking = True
            try:
                if not self._is_ending:
                    await self.take(message)
            except JaxAudioError as error:
                await self.send_error(as_api_error(error))
            self._is_taking = False

    async def _watch(self) -> None:
        """Return when the session is to end, which a silent client or a stopping server also brings about."""
        looked_at = None
        while not self._is_ending:
            now, turn = time.monotonic(), self.open_turn
            if self._is_taking or not all(each.awaits_text for each in self.turns):
                self._last_busy = now  # the client is waiting for us
            silent = now - max(self._last_message, self._last_busy)
            if self.speaker.pool.state == "stopping":
                return self.end(ApiError("The server is stopping.", 503, "stopping"))
            if not turn and silent > (self.seconds_between_turns or IDLE_SECONDS):
                return self.end()
            if turn and silent > IDLE_SECONDS:
                raise ApiError(f"No message came for {IDLE_SECONDS} s. End the text with input.done.", 408, "timeout")
            if turn and now - self._last_message > _LULL_SECONDS and looked_at != self._last_message:
                looked_at = self._last_message
                turn.sentences.take_lull()
            await asyncio.sleep(_LULL_SECONDS / 5)

    async def _speak_turn(self, turn: Turn) -> None:
        async with self._floor:
            refusal = None
            try:
                with self.speaker.pool.admitted(turn.call.served):
                    await self.speaker.pool.load(turn.call.served)
                    turn.is_loading = False
                    while sentence := await turn.sentences.ready.get():
                        await self._speak(turn, sentence)
            except ApiError as error:
                refusal = error
            self._forget(turn)
            if not turn.is_cut_off:
                await self.end_turn(turn, refusal)

    async def _speak(self, turn: Turn, sentence: Sentence) -> None:
        request = replace(turn.call.request, text=sentence.pieces() if turn.sentences.by_word else sentence.text)
        notes, index = ([], turn.speech.index + 1) if turn.speech else (list(turn.call.notes), 0)
        call = replace(turn.call, request=request, notes=notes, arrived=sentence.arrived)
        turn.speech = speech = Speech(sentence, call, index)
        try:
            job = await self.speaker.prepare(call, turn.voice)
            async with self.speaker.speaking(call, job) as parts:
                async for part in parts:
                    for start in range(0, len(part), self.frame_bytes):
                        await self.send_audio(turn, speech, content := part[start : start + self.frame_bytes])
                        speech.sent_bytes, self._last_busy = speech.sent_bytes + len(content), time.monotonic()
            speech.truncated = job.truncated
        except WebSocketDisconnect:
            raise
        except NothingToSay:  # its letters were all markup
            pass
        except Exception as error:
            speech.failure = as_api_error(error)
        await self.end_sentence(speech)
        speech.has_ended = True
