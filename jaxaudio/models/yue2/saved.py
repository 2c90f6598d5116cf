"""Upstream's saved-plan and saved-run layout, written a stage at a time.

Each file appears whole or not at all, and a stage counts as finished once its last file is there. `progress.json` is
our addition: the settings and flags that upstream's files record only when a song is complete.
"""

import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_json, write_bytes, write_json
from jaxaudio.models.yue2.request import CONTEXT, STAGES, SongRequest

if TYPE_CHECKING:
    from jaxaudio.models.yue2.song import SongResult

PROGRESS = "progress.json"
VERSION = 1
PROTOCOL = "yue2-native-v1"
_FILES = {  # in the order that they are written
    "plan": ("score.abc", "abc_tokens.npy", "prefix.npy", "plan.json", "plan_manifest.json"),
    "semantic": ("semantic.npy",),
    "latents": ("latent.npy",),
    "audio": ("audio.flac", "request.json", "config.json", "result.json"),
}
_UPSTREAM_KEYS = ("style", "lyrics", "cot", "seed", "abc", "cfg_scale", "id")


def holds_song(folder: Path) -> bool:
    return (folder / PROGRESS).is_file() or (folder / "plan_manifest.json").is_file()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_array(path: Path, array: Any, dtype: type) -> None:
    content = io.BytesIO()
    np.save(content, np.asarray(array, dtype))
    write_bytes(path, content.getvalue())


def _upstream_request(song: "SongResult") -> dict[str, Any]:
    return {key: getattr(song.request, key) for key in _UPSTREAM_KEYS}


def write_progress(song: "SongResult", folder: Path) -> None:
    facts = {name: getattr(song, name) for name in ("semantic_truncated", "model", "is_noise", "timing")}
    request = replace(song.request, stop_after=None).to_json()
    write_json(folder / PROGRESS, {"version": VERSION, "request": request, **facts})


def write_stage(song: "SongResult", stage: str, folder: Path) -> None:
    """The folder's files from `stage` on are removed first, so that it never mixes two songs."""
    stale = [folder / name for later in STAGES[STAGES.index(stage) :] for name in _FILES[later]]
    try:
        if not holds_song(folder) and (other := next(filter(Path.exists, stale), None)):
            raise JaxAudioError(f"{other} is not part of a saved song, and would be replaced. Use another folder.")
        for path in reversed(stale):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise JaxAudioError(f"Cannot write to {folder}: {error.strerror}.") from error
    write_progress(song, folder)
    if stage == "plan":
        _write_plan(song, folder)
    elif stage == "semantic":
        _write_array(folder / "semantic.npy", song.codes, np.int32)
    elif stage == "latents":
        _write_array(folder / "latent.npy", song.latents, np.float32)
    else:
        _write_run(song, folder)


def _write_plan(song: "SongResult", folder: Path) -> None:
    assert song.abc_ids is not None and song.prefix is not None
    if song.abc is not None:
        write_bytes(folder / "score.abc", song.abc.encode())
    _write_array(folder / "abc_tokens.npy", song.abc_ids, np.int32)
    _write_array(folder / "prefix.npy", song.prefix, np.int32)
    plan = {"request": _upstream_request(song), "timing": {"seconds": song.timing.get("plan", 0.0)}}
    ids = {"prefix": song.prefix.tolist(), "abc_ids": song.abc_ids.tolist()}
    write_json(folder / "plan.json", {**plan, "truncated": song.abc_truncated, **ids, "abc": song.abc})
    names = [name for name in _FILES["plan"] if (folder / name).exists()]
    write_json(folder / "plan_manifest.json", {name: _digest(folder / name) for name in names})


def _write_run(song: "SongResult", folder: Path) -> None:
    import soundfile

    assert song.audio is not None
    flac = io.BytesIO()
    soundfile.write(flac, song.audio.samples, song.audio.sample_rate, format="FLAC", subtype="PCM_24")
    write_bytes(folder / "audio.flac", flac.getvalue())
    request = song.request
    generation: dict[str, Any] = {"abc": request.abc_sampling, "semantic": request.semantic_sampling}
    generation |= {"ode_steps": request.steps, "ode_method": "midpoint", "context": CONTEXT, "version": PROTOCOL}
    config = {"generation": generation, "cot": request.cot, "cfg_scale": request.guidance, "backend": "jaxaudio"}
    write_json(folder / "request.json", _upstream_request(song))
    write_json(folder / "config.json", config)
    weights = {"model": song.model, "is_noise": song.is_noise}
    identity = json.dumps([_upstream_request(song), config, weights], sort_keys=True)
    seconds = {stage: song.timing.get(stage, 0.0) for stage in STAGES}
    paths = sorted(path for names in _FILES.values() for name in names if (path := folder / name).exists())
    result = {
        "status": "complete",
        "identity": hashlib.sha256(identity.encode()).hexdigest(),
        "truncated": {"abc": song.abc_truncated, "semantic": song.semantic_truncated},
        "sample_rate": song.audio.sample_rate,
        "audio_seconds": song.audio.seconds,
        "weights": weights,
        "timing": {
            "abc": {"seconds": seconds["plan"]},
            "semantic": {"seconds": seconds["semantic"]},
            "nar_seconds": seconds["latents"],
            "vae_seconds": seconds["audio"],
            "e2e_seconds": sum(seconds.values()),
        },
        "artifacts": {path.name: {"sha256": _digest(path), "bytes": path.stat().st_size} for path in paths},
    }
    write_json(folder / "result.json", result)


def read(folder: Path) -> dict[str, Any]:
    """The fields of a `SongResult`."""
    if not holds_song(folder):
        raise JaxAudioError(f"{folder} holds no saved song: it has no plan_manifest.json.")
    with _damage_reported(folder):
        song = _read_progress(folder) if (folder / PROGRESS).exists() else {}
        if not (folder / "plan_manifest.json").exists():
            return song
        song = _read_plan(folder) | song
        result = read_json(folder / "result.json") if (folder / "result.json").exists() else None
        if result and not (folder / PROGRESS).exists():
            used = read_json(folder / "config.json")["generation"]
            samplings = {"abc_sampling": used["abc"], "semantic_sampling": used["semantic"]}
            song["request"] = replace(song["request"], **samplings, steps=used["ode_steps"])
            song["semantic_truncated"] = bool(result["truncated"]["semantic"])
        for field, name in (("codes", "semantic.npy"), ("latents", "latent.npy"), ("audio", "audio.flac")):
            path = folder / name
            if not path.exists() or (field == "audio" and not result):
                break
            if result and _digest(path) != result["artifacts"][name]["sha256"]:
                raise JaxAudioError(f"{path} has changed since it was saved. Delete it to have it made again.")
            song[field] = _read_audio(path, song) if field == "audio" else np.load(path, allow_pickle=False)
        song["semantic_truncated"] = "codes" in song and song.get("semantic_truncated", False)
        return song


@contextmanager
def _damage_reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise JaxAudioError(f"The song in {folder} is damaged ({error!r:.200}). Use another folder.") from error


def _read_progress(folder: Path) -> dict[str, Any]:
    progress = read_json(folder / PROGRESS)
    if progress["version"] != VERSION:
        raise JaxAudioError(f"{folder} has format version {progress['version']}, not {VERSION}. Upgrade jaxaudio.")
    facts = {name: progress[name] for name in ("semantic_truncated", "model", "is_noise", "timing")}
    return {"request": SongRequest.from_json(progress["request"], None), **facts}


def _read_plan(folder: Path) -> dict[str, Any]:
    digests, plan = read_json(folder / "plan_manifest.json"), read_json(folder / "plan.json")
    for name in _FILES["plan"][plan["abc"] is None : -1]:
        if _digest(folder / name) != digests[name]:
            raise JaxAudioError(
                f"{folder / name} has changed since it was saved. "
                "To use an edited score, give it as --abc (a request's abc) with a new output folder."
            )
    abc_ids, prefix = (np.load(folder / name, allow_pickle=False) for name in ("abc_tokens.npy", "prefix.npy"))
    if (abc_ids.tolist(), prefix.tolist()) != (plan["abc_ids"], plan["prefix"]):
        raise ValueError("plan.json and the arrays hold different ids")
    request = SongRequest.from_json(plan["request"], None)
    ids = {"abc_ids": abc_ids, "prefix": prefix}
    return {"request": request, "abc": plan["abc"], **ids, "abc_truncated": bool(plan["truncated"])}


def _read_audio(path: Path, song: dict[str, Any]) -> Audio:
    import soundfile

    samples, rate = soundfile.read(path, dtype="float32")
    truncated = song["abc_truncated"] or song["semantic_truncated"]
    return Audio(samples, rate, truncated, song["request"].seed, song.get("is_noise", False))
