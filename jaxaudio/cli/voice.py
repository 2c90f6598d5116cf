"""jaxaudio voice"""

from pathlib import Path
from typing import Annotated

import typer

from jaxaudio.cli.common import Json, LoadOptions, ModelName, err, open_speech_model, print_json, with_load_flags
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import check_writable
from jaxaudio.models.registry import DEFAULT_MODEL


@with_load_flags
def voice(
    options: LoadOptions,
    clip: Annotated[str, typer.Argument(help="A recording of the speaker, with their consent.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The voice file, such as me.safetensors.")],
    model: ModelName = DEFAULT_MODEL,
    voice_text: Annotated[str | None, typer.Option(help="CosyVoice3: what the recording says.")] = None,
    as_json: Json = False,
) -> None:
    """Clone a voice and save it, so that later runs skip the encoder. It is made in float32 unless --weights is set."""
    if output.exists() and Path(clip).exists() and output.samefile(clip):
        raise JaxAudioError("The voice file would replace the recording. Choose another name for -o.")
    check_writable(output)
    tts = open_speech_model(model, {"weights": "f32", **options})
    if tts.voices_need_weights:
        tts.load()
    tts.voice(clip, voice_text).save(output)
    err.print(f"Wrote {output}. Use it with --voice and --model {tts.name}.")
    if as_json:
        print_json({"path": str(output), "model": tts.name})
