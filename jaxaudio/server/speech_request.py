"""A client's request for speech, checked: from OpenAI's JSON, or from the official Pocket TTS server's form."""

import time
from dataclasses import dataclass, field, fields, replace
from typing import Any

from starlette.datastructures import FormData

from jaxaudio.audio.encoders import FORMATS
from jaxaudio.audio.shaping import Shaping
from jaxaudio.errors import check_choice, check_number
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.server.errors import ApiError
from jaxaudio.server.http import SHAPING, blaming, file_field, read_shaping, required_text, text_field
from jaxaudio.server.model_pool import ModelPool, Served
from jaxaudio.server.reference import read_reference
from jaxaudio.server.settings import Settings
from jaxaudio.server.voices import KnownVoice, Upload, Voices

_PROTOCOL = {"model", "input", "voice", "instructions", "response_format", "stream_format", "stream"}
_CLONING = ("ref_audio", "ref_text")
# The rest of a `SpeechRequest` can name a file, or make a chunk outgrow the programs that were compiled.
_SETTINGS = (
    "speed",
    "seed",
    "temperature",
    "steps",
    "guidance",
    "noise_clamp",
    "eos_threshold",
    "frames_after_eos",
    "normalize",
    "force_seconds",
)
_WITHHELD = {each.name for each in fields(SpeechRequest)} - {*_PROTOCOL, *_SETTINGS}
# Every row of a batch waits for the slowest, and its cache is as long as the longest.
_MAX_STEPS, _MAX_FORCED_SECONDS = 16, 20
_PCM_RATE = 24_000


@dataclass
class SpeechCall:
    served: Served
    request: SpeechRequest  # without its voice
    voice: KnownVoice | Upload
    shaping: Shaping
    as_events: bool = False
    stream: bool = True
    notes: list[str] = field(default_factory=list)  # what was not done quite as asked
    arrived: float = field(default_factory=time.perf_counter)


def _choice(body: dict[str, Any], name: str, choices: tuple[str, ...], default: str) -> str:
    with blaming(name):
        check_choice(name, body.get(name), choices)
    return body.get(name, default)


def _with_settings(request: SpeechRequest, body: dict[str, Any]) -> SpeechRequest:
    for name in sorted(_WITHHELD & body.keys()):
        ours = ", ".join([*_SETTINGS[1:], *SHAPING])
        message = f"The server does not take {name}. Beyond OpenAI's fields it takes {ours}."
        raise ApiError(message, code="unsupported_parameter", param=name)
    for name in filter(body.__contains__, _SETTINGS):
        with blaming(name):
            request = replace(request, **{name: body[name]})
    with blaming("steps"):
        check_number("steps", request.steps, 1, _MAX_STEPS)
    with blaming("force_seconds"):
        check_number("force_seconds", request.force_seconds, 0, _MAX_FORCED_SECONDS / max(1, request.speed))
    return request


def from_openai(body: dict[str, Any], pool: ModelPool, voices: Voices, settings: Settings) -> SpeechCall:
    served, max_characters = pool.find(body.get("model"), "speech"), settings.max_characters
    request = _with_settings(SpeechRequest(required_text(body, "input", max_characters)), body)
    reference = read_reference(body, settings)  # OpenAI's client insists on a `voice` too
    voice = reference or voices.find(served, body.get("voice"), "voice")
    shaping = read_shaping(_choice(body, "response_format", FORMATS, "mp3"), body)
    call = SpeechCall(served, request, voice, shaping)
    call.as_events = _choice(body, "stream_format", ("audio", "sse"), "audio") == "sse"
    # libsndfile cannot read a FLAC file whose header does not give its length.
    call.stream = body.get("stream", (shaping.format != "flac" and shaping.loudness is None) or call.as_events)
    if not isinstance(call.stream, bool):
        raise ApiError("stream must be true or false.", param="stream")
    if call.stream or call.as_events:
        with blaming("loudness"):
            shaping.check_streamable()
    if shaping.format == "pcm" and not shaping.sample_rate and served.model.sample_rate != _PCM_RATE:
        message = f"pcm means {_PCM_RATE} Hz, but {served.name} makes {served.model.sample_rate} Hz. Ask for wav."
        raise ApiError(message, param="response_format")
    if instructions := text_field(body, "instructions", max_characters):
        refusal = f"{served.name} takes no instructions."
        if "instruct" in served.model.settings:
            call.request = replace(request, instruct=instructions)
        elif served.is_called(body.get("model")):
            raise ApiError(f"{refusal} Leave them out.", code="unsupported_parameter", param="instructions")
        else:  # a client that asks for OpenAI's models cannot know, and tts-1 ignores them too
            call.notes.append(f"{refusal} They were ignored.")
    if body.get("ref_text") and not reference:
        call.notes.append("ref_text says what ref_audio holds. There is no ref_audio, so it was ignored.")
    if unknown := body.keys() - {*_PROTOCOL, *_CLONING, *_SETTINGS, *SHAPING}:
        call.notes.append(f"Unknown fields were ignored: {', '.join(sorted(unknown))}.")
    return call


def from_form(form: FormData, pool: ModelPool, voices: Voices, settings: Settings) -> SpeechCall:
    served, max_characters = pool.find(form.get("model") or None, "speech"), settings.max_characters
    request = SpeechRequest(required_text(form, "text", max_characters))
    name, upload = text_field(form, "voice_url", max_characters), file_field(form, "voice_wav")
    if name and upload:
        raise ApiError("Give voice_url or voice_wav, not both.", param="voice_url")
    transcript = text_field(form, "transcript", max_characters)
    if transcript and not upload:
        raise ApiError("transcript says what voice_wav holds, and there is no voice_wav.", param="transcript")
    voice = Upload(upload.file.read, transcript, "voice_wav") if upload else voices.find(served, name, "voice_url")
    shaping = read_shaping("wav", form)
    return SpeechCall(served, request, voice, shaping, stream=shaping.loudness is None)
