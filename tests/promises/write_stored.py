"""How the files in tests/stored were written. Never write them again with later code: add a new version beside them.

Copy this folder into a checkout of the release, and run there: python -m tests.promises.write_stored NEW_FOLDER
"""

import hashlib
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import typer
from jaxaudio.models.cosyvoice3.npu_backend import estimator_of
from jaxaudio.server.guard import Guard

import jaxaudio
from jaxaudio import cli
from jaxaudio.models.registry import open_model
from jaxaudio.npu import compiler, contract
from jaxaudio.npu.manifest import EngineRecord, Manifest
from jaxaudio.server.app import create_app
from jaxaudio.server.settings import Settings
from tests.promises.support import (
    BATCHES,
    CONVERTED_FROM,
    COSY,
    POCKET,
    RUNGS,
    SONG,
    TRANSCRIPT,
    YUE,
    recording,
    serving,
    wait_for,
)

_ROWS = {
    "pocket_tts": "id,text,voice,seed,force_seconds,speed\na,Go on.,me.safetensors,5,0.24,\nin/b,Café.,,,0.08,1.5\n",
    "cosyvoice3": "id,text,voice,seed,force_seconds,normalize\na,Go on.,me.safetensors,5,0.24,false\n",
    "yue2": json.dumps({"id": "a", **SONG}) + "\n",
}
_EVERY_MODEL = ("warm_up", "release", "workload")
_SPEECH = ("generate", "stream", "generate_batch", "voice", "voice_names", *_EVERY_MODEL)
_SONG = ("run", "run_batch", "plan", "generate_semantic", "synthesize_latents", "decode_audio", "encode_audio")


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_batches(folder, models):
    """Each speech family's voice file is the voice of its batch."""
    for family, (name, manifest) in BATCHES.items():
        (folder / family).mkdir(parents=True)
        (folder / family / manifest).write_text(_ROWS[family], encoding="utf-8")
        if name != YUE:
            voice = models[name].voice(recording(), TRANSCRIPT if name == COSY else None)
            voice.save(folder / family / "me.safetensors")
        summary = jaxaudio.run_batch(folder / family / manifest, folder / family / "out", models[name])
        assert summary.made == summary.rows, summary


def write_songs(folder, yue):
    plan = yue.plan(**SONG)
    plan.save(folder / "plan")
    yue.run(plan).save(folder / "finished")


def write_server_data(folder):
    rungs = "batch=1 capacity=128"
    with serving(folder / "data", "--model", POCKET, "--model", YUE, "--rungs", rungs, "--memory", "64GiB") as client:
        upload = {"audio_sample": ("me.wav", recording().encode())}
        client.post("/v1/audio/voices", data={"name": "Zoë"}, files=upload).raise_for_status()
        place = client.post("/v1/songs", json=SONG).headers["location"]
        wait_for(lambda: client.get(place).json()["status"] == "completed")
        voices = client.get("/v1/audio/voices").json()["data"]
        write_json(folder / "replies.json", {"voice": voices[-1], "song": client.get(place).json()})


def write_engines(folder):
    """The identity of the weights is real. The engine and its figures are stand-ins, so that no compiler is needed."""
    engine = b"This stands in for a compiled engine.\n"
    record = EngineRecord(
        inputs={name: list(shape) for name, shape in contract.input_shapes(32, 80).items()},
        outputs={name: list(shape) for name, shape in contract.output_shapes(32, 80).items()},
        file_bytes=len(engine),
        file_sha256=hashlib.sha256(engine).hexdigest(),
        weight_bytes=3 << 20,
        internal_bytes=2 << 20,
        snr_db={"exact": 60.0, "padded": 59.0},
        cpu_operations={"Reshape": 1},
        build_seconds=1.0,
        compiler=compiler.TOOLKIT,
    )
    identity = estimator_of(open_model(COSY, weights="f32")).sha256()
    Manifest("rk3588", COSY, identity, {"flow_estimator_seq32.rknn": record}).write(folder)
    (folder / "flow_estimator_seq32.rknn").write_bytes(engine)


def flags_of(command, words=()):
    """By command. A flag that takes a value ends in `=`."""
    if hasattr(command, "commands"):
        parts = (flags_of(part, (*words, name)) for name, part in command.commands.items())
        return {name: flags for part in parts for name, flags in part.items()}
    options = [each for each in command.params if each.param_type_name == "option"]
    flags = [flag + "=" * (not each.is_flag) for each in options for flag in (*each.opts, *each.secondary_opts)]
    return {" ".join(words): " ".join(flags)}


def signatures(owner, names):
    def described(parameter):
        default = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        return {"name": parameter.name, "kind": parameter.kind.name, **default}

    return {name: list(map(described, inspect.signature(getattr(owner, name)).parameters.values())) for name in names}


def write_interface(path, models):
    with tempfile.TemporaryDirectory() as data:
        routes = create_app(Guard([], 0, 0), Settings(data=Path(data))).routes
    exported = {name: getattr(jaxaudio, name) for name in jaxaudio.__all__}
    callables = [name for name in exported if name not in ("JaxAudioError", "JaxAudioWarning", "Voice")]
    interface = {
        "modules": {name: value.__module__ for name, value in exported.items()},
        "signatures": {
            "jaxaudio": signatures(jaxaudio, callables),
            "pocket": signatures(models[POCKET], _SPEECH),
            "cosy": signatures(models[COSY], _SPEECH),
            "yue": signatures(models[YUE], (*_SONG, *_EVERY_MODEL)),
        },
        "flags": flags_of(typer.main.get_command(cli._application([]))),
        "routes": [f"{method} {route.path}" for route in routes for method in getattr(route, "methods", ())],
    }
    write_json(path, interface)


def main(folder):
    models = {
        name: jaxaudio.load(name, weights="f32", rungs=rungs, **{"vae_tile_frames": 16} if name == YUE else {})
        for name, rungs in RUNGS.items()
    }
    assert all(len(model.ladders) == len(RUNGS[name].split()) for name, model in models.items())
    folder.mkdir()
    write_interface(folder / "interface_version_1.json", models)
    write_engines(folder / "rknn_version_1")
    write_batches(folder / "batch_version_1", models)
    write_songs(folder / "songs_version_1", models[YUE])
    write_server_data(folder / "server_version_1")
    convert = ["convert", CONVERTED_FROM, "-o", folder / "converted_version_1"]
    subprocess.run([sys.executable, "-m", "jaxaudio", *convert], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
