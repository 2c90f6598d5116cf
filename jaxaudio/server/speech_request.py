"""A client's request for speech, checked: from OpenAI's JSON, or from the official Pocket TTS server's form."""

import time
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from starlette.datastructures import FormData

from jaxaudio.audio.encoders import FORMATS
from jaxaudio.audio.shaping import Shaping
from jaxaudio.errors import check_number
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.server.errors import ApiError
from jaxaudio.server.fields import Fields, File, RequiredText, Text
from jaxaudio.server.http import SHAPING, blaming, read_shaping
from jaxaudio.server.model_pool import ModelPool, Served
from jaxaudio.server.reference import read_reference
from jaxaudio.server.settings import Settings
from jaxaudio.server.voices import KnownVoice, Upload, Voices


class _Body(Fields):
    input: RequiredText
    model: Any = None
    voice: Any = None
    speaker: Any = None  # vLLM-Omni's other name for `voice`
    ref_audio: Any = ""
    ref_text: Text = None
    instructions: Text = None
    response_format: Literal[FORMATS] = "mp3"  # type: ignore[valid-type]
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool | None = None


class _Form(Fields):
    text: RequiredText
    voice_url: Text = None
    voice_wav: File = None
    transcript: Text = None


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
_KNOWN = {*_Body.model_fields, *_SETTINGS, *SHAPING}
# To ignore vLLM-Omni's `speaker_embedding` would be to speak in another voice.
_WITHHELD = {"speaker_embedding", *(each.name for each in fields(SpeechRequest))} - _KNOWN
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
    served, given = pool.find(body.get("model"), "speech"), _Body.read(body, settings)
    request = _with_settings(SpeechRequest(given.input), body)
    reference = None if given.ref_audio == "" else read_reference(given.ref_audio, given.ref_text, settings)
    named_by = "speaker" if given.speaker and not given.voice else "voice"
    voice = reference or voices.find(served, body.get(named_by), named_by)  # OpenAI's client insists on a `voice` too
    shaping = read_shaping(given.response_format, body)
    call = SpeechCall(served, request, voice, shaping, as_events=given.stream_format == "sse")
    # libsndfile cannot read a FLAC file whose header does not give its length.
    can_stream = (shaping.format != "flac" and shaping.loudness is None) or call.as_events
    call.stream = can_stream if given.stream is None else given.stream
    if call.stream or call.as_events:
        with blaming("loudness"):
            shaping.check_streamable()
    if shaping.format == "pcm" and not shaping.sample_rate and served.model.sample_rate != _PCM_RATE:
        message = f"pcm means {_PCM_RATE} Hz, but {served.name} makes {served.model.sample_rate} Hz. Ask for wav."
        raise ApiError(message, param="response_format")
    if given.instructions:
        refusal = f"{served.name} takes no instructions."
        if "instruct" in served.model.traits.settings:
            call.request = replace(request, instruct=given.instructions)
        elif served.is_called(given.model):
            raise ApiError(f"{refusal} Leave them out.", code="unsupported_parameter", param="instructions")
        else:  # a client that asks for OpenAI's models cannot know, and tts-1 ignores them too
            call.notes.append(f"{refusal} They were ignored.")
    if given.voice and given.speaker and given.voice != given.speaker:
        call.notes.append("voice and speaker differ, so speaker was ignored.")
    if given.ref_text and not reference:
        call.notes.append("ref_text says what ref_audio holds. There is no ref_audio, so it was ignored.")
    if unknown := body.keys() - _KNOWN:
        call.notes.append(f"Unknown fields were ignored: {', '.join(sorted(unknown))}.")
    return call


def from_form(form: FormData, pool: ModelPool, voices: Voices, settings: Settings) -> SpeechCall:
    served, given = pool.find(form.get("model") or None, "speech"), _Form.read(form, settings)
    name, upload, transcript = given.voice_url, given.voice_wav, given.transcript
    if name and upload:
        raise ApiError("Give voice_url or voice_wav, not both.", param="voice_url")
    if transcript and not upload:
        raise ApiError("transcript says what voice_wav holds, and there is no voice_wav.", param="transcript")
    voice = Upload(upload.file.read, transcript, "voice_wav") if upload else voices.find(served, name, "voice_url")
    shaping = read_shaping("wav", form)
    return SpeechCall(served, SpeechRequest(given.text), voice, shaping, stream=shaping.loudness is None)
