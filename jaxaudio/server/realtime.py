"""`WS /v1/realtime`: the part of OpenAI's Realtime API that reads a text aloud, outside any conversation."""

import base64
import secrets
from typing import Any, Literal

from pydantic import ConfigDict, Field
from starlette.websockets import WebSocket

from jaxaudio.server.errors import ApiError
from jaxaudio.server.fields import Fields
from jaxaudio.server.session import Session, Speech, Turn
from jaxaudio.server.settings import REALTIME_IDLE_SECONDS
from jaxaudio.server.speaker import Speaker
from jaxaudio.server.speech_request import SpeechCall, from_openai

_FORMATS = {"audio/pcm": "pcm", "audio/pcmu": "ulaw", "audio/pcma": "alaw"}
# Pipecat's instructions tell a language model to read the input aloud. What follows this says how.
_DELIVERY = "Delivery instructions:"


class _Exact(Fields):
    model_config = ConfigDict(extra="forbid")


class _Format(_Exact):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[24_000] | None = None


class _Output(_Exact):
    format: _Format | None = None
    voice: str | dict[str, str] | None = None
    speed: float | None = None


class _Audio(_Exact):
    input: Any = None  # how to listen, which makes no difference when input audio is refused
    output: _Output = _Output()


class _Settings(_Exact):
    """What a session sets for all its responses, and a response for itself."""

    output_modalities: list[Literal["audio"]] | None = None
    instructions: str | None = None
    audio: _Audio = _Audio()
    reasoning: Any = None

    def over(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """Return the `earlier` settings, updated with those that were given."""
        own = self.model_dump(include={"instructions", "seed"}, exclude_none=True)
        return earlier | own | self.audio.output.model_dump(exclude_none=True)


class _SessionSettings(_Settings):
    type: Literal["realtime"] = "realtime"


class _Part(_Exact):
    type: Literal["input_text"]
    text: str


class _Item(_Exact):
    type: Literal["message"]
    role: Literal["user"]
    content: list[_Part]


class _Response(_Settings):
    conversation: str = "auto"
    input: list[_Item] = Field(default_factory=list)
    metadata: dict[str, str] | None = None
    seed: int | None = None


class _Event(_Exact):
    type: Literal["session.update", "response.create", "response.cancel"]
    event_id: str | None = None
    session: _SessionSettings = _SessionSettings()
    response: _Response = _Response()
    response_id: str | None = None


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class Realtime(Session):
    frame_bytes = 1 << 19  # so that its base64 fits the 1 MiB that Python's `websockets` takes by default
    seconds_between_turns = REALTIME_IDLE_SECONDS

    def __init__(self, speaker: Speaker, websocket: WebSocket) -> None:
        super().__init__(speaker, websocket)
        self._id, self._model = _new_id("sess"), websocket.query_params.get("model") or None
        self._served = speaker.pool.find(self._model, "speech")
        self._chosen: dict[str, Any] = {"format": {"type": "audio/pcm", "rate": 24_000}, "speed": 1.0}
        self._responses: dict[Turn, dict[str, Any]] = {}

    async def _event(self, kind: str, **keys: Any) -> None:
        await self.send({"type": kind, "event_id": _new_id("event"), **keys})

    async def _send_session(self, kind: str) -> None:
        output = {name: value for name, value in self._chosen.items() if name != "instructions"}
        names = {"type": "realtime", "object": "realtime.session", "id": self._id, "model": self._served.name}
        await self._event(kind, session={**names, "output_modalities": ["audio"], "audio": {"output": output}})

    async def begin(self) -> None:
        await self._send_session("session.created")

    async def take(self, message: dict[str, Any]) -> None:
        try:
            event = _Event.read(message, self.settings)
            if event.type == "session.update":
                self._read_call("a", chosen := event.session.over(self._chosen))  # only to check the settings
                self._chosen = chosen
                await self._send_session("session.updated")
            elif event.type == "response.create":
                await self._create(event.response)
            else:
                await self._cancel(event.response_id)
        except ApiError as error:
            await self.send_error(error, event_id=message.get("event_id"))

    def _read_call(self, text: str, chosen: dict[str, Any]) -> SpeechCall:
        body = {**chosen, "model": self._model, "input": text}
        body["response_format"] = _FORMATS[body.pop("format")["type"]]
        body["instructions"] = chosen.get("instructions", "").partition(_DELIVERY)[2].strip()
        return self.speaker.read(from_openai, body)

    async def _create(self, wanted: _Response) -> None:
        if wanted.conversation != "none":
            message = 'The server only reads text aloud. Send a response with "conversation": "none" and an input.'
            raise ApiError(message, code="unsupported_parameter", param="response.conversation")
        text = "\n".join(part.text for item in wanted.input for part in item.content)
        call = self._read_call(text, wanted.over(self._chosen))
        call.request = call.request.seeded()
        turn = self.add_turn(call, "none")
        names = {"id": _new_id("resp"), "object": "realtime.response"}
        self._responses[turn] = {
            **names,
            "output": [],
            "metadata": wanted.metadata,
            "seed": call.request.seed,
        }
        turn.sentences.take(text)
        turn.sentences.close()
        await self._event("response.created", response=self._responses[turn] | {"status": "in_progress"})

    async def _cancel(self, response_id: str | None) -> None:
        turn = next((turn for turn in self.turns if response_id in (None, self._responses[turn]["id"])), None)
        if not turn:
            raise ApiError("No such response is under way.", code="response_cancel_not_active", param="response_id")
        self.cancel(turn)
        await self._send_done(turn, "cancelled", reason="client_cancelled")

    async def send_error(self, error: ApiError, event_id: object = None) -> None:
        await self._event("error", error={**error.body["error"], "event_id": event_id and str(event_id)})

    async def _send_about_audio(self, turn: Turn, kind: str, **keys: Any) -> None:
        id_ = self._responses[turn]["id"]
        item = {"item_id": id_.replace("resp", "item"), "output_index": 0, "content_index": 0}
        await self._event(f"response.output_audio.{kind}", response_id=id_, **item, **keys)

    async def send_audio(self, turn: Turn, speech: Speech, content: bytes) -> None:
        await self._send_about_audio(turn, "delta", delta=base64.b64encode(content).decode())

    async def end_turn(self, turn: Turn, refusal: ApiError | None) -> None:
        if failure := refusal or (turn.speech and turn.speech.failure):
            return await self._send_done(turn, "failed", error=failure.body["error"])
        await self._send_about_audio(turn, "done")
        if turn.speech and turn.speech.truncated:
            return await self._send_done(turn, "incomplete", reason="max_output_tokens")
        await self._send_done(turn, "completed")

    async def _send_done(self, turn: Turn, status: str, **details: Any) -> None:
        warnings = (turn.speech or turn).call.notes + self._served.warnings
        outcome = {"status": status, "status_details": {"type": status, **details} if details else None}
        await self._event("response.done", response=self._responses.pop(turn) | outcome | {"warnings": warnings})
