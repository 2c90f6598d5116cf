"""jaxaudio speak"""

import os
import sys
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.progress import Progress

from jaxaudio.audio.encoders import FORMATS, StreamEncoder, encode_into, format_of
from jaxaudio.cli.common import (
    Json,
    LoadOptions,
    ModelName,
    Seed,
    err,
    open_speech_model,
    print_json,
    with_load_flags,
    writing_standard_output,
)
from jaxaudio.errors import JaxAudioError, check_choice, warn
from jaxaudio.files import check_writable, decode_text, read_text, written_whole
from jaxaudio.models.local_files import local_files
from jaxaudio.models.registry import DEFAULT_MODEL
from jaxaudio.models.speech import TRUNCATED, SpeechModel
from jaxaudio.models.speech_request import MAX_CHARACTERS, SpeechRequest

_STANDARD_STREAM = "-"


def _text(text: str | None, file: str | None, has_source: bool) -> str:
    if text is not None and file is not None:
        raise JaxAudioError("Give the text or -f FILE, not both.")
    if _STANDARD_STREAM in (text, file):
        return decode_text(sys.stdin.buffer.read(4 * MAX_CHARACTERS + 4), "Standard input")
    if text is None and file is None and not has_source:
        raise JaxAudioError('Give the text to speak, as in: jaxaudio speak "Hello there." -o hello.wav')
    return read_text(file) if file else text or ""


def _to_standard_output(model: SpeechModel, request: SpeechRequest, format: str) -> None:
    encoder = StreamEncoder(format, model.sample_rate)
    with writing_standard_output():
        for piece in model.stream(request):
            sys.stdout.buffer.write(encoder.write(piece.samples))
            sys.stdout.buffer.flush()
        sys.stdout.buffer.write(encoder.close())


def _to_file(model: SpeechModel, request: SpeechRequest, output: Path, format: str, as_json: bool) -> None:
    started, length = time.perf_counter(), 0
    job = model.prepare(request)
    job.in_pieces = True

    def pieces() -> Generator[np.ndarray, None, None]:
        nonlocal length
        with Progress(console=err, transient=True, disable=not err.is_terminal) as progress:
            bar = progress.add_task("Speaking", total=None)
            for samples in model.engine.stream(job):
                progress.update(bar, completed=job.progress[0], total=job.progress[1] or None)
                length += len(samples)
                yield samples

    with written_whole(output) as temporary, temporary.open("wb") as file, closing(pieces()) as source:
        encode_into(file, source, model.sample_rate, format)
    audio, seconds = job.result, length / model.sample_rate
    if audio.truncated:
        warn(TRUNCATED)
    err.print(f"Wrote {output}: {seconds:.1f} s in {time.perf_counter() - started:.1f} s, seed {audio.seed}.")
    if as_json:
        facts = {name: getattr(audio, name) for name in ("sample_rate", "seed", "truncated", "is_noise")}
        print_json({"path": str(output), "model": model.name, "weights": model.weights, "seconds": seconds, **facts})


@with_load_flags
def speak(
    options: LoadOptions,
    text: Annotated[str | None, typer.Argument(help="What to say; - reads standard input.")] = None,
    output: Annotated[str, typer.Option("--output", "-o", help="The audio file; - streams to standard output.")] = ...,  # type: ignore[assignment]
    file: Annotated[str | None, typer.Option("--file", "-f", help="Read the text from a UTF-8 file.")] = None,
    model: ModelName = DEFAULT_MODEL,
    voice: Annotated[str | None, typer.Option(help="A name, a recording or a voice file.")] = None,
    voice_text: Annotated[str | None, typer.Option(help="CosyVoice3: what the recording says.")] = None,
    instruct: Annotated[str | None, typer.Option(help="CosyVoice3: how to say it.")] = None,
    source: Annotated[str | None, typer.Option(help="CosyVoice3: a recording to convert to the voice.")] = None,
    normalize: Annotated[bool | None, typer.Option(help="CosyVoice3: spell out numbers and symbols.")] = None,
    speed: Annotated[float, typer.Option(help="From 0.25 to 4.")] = 1.0,
    seed: Seed = None,
    temperature: Annotated[float | None, typer.Option(help="Pocket TTS: the variance of the noise.")] = None,
    steps: Annotated[int | None, typer.Option(help="Solver steps: 1 a frame in Pocket TTS, 10 in CosyVoice3.")] = None,
    guidance: Annotated[float | None, typer.Option(help="CosyVoice3: the strength of guidance; 0.7.")] = None,
    noise_clamp: Annotated[float | None, typer.Option(help="Pocket TTS: truncate the noise here.")] = None,
    eos_threshold: Annotated[float | None, typer.Option(help="Pocket TTS: the logit that ends speech.")] = None,
    frames_after_eos: Annotated[int | None, typer.Option(help="Pocket TTS: frames kept after the end.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Pocket TTS: the most tokens in a chunk.")] = None,
    split: Annotated[str, typer.Option(help="The rule that cuts long text: default or upstream.")] = "default",
    force_seconds: Annotated[float | None, typer.Option(help="Turn the stop rule off and fix the length.")] = None,
    format: Annotated[str | None, typer.Option(help=f"{', '.join(FORMATS)}; by default from the name.")] = None,
    as_json: Json = False,
) -> None:
    """Turn text into speech."""
    request = SpeechRequest(
        _text(text, file, source is not None),
        voice=voice,
        voice_text=voice_text,
        instruct=instruct,
        source=source,
        normalize=normalize,
        speed=speed,
        seed=seed,
        temperature=temperature,
        steps=steps,
        guidance=guidance,
        noise_clamp=noise_clamp,
        eos_threshold=eos_threshold,
        frames_after_eos=frames_after_eos,
        max_tokens=max_tokens,
        split=split,
        force_seconds=force_seconds,
    )
    check_choice("--format", format, FORMATS)
    if output != _STANDARD_STREAM:
        format = format or format_of(Path(output))
        text_file = "/dev/stdin" if _STANDARD_STREAM in (text, file) else file
        check_writable(output, (path for path in (text_file, voice, source) if path and os.path.isfile(path)))
    elif as_json:
        raise JaxAudioError("--json and -o - both need standard output. Write the audio to a file.")
    tts = open_speech_model(model, options)
    tts.check(request)
    if output != _STANDARD_STREAM:
        check_writable(output, local_files(tts))
    tts.load()
    tts.warn_if_noise()
    if output == _STANDARD_STREAM:
        _to_standard_output(tts, request, format or "wav")
    else:
        _to_file(tts, request, Path(output), format or "wav", as_json)
