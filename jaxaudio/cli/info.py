"""jaxaudio info"""

from typing import Annotated, Any

import jax
import typer

from jaxaudio.cli.common import Json, LoadOptions, out, print_json, with_load_flags
from jaxaudio.models.base import Model
from jaxaudio.models.registry import model_names, open_model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.nn.override import described
from jaxaudio.runtime.devices import device_name, find_device
from jaxaudio.runtime.memory import free_memory, in_units


def _describe(model: Model) -> dict[str, Any]:
    plan = model.memory_plan()
    return {
        "name": model.name,
        "family": model.family,
        "sample_rate": model.sample_rate,
        "weights": model.weights,
        "codec_weights": model.codec_weights,
        "override": model.overridden,
        "layers": list(model.loader.layers()),
        "batch_size": model.batch_size,
        "voices": model.voice_names() if isinstance(model, SpeechModel) else [],
        "rungs": {name: ladder.rungs for name, ladder in model.ladders.items()},
        "memory": {"resident": plan.resident, "stages": plan.stages, "peak": plan.peak, "budget": model.budget},
    }


def _print_model(model: dict[str, Any]) -> None:
    out.print(
        "\n{name}: {sample_rate} Hz, {weights} weights, {codec_weights} codec, batch {batch_size}".format(**model)
    )
    out.print(f"Layers: {described(model['layers'])}")
    for kind in dict.fromkeys(model["override"].values()):
        out.print(f"In {kind}: {', '.join(name for name, own in model['override'].items() if own == kind)}")
    if model["voices"]:
        out.print(f"Voices: {', '.join(model['voices'])}")
    out.print("Rungs: " + " ".join(f"{name}={','.join(map(str, rungs))}" for name, rungs in model["rungs"].items()))
    memory = model["memory"]
    out.print("Memory:")
    stages = {f"during {stage}": size for stage, size in memory["stages"].items()}
    for purpose, size in {**memory["resident"], **stages, "peak": memory["peak"], "budget": memory["budget"]}.items():
        out.print(f"  {purpose:24} {in_units(size):>10}")


@with_load_flags
def info(
    options: LoadOptions,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Show this model's memory plan.")] = None,
    as_json: Json = False,
) -> None:
    """Show the devices, the models' names, and what a model will need, without loading its weights."""
    platform = find_device(options.get("device")).platform
    devices = [
        {"device": f"{platform}:{index}", "name": device_name(device), "free_bytes": free_memory(device)}
        for index, device in enumerate(jax.local_devices(backend=platform))
    ]
    facts = _describe(open_model(model, **options)) if model else None
    if as_json:
        return print_json({"jax": jax.__version__, "devices": devices, "models": model_names(), "model": facts})
    out.print(f"JAX {jax.__version__}")
    for device in devices:
        out.print(f"{device['device']}  {device['name']}, {in_units(device['free_bytes'])} free")  # type: ignore[arg-type]
    if facts:
        _print_model(facts)
    else:
        out.print("\nModels (`synthetic:` before a name gives random weights at that size):")
        out.print("\n".join(f"  {name}" for name in model_names()))
