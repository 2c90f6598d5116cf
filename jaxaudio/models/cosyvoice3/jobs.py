"""From a request to a job. What the request gives decides the mode; the prompts for each are written here."""

import os
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.config import MAX_FRAMES, TOKEN_FRAMES, TOKEN_RATE
from jaxaudio.models.cosyvoice3.engine import CosyJob
from jaxaudio.models.cosyvoice3.script import Script, StreamedScript
from jaxaudio.models.cosyvoice3.sequence import Choices, Line, StreamedSequence, TokenSequence
from jaxaudio.models.cosyvoice3.text import default_segments, prompt_text, upstream_segments
from jaxaudio.models.cosyvoice3.tokenizer import MARKER
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.text.splitting import check_has_speech

if TYPE_CHECKING:
    from jaxaudio.models.cosyvoice3.model import CosyVoice3

MAX_PROMPT_CHARACTERS = 2000
MAX_SEGMENT_TOKENS = 2000


def _check_prompt(name: str, text: str | None) -> None:
    if len(text or "") > MAX_PROMPT_CHARACTERS:
        raise JaxAudioError(f"{name} is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")


def check_request(request: SpeechRequest) -> None:
    _check_prompt("The transcript", request.voice_text)
    _check_prompt("The instruction", request.instruct)
    source = request.source
    if source is not None:
        if request.text or request.instruct or request.force_seconds:
            raise JaxAudioError("A source recording sets the words and length. Leave out the text and any instruction.")
        if not isinstance(source, Audio | bytes) and not (
            isinstance(source, str | os.PathLike) and os.path.isfile(source)
        ):
            raise JaxAudioError(f"The source {source!s:.300} is not a file.")
    elif isinstance(request.text, str):
        check_has_speech(request.text.rpartition(MARKER)[2])
    elif request.force_seconds or request.normalize:
        raise JaxAudioError("force_seconds and normalize need the text whole, as one string.")


def _lines(model: "CosyVoice3", request: SpeechRequest, text: str, room: int) -> list[Line]:
    tokenizer = model.tokenizer
    if request.split == "upstream":
        segments = upstream_segments(text, tokenizer, request.normalize)
    else:
        normalize = not model.is_synthetic if request.normalize is None else request.normalize
        segments = default_segments(text, tokenizer, normalize)
    lines = [Line(deque(tokenizer.encode(segment))) for segment in segments]
    sizes = [len(line.ids) for line in lines]
    if max(sizes) > MAX_SEGMENT_TOKENS:
        raise JaxAudioError(f"A segment is over the limit of {MAX_SEGMENT_TOKENS:,} tokens. Use the default split.")
    if request.force_seconds:
        spare = max(0, round(request.force_seconds * request.speed * TOKEN_RATE) - len(lines))
        counts = 1 + np.diff(spare * np.cumsum([0, *sizes]) // sum(sizes))
        if counts.max() > room:
            raise JaxAudioError(f"With this voice a segment lasts at most {room // TOKEN_RATE} s. Lower force_seconds.")
        for line, count in zip(lines, counts.tolist(), strict=True):
            line.forced_tokens = count
    return lines


def make_job(
    model: "CosyVoice3", request: SpeechRequest, stream: bool, choices: Callable[[int], Choices] | None
) -> CosyJob:
    config, tokenizer, text = model.config.lm, model.tokenizer, request.text
    whole_voice = model.voice(request.voice, request.voice_text)
    voice, instruction = whole_voice.trimmed(), (request.instruct or "").strip()
    _check_prompt("The voice's transcript", voice.text)
    # The language model continues the recording only if it is given the recording's words too.
    transcript = voice.text.strip() if len(voice.tokens) and not instruction else ""
    prompt = prompt_text(transcript, instruction)
    if isinstance(text, str) and MARKER in text:  # the text brings its own system text
        head, _, rest = text.rpartition(MARKER)
        _check_prompt(f"The text before {MARKER}", head)
        if request.split == "default":
            prompt, text, transcript = head + MARKER, rest, ""
        elif not transcript and not instruction:
            prompt = ""
    room = MAX_FRAMES // TOKEN_FRAMES - len(voice.tokens)
    prompts = tokenizer.encode(prompt), voice.tokens.tolist() if transcript else []

    def new_sequence(index: int, line: Line) -> TokenSequence:
        draws = choices(index) if choices else Choices((request.seed or 0, index))
        if isinstance(text, str):
            return TokenSequence(config, *prompts, line, draws, room)
        return StreamedSequence(config, *prompts, line, draws, room, marker=tokenizer.encode(MARKER)[0])

    if request.source is not None:
        return CosyJob(request, stream, whole_voice, Script(model.listener.source_tokens(request.source)), new_sequence)
    if isinstance(text, str):
        return CosyJob(request, stream, voice, Script(_lines(model, request, text, room)), new_sequence)
    return CosyJob(request, stream, voice, StreamedScript(text, tokenizer, request.split == "default"), new_sequence)
