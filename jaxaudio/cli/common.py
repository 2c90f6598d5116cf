"""The flags that commands share, and their console output."""

import functools
import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.registry import open_model
from jaxaudio.models.speech import SpeechModel


@contextmanager
def writing_standard_output() -> Iterator[None]:
    """Flush what the block writes, and report a failure as for a file."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # the reader has had enough, and Typer ends quietly
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try the same bytes again as it exits
        raise JaxAudioError(f"Cannot write to standard output: {error.strerror or error}.") from error


class _Output(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        with writing_standard_output():
            super().print(*objects, **options)


# Users' text and file names pass through these, so nothing in them is read as markup.
out = _Output(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

ModelName = Annotated[str, typer.Option("--model", "-m", help="A model's name (see `info`), hub id or path.")]
Seed = Annotated[int | None, typer.Option(help="Fixes the random draws, on any device and in any batch.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SampleRate = Annotated[int | None, typer.Option(metavar="HZ", help="8000 to 192000; by default the model's.")]
Loudness = Annotated[float | None, typer.Option(metavar="LUFS", help="Normalise the loudness, from -60 to 0.")]
LexiconFile = Annotated[Path | None, typer.Option(help="A CSV file of terms and their spoken forms.")]
AsPlatform = Annotated[
    str | None,
    typer.Option("--as", metavar="gpu|tpu", help="Use that device's programs and number types, without the device."),
]
LoadOptions = dict[str, Any]

_LOAD_FLAGS: dict[str, tuple[Any, str]] = {
    "weights": (str | None, "The transformers' storage type: f32, bf16, f16, int8 or int4."),
    "codec_weights": (str | None, "The convolutional codec's storage type; f32 with --weights f32."),
    "override": (list[str] | None, "The storage of single layers, as in 'lm.0=bf16,dit.*=int8'; may be repeated."),
    "device": (str | None, "cpu, gpu, tpu, or one of several as in gpu:1; by default JAX's first."),
    "batch_size": (int | None, "The most rows that decode together; by default the highest rung that fits the budget."),
    "memory": (str | None, "A memory budget, such as 8GiB; by default what is free."),
    "rungs": (str | None, 'Your own shape buckets, such as "batch=1,8 capacity=512"; `info` lists the defaults.'),
    "rknn": (str | None, "CosyVoice3: a folder of Rockchip engines, to run the flow estimator on the NPU."),
    "rknn_budget": (int | None, "CosyVoice3: MiB of engines kept on the NPU, 3900 by default; 0 keeps them all."),
    "rknn_core_mask": (int | None, "CosyVoice3: the NPU's cores as a bit mask, 7 by default; 0 is any one core."),
}
_SONG_LOAD_FLAGS: dict[str, tuple[Any, str]] = {
    "vae": (str | None, "YuE2: another VAE, as a folder or hub id."),
    "lora": (list[str] | None, "YuE2: an adapter, as FILE or FILE:SCALE; may be repeated."),
    "attention": (str | None, "YuE2: the flow's attention: auto, flash (from Ampere on, not f32) or eager."),
    "attention_tile_rows": (int | None, "YuE2: query rows at a time in eager attention; by default 128 MiB of scores."),
    "packed_projections": (bool | None, "YuE2: one matrix for Q, K and V, and one for gate and up; on by default."),
    "cache_alignment": (int | None, "YuE2: round KV cache capacities up to a multiple of this."),
    "vae_tile_frames": (int | None, "YuE2: frames that the VAE decodes at a time; 512, or 128 on the CPU."),
    "memory_saver": (bool | None, "YuE2: keep only the running stage's weights on the device; on if a song needs it."),
}


def _adapter(text: str) -> tuple[str, float]:
    scaled = re.fullmatch(r"(.+):(-?\d*\.?\d+)", text)
    return (scaled[1], float(scaled[2])) if scaled else (text, 1.0)


def _with_flags(table: dict[str, tuple[Any, str]], command: Callable[..., None]) -> Callable[..., None]:
    """Give a command flags of `load`. It receives those that were set as `options`, its first parameter."""
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind, typer.Option(help=text, rich_help_panel="Loading")],
        )
        for name, (kind, text) in table.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in table}
        options["override"] = ",".join(options["override"] or ()) or None
        options["lora"] = dict(map(_adapter, options.get("lora") or ())) or None
        command({name: value for name, value in options.items() if value is not None}, **arguments)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *flags]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


with_load_flags = functools.partial(_with_flags, _LOAD_FLAGS)
with_song_load_flags = functools.partial(_with_flags, _LOAD_FLAGS | _SONG_LOAD_FLAGS)


def open_speech_model(name: str, options: LoadOptions) -> SpeechModel:
    model = open_model(name, **options)
    if not isinstance(model, SpeechModel):
        raise JaxAudioError(f"{model.name} makes songs, not speech. Use `jaxaudio sing`.")
    return model


def numbers(flag: str, text: str, kind: Callable[[str], Any] = int) -> list[Any]:
    """The positive values of a flag such as `--batch 1,8,64`."""
    try:
        values = [kind(part) for part in text.split(",")]
    except ValueError:
        values = []
    if not values or not all(0 < value < math.inf for value in values):
        raise JaxAudioError(f"{flag} takes positive numbers with commas between them, not {text!r}.")
    return values


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: object) -> None:
    """JSON has no infinity, so an exact match's SNR is the string "inf"."""
    with writing_standard_output():
        print(json.dumps(_finite(value), indent=1))
