"""jaxaudio speak"""

import itertools
import os
import sys
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.progress import Progress

from jaxaudio.audio import subtitles as subtitle_files
from jaxaudio.audio.encoders import FORMATS, format_of
from jaxaudio.audio.shaping import ShapedStream, Shaping
from jaxaudio.cli.common import (
    Json,
    LexiconFile,
    LoadOptions,
    Loudness,
    ModelName,
    SampleRate,
    Seed,
    err,
    open_speech_model,
    out,
    print_json,
    with_load_flags,
    writing_standard_output,
)
from jaxaudio.errors import JaxAudioError, check_choice, warn
from jaxaudio.files import PathLike, check_writable, decode_text, identity, is_stream, read_text, written_whole
from jaxaudio.models.base import warn_if_noise
from jaxaudio.models.local_files import local_files
from jaxaudio.models.registry import DEFAULT_MODEL
from jaxaudio.models.speech import TRUNCATED, SpeechModel
from jaxaudio.models.speech_job import SpeechJob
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


def _split(split: str, has_subtitles: bool, has_source: bool) -> str:
    if has_subtitles and has_source:
        raise JaxAudioError("--subtitles needs a text, and --source has none.")
    if has_subtitles and split == "upstream":
        raise JaxAudioError("--subtitles cuts the text at each sentence. Leave out --split upstream.")
    return "sentences" if has_subtitles and split == "default" else split


def _check_outputs(audio: str, subtitles: str | None, inputs: Iterable[PathLike | None]) -> None:
    """Standard output may be redirected to a file, which the subtitles must not replace either."""
    for_audio, for_subtitles = itertools.tee(inputs)  # they are listed only if an output exists
    if audio != _STANDARD_STREAM:
        check_writable(audio, for_audio)
    if subtitles is not None:
        check_writable(subtitles, for_subtitles)
        audio_file = "/dev/stdout" if audio == _STANDARD_STREAM else audio
        if identity(subtitles) == identity(audio_file) and not is_stream(subtitles):
            raise JaxAudioError(f"The audio and the subtitles would both be written to {subtitles}. Give two names.")


def _show_chunks(model: SpeechModel, request: SpeechRequest, as_json: bool) -> None:
    if request.voice is None:  # a model with no voice of its own can still show its chunks
        model.check_settings(request)
    else:
        SpeechModel.check(model, request)
    script = model.script(request)
    if as_json:
        pauses = [{"before_chunk": before, "seconds": seconds} for before, seconds in script.pauses]
        return print_json({"chunks": script.chunks, "pauses": pauses})
    breaks = [(before, f'<break time="{seconds:g}s"/>') for before, seconds in script.pauses]
    for _, line in sorted([*breaks, *enumerate(script.chunks)], key=lambda entry: entry[0]):
        out.print(line)


def _to_standard_output(model: SpeechModel, job: SpeechJob, shaping: Shaping) -> None:
    encoder = ShapedStream(shaping, model.sample_rate)
    with writing_standard_output():
        for samples in model.engine.stream(job):
            sys.stdout.buffer.write(encoder.write(samples))
            sys.stdout.buffer.flush()
        sys.stdout.buffer.write(encoder.close())


def _to_file(model: SpeechModel, job: SpeechJob, output: Path, shaping: Shaping) -> float:
    """Returns the seconds written."""
    started, length = time.perf_counter(), 0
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
        shaping.encode_into(file, source, model.sample_rate)
    seconds = length / model.sample_rate
    err.print(f"Wrote {output}: {seconds:.1f} s in {time.perf_counter() - started:.1f} s, seed {job.result.seed}.")
    return seconds


@with_load_flags
def speak(
    options: LoadOptions,
    text: Annotated[str | None, typer.Argument(help="What to say; - reads standard input.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="The audio file; - streams to standard output.")
    ] = None,
    file: Annotated[str | None, typer.Option("--file", "-f", help="Read the text from a UTF-8 file.")] = None,
    model: ModelName = DEFAULT_MODEL,
    voice: Annotated[str | None, typer.Option(help="A name, a recording, a voice file or an hf:// URL.")] = None,
    voice_text: Annotated[str | None, typer.Option(help="CosyVoice3: the recording's transcript.")] = None,
    instruct: Annotated[str | None, typer.Option(help="CosyVoice3: an instruction, such as 'Speak slowly.'")] = None,
    source: Annotated[str | None, typer.Option(help="CosyVoice3: a recording to convert to the voice.")] = None,
    normalize: Annotated[bool | None, typer.Option(help="Read markup, numbers and symbols as words.")] = None,
    lexicon: LexiconFile = None,
    speed: Annotated[float, typer.Option(help="The speaking rate, from 0.25 to 4, at the same pitch.")] = 1.0,
    seed: Seed = None,
    temperature: Annotated[float | None, typer.Option(help="Pocket TTS: the noise's variance; usually 0.3.")] = None,
    steps: Annotated[int | None, typer.Option(help="Solver steps: 1 a frame in Pocket TTS, 10 in CosyVoice3.")] = None,
    guidance: Annotated[float | None, typer.Option(help="CosyVoice3: guidance, from 0 to 10; usually 0.7.")] = None,
    noise_clamp: Annotated[float | None, typer.Option(help="Pocket TTS: truncate the noise to this size.")] = None,
    eos_threshold: Annotated[float | None, typer.Option(help="Pocket TTS: the logit that ends speech.")] = None,
    frames_after_eos: Annotated[int | None, typer.Option(help="Pocket TTS: frames kept after speech ends.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Pocket TTS: the most tokens in a chunk; usually 50.")] = None,
    split: Annotated[str, typer.Option(help="How to split the text: default, sentences or upstream.")] = "default",
    force_seconds: Annotated[float | None, typer.Option(help="Make exactly this many seconds of audio.")] = None,
    format: Annotated[str | None, typer.Option(help=f"{', '.join(FORMATS)}; by default the file's extension.")] = None,
    sample_rate: SampleRate = None,
    loudness: Loudness = None,
    subtitles: Annotated[str | None, typer.Option(help="Also write subtitles to this .srt or .vtt file.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the chunks, and speak nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Turn text into speech. A setting that you leave out has the model's default."""
    request = SpeechRequest(
        _text(text, file, source is not None),
        voice=voice,
        voice_text=voice_text,
        instruct=instruct,
        source=source,
        normalize=normalize,
        lexicon=lexicon,
        speed=speed,
        seed=seed,
        temperature=temperature,
        steps=steps,
        guidance=guidance,
        noise_clamp=noise_clamp,
        eos_threshold=eos_threshold,
        frames_after_eos=frames_after_eos,
        max_tokens=max_tokens,
        split=_split(split, subtitles is not None, source is not None),
        force_seconds=force_seconds,
    )
    check_choice("--format", format, FORMATS)
    if subtitles is not None:
        subtitle_files.format_of(subtitles)
    if dry_run:
        return _show_chunks(open_speech_model(model, options), request, as_json)
    if output is None:
        raise JaxAudioError("Give -o FILE for the audio, -o - for standard output, or --dry-run to see the chunks.")
    is_streamed = output == _STANDARD_STREAM
    shaping = Shaping(format or ("wav" if is_streamed else format_of(Path(output))), sample_rate, loudness)
    if is_streamed:
        shaping.check_streamable()
        if as_json:
            raise JaxAudioError("--json and -o - both need standard output. Write the audio to a file.")
    inputs = ("/dev/stdin" if _STANDARD_STREAM in (text, file) else file, voice, source, lexicon)
    _check_outputs(output, subtitles, (path for path in inputs if path and os.path.isfile(path)))
    tts = open_speech_model(model, options)
    tts.check(request)
    _check_outputs(output, subtitles, local_files(tts))
    tts.load()
    warn_if_noise(tts)
    job = tts.prepare(request, is_streamed)
    if is_streamed:
        _to_standard_output(tts, job, shaping)
    else:
        seconds = _to_file(tts, job, Path(output), shaping)
    audio = job.result
    if subtitles is not None:
        subtitle_files.save_subtitles(audio.segments, subtitles)
    if audio.truncated:
        warn(TRUNCATED)
    if as_json:
        facts = {"path": str(Path(output)), "model": tts.name, "weights": tts.weights, "seconds": seconds}
        facts |= {"sample_rate": shaping.rate_for(tts.sample_rate), "subtitles": subtitles}
        print_json(facts | {name: getattr(audio, name) for name in ("seed", "truncated", "is_noise")})
