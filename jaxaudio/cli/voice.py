"""jaxaudio voice"""

import os
from pathlib import Path
from typing import Annotated

import typer

from jaxaudio.cli.common import Json, LoadOptions, ModelName, err, open_speech_model, print_json, with_load_flags
from jaxaudio.files import check_writable
from jaxaudio.models.local_files import local_files
from jaxaudio.models.registry import DEFAULT_MODEL


@with_load_flags
def voice(
    options: LoadOptions,
    clip: Annotated[str, typer.Argument(help="A recording of the speaker, with their consent.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The voice file, such as me.safetensors.")],
    model: ModelName = DEFAULT_MODEL,
    voice_text: Annotated[str | None, typer.Option(help="CosyVoice3: the recording's transcript.")] = None,
    as_json: Json = False,
) -> None:
    """Clone a voice and save it, so that later runs skip the encoder. It is made in float32 unless --weights is set."""
    check_writable(output, [clip] if os.path.isfile(clip) else [])
    tts = open_speech_model(model, {"weights": "f32", **options})
    check_writable(output, local_files(tts))
    if tts.traits.voices_need_weights:
        tts.load()
    tts.voice(clip, voice_text).save(output)
    err.print(f"Wrote {output}. Use it with --voice and --model {tts.name}.")
    if as_json:
        print_json({"path": str(output), "model": tts.name})
